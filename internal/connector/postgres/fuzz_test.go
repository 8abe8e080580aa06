package postgres

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector/postgres/codec"
	"github.com/tailrace/tailrace/internal/connector/sourcetest"
)

// pets returns the schema of (id int PRIMARY KEY, name text), and the built-in types.
func pets(t testing.TB) (*change.Schema, *codec.Types) {
	types, err := codec.Load(context.Background(), nil, nil)
	if err != nil {
		t.Fatal(err)
	}
	r := &relation{OID: 7, Kind: "r", Identity: "d", Logged: true, Key: []string{"id"}, Columns: []attribute{
		{Number: 1, Name: "id", Type: pgtype.Int4OID, Typmod: -1}, {Number: 2, Name: "name", Type: pgtype.TextOID, Typmod: -1},
	}}
	return new(environment).table(r, types, nil).Schema, types
}

const (
	beginMessage  = "B\x00\x00\x00\x00\x00\x00\x00\x10" + "\x00\x00\x00\x00\x00\x00\x00\x01" + "\x00\x00\x00\x01"
	layoutMessage = "R\x00\x00\x00\x07public\x00pets\x00d\x00\x02" + "\x01id\x00\x00\x00\x00\x17\xff\xff\xff\xff" + "\x00name\x00\x00\x00\x00\x19\xff\xff\xff\xff"
	keyCell       = "\x00\x02b\x00\x00\x00\x04\x00\x00\x00\x01"
	insertMessage = "I\x00\x00\x00\x07N" + keyCell + "t\x00\x00\x00\x03Rex"
	copyRow       = "\x00\x02\x00\x00\x00\x04\x00\x00\x00\x01\x00\x00\x00\x03Rex"
)

// petStream returns a stream inside a transaction, whose sink keeps only the last change.
func petStream(t testing.TB) (*stream, *countingSink) {
	s, types := pets(t)
	sink := &countingSink{Sink: sourcetest.NewSink(), batches: []*change.Batch{change.NewBatch(s)}, onRow: func() {}}
	st := &stream{sink: sink, tables: map[uint32]*logTable{}, loadTypes: func([]uint32) (*codec.Types, error) { return types, nil }}
	if err := errors.Join(st.handle([]byte(beginMessage)), st.handle([]byte(layoutMessage))); err != nil {
		t.Fatal(err)
	}
	return st, sink
}

func expectWholeRows(t *testing.T, b *change.Batch) {
	for _, v := range b.Columns {
		if len(v.States) != b.Len() || v.Offset(b.Len()) != len(v.Data) {
			t.Fatalf("%d rows have the column %+v", b.Len(), v)
		}
	}
}

func FuzzStream(f *testing.F) {
	for _, seed := range []string{
		insertMessage, beginMessage, "U\x00\x00\x00\x07K" + keyCell + "nN" + keyCell + "u", "D\x00\x00\x00\x07O" + keyCell + "n",
		"T\x00\x00\x00\x01\x00\x00\x00\x00\x07", "M\x00\x00\x00\x00\x00\x00\x00\x00\x01p\x00\x00\x00\x00\x01x", "C" + string(make([]byte, 25)),
	} {
		f.Add([]byte(layoutMessage), []byte(seed))
	}
	f.Fuzz(func(t *testing.T, first, second []byte) {
		st, sink := petStream(t)
		if st.handle(first) == nil && st.handle(second) == nil {
			expectWholeRows(t, sink.batches[0])
		}
	})
}

func petRows(t testing.TB, emit func(*change.Batch) error) *copyRows {
	s, types := pets(t)
	_, decoders := selectList(s, types)
	return &copyRows{batch: change.NewBatch(s), decoders: decoders, emit: emit}
}

func FuzzCopyRows(f *testing.F) {
	f.Add([]byte(copyHeader+copyRow), []byte("\xff\xff"))
	f.Add([]byte(copyHeader+copyRow), []byte(copyRow[:10]+"\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		rows := petRows(t, func(*change.Batch) error { return nil })
		if rows.add(first) == nil && rows.add(second) == nil {
			expectWholeRows(t, rows.batch)
		}
	})
}

func TestARowCostsNoAllocation(t *testing.T) {
	st, sink := petStream(t)
	rows := petRows(t, func(*change.Batch) error { return nil })
	rows.started = true
	message, row := []byte(insertMessage), []byte(copyRow)
	allocations := testing.AllocsPerRun(1000, func() {
		rows.batch.Truncate(0)
		if err := errors.Join(st.handle(message), rows.add(row)); err != nil {
			t.Fatal(err)
		}
	})
	if streamed, loaded := sink.batches[0].Literal(0, 1), rows.batch.Literal(0, 1); allocations > 0 || streamed != `"Rex"` || loaded != streamed {
		t.Fatalf("%s and %s took %v allocations", streamed, loaded, allocations)
	}
}

// trickle is a connection that gives its data in pieces.
type trickle struct {
	net.Conn
	data  *bytes.Reader
	piece int
}

func (c trickle) Read(p []byte) (int, error)      { return c.data.Read(p[:min(len(p), c.piece)]) }
func (c trickle) SetReadDeadline(time.Time) error { return nil }

// Messages come out as they went in, however they are cut up, and what follows them does no harm.
func FuzzWire(f *testing.F) {
	f.Add([]byte("row"), uint16(3), uint16(0), []byte("E\x00\x00\x00\x0cC42501\x00\x00"))
	f.Add(make([]byte, 1000), uint16(1200), uint16(60000), []byte("d\x00\x00\x00\x01"))
	f.Fuzz(func(t *testing.T, body []byte, repeat, piece uint16, tail []byte) {
		want := [][]byte{body, bytes.Repeat(body[:min(len(body), 1000)], int(repeat%2000)), nil, body}
		var data []byte
		for _, b := range want {
			data = append(binary.BigEndian.AppendUint32(append(data, 'd'), uint32(4+len(b))), b...)
		}
		conn := newSocket(trickle{data: bytes.NewReader(append(data, tail...)), piece: int(piece) + 1})
		in := &wire{conn: conn, socket: conn, buf: make([]byte, wireBuffer)}
		var got [][]byte
		var err error
		for err == nil {
			var kind byte
			if kind, body, err = in.next(); kind != 0 {
				got = append(got, bytes.Clone(body))
			} else if err == nil {
				_, err = in.fill(time.Second)
			}
		}
		if len(got) < len(want) || !slices.EqualFunc(got[:len(want)], want, bytes.Equal) || len(tail) == 0 && !errors.Is(err, io.EOF) {
			t.Fatalf("got %d messages and %v", len(got), err)
		}
	})
}

func FuzzPosition(f *testing.F) {
	f.Add("00000001/0000A0B0", "pg1 -7 5 1 A000 12 A0B0")
	f.Add("1/2", "")
	f.Fuzz(func(t *testing.T, at, proof string) {
		if p, err := parsePoint(change.Position{At: at, Proof: proof}); err != nil {
			if change.ClassOf(err) != change.StopJob {
				t.Fatal(err)
			}
		} else if again, err := parsePoint(p.position()); err != nil || again != p {
			t.Fatalf("%+v became %+v, %v", p, again, err)
		}
	})
}
