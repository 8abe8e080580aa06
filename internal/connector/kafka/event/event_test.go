package event

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/compare"
	"github.com/tailrace/tailrace/internal/connector/targettest"
)

var layouts = []Layout{{Format: Debezium}, {Format: Debezium, Schemas: true, DecimalText: true, Shared: true}, {Format: Flat}, {Format: Avro}}

func encode(l Layout, b *change.Batch) (all []Event, err error) {
	e := NewEncoder(NewPlan(l, "p", b.Schema), Options{})
	e.Start(b, "", time.Now())
	for row := 0; row < b.Len() && err == nil; row++ {
		var events []Event
		_, events, err = e.Row(nil, row)
		all = append(all, events...)
	}
	return all, err
}

func decoder(l Layout, s *change.Schema) *Decoder {
	return &Decoder{Plan: NewPlan(l, "p", s), Widths: map[uint32]int{0: len(s.Columns)}}
}

func single(t change.Type, cell []byte) *change.Batch {
	b := change.NewBatch(targettest.Table("t", 0, t))
	b.Columns[0].Append(cell)
	b.Ops = append(b.Ops, change.Insert)
	return b
}

func TestValues(t *testing.T) {
	of := func(kind change.Kind) change.Type { return change.Type{Kind: kind} }
	long := func(n int64) []byte { return binary.LittleEndian.AppendUint64(nil, uint64(n)) }
	float := func(f float64) []byte { return long(int64(math.Float64bits(f))) }
	money, wide := change.Type{Kind: change.Decimal, Precision: 5, Scale: 2}, change.Type{Kind: change.Decimal, Precision: 38}
	huge, _ := change.AppendDecimal(nil, []byte("-10000000000000000000000000000000000001"), wide)
	for _, c := range []struct {
		t              change.Type
		cell           []byte
		debezium, flat string
	}{
		{of(change.Int64), long(1<<53 + 1), `9007199254740993`, `9007199254740993`},
		{of(change.Float64), float(math.Copysign(0, -1)), `-0.0`, `-0.0`},
		{of(change.Float64), float(1e21), `1e+21`, `1e+21`},
		{of(change.Float64), float(math.NaN()), `"NaN"`, `"NaN"`},
		{of(change.Float64), float(math.Inf(-1)), `"-Infinity"`, `"-Infinity"`},
		{money, long(128), `"AIA="`, `"1.28"`},
		{money, long(-128), `"gA=="`, `"-1.28"`},
		{money, long(0), `"AA=="`, `"0.00"`},
		{wide, huge, `"+HoR7yoluSb/C8lf/////w=="`, `"-10000000000000000000000000000000000001"`},
		{of(change.Numeric), []byte("-1.28"), `{"scale":2,"value":"gA=="}`, `"-1.28"`},
		{of(change.Numeric), []byte("0.00256"), `{"scale":5,"value":"AQA="}`, `"0.00256"`},
		{of(change.Date), long(-735160)[:4], `-735160`, `"-0043-03-15"`},
		{of(change.Date), long(change.DateInfinity)[:4], `2147483647`, `"infinity"`},
		{of(change.Timestamp), long(1529507596945104), `1529507596945104`, `"2018-06-20T15:13:16.945104"`},
		{of(change.Timestamp), long(change.TimestampInfinity), `9223372036825200000`, `"infinity"`},
		{of(change.Timestamp), long(change.TimestampNegInfinity), `-9223372036832400000`, `"-infinity"`},
		{of(change.TimestampTZ), long(-1), `"1969-12-31T23:59:59.999999Z"`, `"1969-12-31T23:59:59.999999Z"`},
		{of(change.TimestampTZ), long(math.MaxInt64 - 1), `"+294247-01-10T04:00:54.775806Z"`, `"+294247-01-10T04:00:54.775806Z"`},
		{of(change.String), []byte("a\x00\"\\\né"), `"a\u0000\"\\\né"`, `"a\u0000\"\\\né"`},
		{of(change.JSON), []byte(`{"a": 1}`), `"{\"a\": 1}"`, `"{\"a\": 1}"`},
		{of(change.Bytes), []byte{0xff}, `"/w=="`, `"/w=="`},
		{change.Type{Kind: change.List, Elem: &money}, change.AppendNullElement(change.AppendElement(nil, long(1))), `["AQ==",null]`, `["0.01",null]`},
	} {
		b := single(c.t, c.cell)
		for _, l := range layouts {
			events, err := encode(l, b)
			want, checked := map[Layout]string{{Format: Debezium}: c.debezium, {Format: Flat}: c.flat}[l]
			if err != nil || checked && !strings.Contains(string(events[0].Value), `"c0":`+want+"}") {
				t.Errorf("%s in %s is %s, %v; want %s", b.Literal(0, 0), l.Format, events[0].Value, err, want)
			}
			back := change.NewBatch(b.Schema)
			if err := decoder(l, b.Schema).Decode(back, events[0].Value); err != nil || !compare.Equal(b, 0, back, 0) {
				t.Errorf("%s does not come back from %q: %v", b.Literal(0, 0), events[0].Value, err)
			}
		}
	}
	for _, b := range []*change.Batch{single(of(change.Numeric), []byte("NaN")), single(of(change.Timestamp), long(debeziumInfinity))} {
		if _, err := encode(Layout{Format: Debezium}, b); change.ClassOf(err) != change.BadValue {
			t.Errorf("%s gives %v, want a BadValue fault", b.Literal(0, 0), err)
		}
	}
}

func everyType(rows int) *change.Batch {
	return targettest.RandomRows(rand.New(rand.NewPCG(1, 1)), targettest.Table("t", 1, targettest.EveryType()...), 0, rows)
}

// conforms checks a payload as Kafka Connect's JsonConverter would.
func conforms(schema node, payload any) error {
	ok := false
	switch value := payload.(type) {
	case nil:
		ok = schema.Optional
	case bool:
		ok = schema.Type == "boolean"
	case string:
		ok = schema.Type == "string" || schema.Type == "bytes"
	case json.Number:
		ok = schema.Type == "float" || schema.Type == "double" || strings.HasPrefix(schema.Type, "int") && !strings.ContainsAny(string(value), ".e")
	case []any:
		for _, item := range value {
			if err := conforms(*schema.Items, item); err != nil {
				return err
			}
		}
		ok = schema.Type == "array"
	case map[string]any:
		for _, field := range schema.Fields {
			member, found := value[*field.Field]
			if err := conforms(field, member); err != nil || !found {
				return fmt.Errorf("%s: %w", *field.Field, err)
			}
		}
		ok = len(value) == len(schema.Fields)
	}
	if !ok {
		return fmt.Errorf("%v is no %s", payload, schema)
	}
	return nil
}

func TestPayloadsFitTheirSchemas(t *testing.T) {
	for _, l := range []Layout{{Format: Debezium, Schemas: true}, layouts[1]} {
		events, err := encode(l, targettest.Append(everyType(50), change.Delete))
		for _, e := range events {
			for _, data := range [][]byte{e.Key, e.Value} {
				var wrapped struct {
					Schema  node
					Payload any
				}
				d := json.NewDecoder(strings.NewReader(string(data)))
				if d.UseNumber(); err == nil {
					err = d.Decode(&wrapped)
				}
				if err == nil {
					err = conforms(wrapped.Schema, wrapped.Payload)
				}
			}
		}
		if err != nil {
			t.Fatal(err)
		}
	}
}

func TestEncodingAllocatesNothing(t *testing.T) {
	b := everyType(100)
	b.Origins = []change.Origin{{}, {Row: 50, Txn: change.Txn{At: change.Position{At: "0/1"}, ID: "7"}}}
	for _, l := range layouts {
		e, buf := NewEncoder(NewPlan(l, "p", b.Schema), Options{}), make([]byte, 1<<20)
		if n := testing.AllocsPerRun(3, func() {
			e.Start(b, "", time.Now())
			for row := range b.Len() {
				_, _, _ = e.Row(buf[:0], row)
			}
		}); n > 0 {
			t.Errorf("%+v takes %v allocations", l, n)
		}
	}
}

func TestForms(t *testing.T) {
	got := FormsOf(change.Type{Kind: change.List, Elem: &change.Type{Kind: change.Date}})
	want := Forms{
		Debezium: "array of int32 (io.debezium.time.Date)", Flat: "array of string (ISO 8601)",
		Avro: `{"items":["null",{"connect.name":"io.debezium.time.Date","connect.version":1,"type":"int"}],"type":"array"}`,
	}
	if got != want {
		t.Fatalf("got %+v", got)
	}
}

func FuzzDecode(f *testing.F) {
	b := everyType(2)
	var decoders []*Decoder
	for i, l := range layouts {
		events, _ := encode(l, b)
		f.Add(uint8(i), events[0].Value)
		decoders = append(decoders, decoder(l, b.Schema))
	}
	f.Fuzz(func(t *testing.T, layout uint8, value []byte) {
		rows := change.NewBatch(b.Schema)
		err := decoders[int(layout)%len(decoders)].Decode(rows, value)
		for c, v := range rows.Columns {
			if len(v.States) != rows.Len() || v.Offset(rows.Len()) != len(v.Data) || err != nil && rows.Len() > 0 {
				t.Fatalf("column %d does not hold %d whole cells: %v", c, rows.Len(), err)
			}
		}
	})
}
