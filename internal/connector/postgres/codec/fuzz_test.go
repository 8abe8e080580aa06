package codec

import (
	"maps"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/tailrace/tailrace/internal/change"
)

const (
	pairOID  = 20001 // a composite of a text and an array of ranges
	arrayOID = 30000 // plus the element's OID
)

// offlineTypes returns every scalar, a range, a multirange, a composite, and an array of each.
func offlineTypes() *Types {
	t := &Types{types: maps.Clone(scalars), version: 180000}
	t.types[pgtype.NumrangeOID] = pgType{form: rangeOf, parts: []uint32{pgtype.NumericOID}}
	t.types[pgtype.NummultirangeOID] = pgType{form: multirange, parts: []uint32{pgtype.NumrangeOID}}
	t.types[pairOID] = pgType{form: composite, parts: []uint32{pgtype.TextOID, arrayOID + pgtype.NumrangeOID}}
	for oid := range maps.Clone(t.types) {
		t.types[arrayOID+oid] = pgType{form: array, parts: []uint32{oid}, delimiter: ','}
	}
	t.complete()
	return t
}

func numericTypmod(precision, scale int32) int32 { return precision<<16 | scale + 4 }

// common holds a value of each type that most tables are made of.
var common = []struct {
	name         string
	oid          uint32
	typmod       int32
	binary, text string
}{
	{"bool", pgtype.BoolOID, -1, "\x01", "t"},
	{"int4", pgtype.Int4OID, -1, "\x00\x01\xe2\x40", "123456"},
	{"int8", pgtype.Int8OID, -1, "\x00\x00\x00\x00\x00\x12\xd6\x87", "1234567"},
	{"float8", pgtype.Float8OID, -1, "\x40\x09\x21\xfb\x54\x44\x2d\x18", "3.141592653589793"},
	{"decimal", pgtype.NumericOID, numericTypmod(12, 2), "\x00\x02\x00\x00\x00\x00\x00\x02\x04\xd2\x15\xe0", "1234.56"},
	{"wide decimal", pgtype.NumericOID, numericTypmod(38, 9), "\x00\x02\x00\x00\x00\x00\x00\x02\x04\xd2\x15\xe0", "1234.56"},
	{"long decimal", pgtype.NumericOID, numericTypmod(38, 4), "\x00\x05\x00\x03\x00\x00\x00\x04\x00\x01\x00\x02\x00\x03\x00\x04\x00\x05", "1000200030004.0005"},
	{"numeric", pgtype.NumericOID, -1, "\x00\x02\x00\x00\x00\x00\x00\x02\x04\xd2\x15\xe0", "1234.56"},
	{"date", pgtype.DateOID, -1, "\x00\x00\x22\x3e", "2024-01-01"},
	{"timestamptz", pgtype.TimestamptzOID, -1, "\x00\x02\xb0\xd5\xd4\xea\x22\x40", "2024-01-01 00:00:00.123456+00"},
	{"uuid", pgtype.UUIDOID, -1, "0123456789abcdef", "30313233-3435-3637-3839-616263646566"},
	{"text", pgtype.TextOID, -1, "delivered", "delivered"},
	{"jsonb", pgtype.JSONBOID, -1, "\x01{\"a\": 1}", `{"a": 1}`},
	{"list", arrayOID + pgtype.TextOID, -1, "\x00\x00\x00\x01\x00\x00\x00\x01\x00\x00\x00\x19\x00\x00\x00\x02\x00\x00\x00\x01\x00\x00\x00\x02a\"\xff\xff\xff\xff", `{"a\"",NULL}`},
	{"range", pgtype.NumrangeOID, -1, "\x12\x00\x00\x00\x08\x00\x00\x00\x00\x00\x00\x00\x00", "[0,)"},
	{"composite", pairOID, -1, "\x00\x00\x00\x02\x00\x00\x00\x19\x00\x00\x00\x01\"\x00\x00\x84\x72\xff\xff\xff\xff", `("""",)`},
}

// eachCommon calls f with both decoders of each common type, and a value for each.
func eachCommon(f func(name string, decode Decoder, src []byte)) {
	types := offlineTypes()
	for _, c := range common {
		to := types.Natural(c.oid, c.typmod, 0)
		decode, _ := types.Binary(c.oid, to)
		f("binary/"+c.name, decode, []byte(c.binary))
		f("text/"+c.name, types.Text(c.oid, to), []byte(c.text))
	}
}

func TestDecodersDoNotAllocate(t *testing.T) {
	dst := make([]byte, 0, 100)
	eachCommon(func(name string, decode Decoder, src []byte) {
		var err error
		if allocs := testing.AllocsPerRun(10, func() { _, err = decode(dst, src) }); allocs > 0 || err != nil {
			t.Errorf("%s: %v allocations, %v", name, allocs, err)
		}
	})
}

func BenchmarkDecoders(b *testing.B) {
	dst := make([]byte, 0, 100)
	eachCommon(func(name string, decode Decoder, src []byte) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				_, _ = decode(dst, src)
			}
		})
	})
}

// fuzz gives the input to every decoder that find returns. growth is the most
// bytes of cell that a byte of input may give.
func fuzz(f *testing.F, growth int, find func(*Types, uint32, change.Type) (Decoder, bool)) {
	types := offlineTypes()
	var checks []func(*testing.T, []byte)
	for _, oid := range slices.Sorted(maps.Keys(types.types)) {
		targets := []change.Type{asString, types.Natural(oid, -1, 0), types.Natural(oid, numericTypmod(18, 3), 0), types.Natural(oid, numericTypmod(38, 20), 0)}
		for _, to := range slices.CompactFunc(targets, change.Type.Equal) {
			if decode, ok := find(types, oid, to); ok {
				checks = append(checks, func(t *testing.T, src []byte) {
					if cell, _ := run(t, decode, to, src); len(cell) > growth*(1+len(src)) {
						t.Fatalf("type %d as %s: %d bytes gave %d", oid, to, len(src), len(cell))
					}
				})
			}
		}
	}
	f.Fuzz(func(t *testing.T, src []byte) {
		for _, check := range checks {
			check(t, src)
		}
	})
}

func FuzzBinary(f *testing.F) {
	for _, c := range common {
		f.Add([]byte(c.binary))
	}
	// The longest numeric has 147,455 digits, most of which may be zeros that are not sent.
	fuzz(f, 150_000/numericHeader, (*Types).Binary)
}

func FuzzText(f *testing.F) {
	for _, c := range common {
		f.Add([]byte(c.text))
		f.Add([]byte(`{"` + c.text + `"}`))
	}
	fuzz(f, 16, func(t *Types, oid uint32, to change.Type) (Decoder, bool) { return t.Text(oid, to), true })
}
