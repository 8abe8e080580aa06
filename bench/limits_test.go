//go:build bench

package bench

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/tailrace/tailrace/internal/lab"
)

// A limit is the time that the server needs to send the data to a client that does nothing with it.

// connect returns a connection that reads in large blocks, and its pacer.
func connect(t *testing.T, url string) (*pgconn.PgConn, *pacer) {
	config, err := pgconn.ParseConfig(url)
	must(t, err)
	paced := new(pacer)
	config.BuildFrontend = func(r io.Reader, w io.Writer) *pgproto3.Frontend {
		paced.Reader = r
		return pgproto3.NewFrontend(bufio.NewReaderSize(paced, 1<<20), w)
	}
	conn, err := pgconn.ConnectConfig(t.Context(), config)
	must(t, err)
	return conn, paced
}

// pacer pauses after a short read, so that the socket fills. A client that takes
// each replication message as it arrives doubles the server's CPU.
type pacer struct {
	io.Reader
	pause time.Duration
	short bool
}

func (p *pacer) Read(buf []byte) (int, error) {
	if p.short {
		time.Sleep(p.pause)
	}
	n, err := p.Reader.Read(buf)
	p.short = n < 64<<10
	return n, err
}

// copyLimit times a binary COPY of the table's two halves, on a connection each.
func (s *source) copyLimit(t *testing.T) sample {
	middle, err := strconv.Atoi(lab.Query(t, s.url, "SELECT pg_relation_size('"+s.table+"') / 8192 / 2")[0])
	must(t, err)
	s.settle(t)
	var (
		copies sync.WaitGroup
		tags   [2]pgconn.CommandTag
		errs   [2]error
	)
	start := time.Now()
	for i, side := range []string{"<", ">="} {
		conn, _ := connect(t, s.url)
		copies.Go(func() {
			ctx := context.Background()
			defer conn.Close(ctx)
			tags[i], errs[i] = conn.CopyTo(ctx, io.Discard,
				fmt.Sprintf("COPY (SELECT * FROM %s WHERE ctid %s '(%d,0)') TO STDOUT (FORMAT binary)", s.table, side, middle))
		})
	}
	copies.Wait()
	elapsed := time.Since(start)
	must(t, errors.Join(errs[:]...))
	if rows := tags[0].RowsAffected() + tags[1].RowsAffected(); rows != int64(s.rows) {
		t.Fatalf("COPY sent %d rows of %d", rows, s.rows)
	}
	return sample{elapsed: elapsed}
}

// streamLimit times the binary stream up to the backlog's last commit, and counts its changes.
func (b *backlog) streamLimit(t *testing.T) (_ sample, changes int) {
	slot, ctx := b.newSlot(t), context.Background()
	b.settle(t)
	start := time.Now()
	conn, paced := connect(t, b.url+"?replication=database&wal_sender_timeout=0")
	defer conn.Close(ctx)
	must(t, pglogrepl.StartReplication(ctx, conn, slot, 0, pglogrepl.StartReplicationOptions{
		PluginArgs: []string{"proto_version '1'", "publication_names 'bench'", "binary 'true'"},
	}))
	paced.pause = 20 * time.Millisecond
	must(t, conn.Conn().SetReadDeadline(start.Add(10*time.Minute)))

	const header = 25 // of XLogData: its tag, two positions and a time
	for commits := 0; commits < b.transactions; {
		message, err := conn.ReceiveMessage(ctx)
		data, ok := message.(*pgproto3.CopyData)
		if !ok {
			t.Fatalf("the stream ended with %+v: %v", message, err)
		}
		if data.Data[0] == pglogrepl.XLogDataByteID {
			switch data.Data[header] {
			case 'I', 'U', 'D':
				changes++
			case 'C':
				commits++
			}
		}
	}
	return sample{elapsed: time.Since(start)}, changes
}
