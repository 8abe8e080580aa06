package targettest

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"strings"

	"github.com/tailrace/tailrace/internal/change"
)

// Table returns a schema with columns c0, c1 and so on, whose first keyColumns are the key.
func Table(name string, keyColumns int, types ...change.Type) *change.Schema {
	s := &change.Schema{Name: change.Name{Schema: "main", Table: name}, ID: name}
	for i, t := range types {
		s.Columns = append(s.Columns, change.Column{Name: fmt.Sprintf("c%d", i), ID: i + 1, Type: t})
		if i < keyColumns {
			s.Key = append(s.Key, i)
		}
	}
	return s
}

// The types that most cases use.
var (
	Int  = change.Type{Kind: change.Int64}
	Text = change.Type{Kind: change.String}
)

// EveryType returns Int, and then every type alone and in a list.
func EveryType() []change.Type {
	types := []change.Type{Int}
	for _, kind := range []change.Kind{
		change.Bool, change.Int16, change.Int32, change.Int64, change.Float32, change.Float64, change.Date, change.Timestamp,
		change.TimestampTZ, change.String, change.Numeric, change.UUID, change.JSON, change.Bytes,
	} {
		types = append(types, change.Type{Kind: kind})
	}
	for _, d := range [][2]int{{5, 2}, {18, 0}, {19, 19}, {38, 9}} {
		types = append(types, change.Type{Kind: change.Decimal, Precision: d[0], Scale: d[1]})
	}
	for _, elem := range types[1:] {
		types = append(types, change.Type{Kind: change.List, Elem: &elem})
	}
	return types
}

// Unchanged stands for such a cell in the arguments of Append.
type Unchanged struct{}

// Append adds a row of Int and Text cells, given as int, string, nil or Unchanged. The rest are NULL.
func Append(b *change.Batch, op change.Op, cells ...any) *change.Batch {
	for c := range b.Columns {
		var cell any
		if c < len(cells) {
			cell = cells[c]
		}
		switch cell := cell.(type) {
		case int:
			b.Columns[c].Append(binary.LittleEndian.AppendUint64(nil, uint64(cell)))
		case string:
			b.Columns[c].Append([]byte(cell))
		case Unchanged:
			b.Columns[c].AppendEmpty(change.Unchanged)
		default:
			b.Columns[c].AppendEmpty(change.Null)
		}
	}
	b.Ops = append(b.Ops, op)
	return b
}

// RandomRows returns Inserts whose first column counts up from first. The others favour edge values.
func RandomRows(r *rand.Rand, s *change.Schema, first, n int) *change.Batch {
	b := change.NewBatch(s)
	for row := range n {
		b.Columns[0].Append(binary.LittleEndian.AppendUint64(nil, uint64(first+row)))
		for c := 1; c < len(s.Columns); c++ {
			if r.IntN(5) == 0 {
				b.Columns[c].AppendEmpty(change.Null)
			} else {
				b.Columns[c].Append(randomCell(r, s.Columns[c].Type))
			}
		}
		b.Ops = append(b.Ops, change.Insert)
	}
	return b
}

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

func randomCell(r *rand.Rand, t change.Type) []byte {
	le := binary.LittleEndian
	// between returns a number in the range, often at one of its ends.
	between := func(lo, hi int64) int64 { return pick(r, lo, hi, 0, -1, lo+r.Int64N(hi-lo), lo+r.Int64N(hi-lo)) }
	const firstDay, lastDay, micros = -719162, 2932896, 86400e6
	switch t.Kind {
	case change.Bool:
		return []byte{byte(r.IntN(2))}
	case change.Int16:
		return le.AppendUint32(nil, uint32(between(math.MinInt16, math.MaxInt16)))
	case change.Int32:
		return le.AppendUint32(nil, uint32(between(math.MinInt32, math.MaxInt32)))
	case change.Int64:
		return le.AppendUint64(nil, pick(r, r.Uint64(), math.MaxInt64, 1<<63, 0, 1<<53+1))
	case change.Float32:
		return le.AppendUint32(nil, math.Float32bits(pick(r, float32(r.NormFloat64()), 0, 0.1, math.MaxFloat32, -math.SmallestNonzeroFloat32)))
	case change.Float64:
		return le.AppendUint64(nil, math.Float64bits(pick(r, r.NormFloat64(), 0, 0.1, -math.MaxFloat64, math.SmallestNonzeroFloat64)))
	case change.Date:
		return le.AppendUint32(nil, uint32(between(firstDay, lastDay)))
	case change.Timestamp, change.TimestampTZ:
		return le.AppendUint64(nil, uint64(between(firstDay*micros, (lastDay+1)*micros-1)))
	case change.Decimal:
		digits := []byte(strings.Repeat("9", t.Precision))
		for i := range r.IntN(2) * len(digits) {
			digits[i] = pick[byte](r, '0', '0', '1', '7')
		}
		whole := t.Precision - t.Scale
		cell, _ := change.AppendDecimal(nil, fmt.Appendf(nil, "%s%s.%s", pick(r, "", "-"), digits[:whole], digits[whole:]), t)
		return cell
	case change.Numeric:
		return []byte(pick(r, "0", "-1.50", "0.000000000000000000000000000000000000000000001", fmt.Sprint(r.Uint64(), "")+strings.Repeat("9", 30)))
	case change.UUID:
		return fmt.Appendf(nil, "%08x-%04x-4000-8000-%012x", r.Uint32(), r.IntN(1<<16), r.Int64N(1<<48))
	case change.JSON:
		return []byte(pick(r, `null`, `"é\n"`, `[1, 2.50]`, fmt.Sprintf(`{"a": %d}`, r.Int())))
	case change.Bytes:
		return pick(r, []byte{}, []byte{0}, []byte{0xff, '\\', '\n'}, le.AppendUint64(nil, r.Uint64()))
	case change.List:
		cell := []byte{}
		for range pick(r, 0, 1, 3, 20) {
			if r.IntN(6) == 0 {
				cell = change.AppendNullElement(cell)
			} else {
				cell = change.AppendElement(cell, randomCell(r, *t.Elem))
			}
		}
		return cell
	default:
		return []byte(pick(r, "", " ", "NULL", `\N`, "a'b\"c\\d\t\r\n{,}", "ab", "AB ", strings.Repeat("é€𝄞", r.IntN(40)), fmt.Sprint(r.Uint64())))
	}
}
