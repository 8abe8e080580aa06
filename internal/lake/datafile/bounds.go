package datafile

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"math"
	"unicode"
	"unicode/utf8"

	"github.com/tailrace/tailrace/internal/change"
)

// textBound is the most bytes that a bound on text has.
const textBound = 64

// bounds gathers the statistics of a column.
type bounds struct {
	t change.Type
	// min and max are cells. Text is cut a little past textBound.
	min, max  []byte
	seen, nan bool
	nulls     int64
}

func (b *bounds) add(v *change.Vector) {
	for _, s := range v.States {
		if s != change.Present {
			b.nulls++
		}
	}
	var lo, hi int
	switch {
	case b.t.Kind == change.Bytes, b.t.Kind == change.List:
		return
	case b.t.IsText():
		lo, hi = textExtremes(v)
	case b.t.Kind == change.Float32, b.t.Kind == change.Float64:
		lo, hi = b.floatExtremes(v)
	case v.Width == 4, v.Width == 8:
		lo, hi = intExtremes(v)
	default:
		lo, hi = b.extremes(v)
	}
	if lo >= 0 {
		b.include(v.Cell(lo))
		b.include(v.Cell(hi))
	}
}

// The functions named extremes return the rows of the least and the greatest value, or -1.

func intExtremes(v *change.Vector) (lo, hi int) {
	lo, hi = -1, -1
	least, most := int64(math.MaxInt64), int64(math.MinInt64)
	for i, s := range v.States {
		if s != change.Present {
			continue
		}
		n := change.Int(v.Data[i*v.Width : (i+1)*v.Width])
		if n <= least {
			least, lo = n, i
		}
		if n >= most {
			most, hi = n, i
		}
	}
	return lo, hi
}

func (b *bounds) floatExtremes(v *change.Vector) (lo, hi int) {
	lo, hi = -1, -1
	least, most := math.Inf(1), math.Inf(-1)
	for i, s := range v.States {
		if s != change.Present {
			continue
		}
		f := change.Float(v.Data[i*v.Width : (i+1)*v.Width])
		if math.IsNaN(f) {
			b.nan = true
		}
		if f <= least {
			least, lo = f, i
		}
		if f >= most {
			most, hi = f, i
		}
	}
	return lo, hi
}

func textExtremes(v *change.Vector) (lo, hi int) {
	lo, hi = -1, -1
	var least, most []byte
	// Comparing the first eight bytes as a number settles nearly every cell.
	leastHead, mostHead := uint64(math.MaxUint64), uint64(0)
	start := uint32(0)
	for i, end := range v.Ends {
		cell := v.Data[start:end]
		start = end
		if v.States[i] != change.Present {
			continue
		}
		head := textHead(cell)
		if head < leastHead || head == leastHead && (lo < 0 || bytes.Compare(cell, least) < 0) {
			least, leastHead, lo = cell, head, i
		}
		if head > mostHead || head == mostHead && (hi < 0 || bytes.Compare(cell, most) > 0) {
			most, mostHead, hi = cell, head, i
		}
	}
	return lo, hi
}

func textHead(cell []byte) uint64 {
	if cap(cell) >= 8 {
		return binary.BigEndian.Uint64(cell[:8]) &^ (math.MaxUint64 >> (8 * uint(len(cell))))
	}
	var head [8]byte
	copy(head[:], cell)
	return binary.BigEndian.Uint64(head[:])
}

func (b *bounds) extremes(v *change.Vector) (lo, hi int) {
	if v.Width == 1 {
		return boolExtremes(v)
	}
	lo, hi = -1, -1
	for i, s := range v.States {
		if s != change.Present {
			continue
		}
		if lo < 0 || b.compare(v.Cell(i), v.Cell(lo)) < 0 {
			lo = i
		}
		if hi < 0 || b.compare(v.Cell(i), v.Cell(hi)) > 0 {
			hi = i
		}
	}
	return lo, hi
}

func boolExtremes(v *change.Vector) (lo, hi int) {
	at := [2]int{-1, -1}
	for i := 0; i < len(v.States) && min(at[0], at[1]) < 0; i++ {
		if v.States[i] == change.Present {
			at[v.Data[i]] = i
		}
	}
	if min(at[0], at[1]) < 0 {
		return max(at[0], at[1]), max(at[0], at[1])
	}
	return at[0], at[1]
}

func (b *bounds) compare(x, y []byte) int {
	switch {
	case b.t.IsText(), b.t.Kind == change.Bool:
		return bytes.Compare(x, y)
	case b.t.Kind == change.Float32, b.t.Kind == change.Float64:
		return cmp.Compare(change.Float(x), change.Float(y))
	case len(x) == 16:
		return cmp.Or(cmp.Compare(change.Int(x[8:]), change.Int(y[8:])), cmp.Compare(uint64(change.Int(x[:8])), uint64(change.Int(y[:8]))))
	default:
		return cmp.Compare(change.Int(x), change.Int(y))
	}
}

func (b *bounds) include(cell []byte) {
	cell = cell[:min(len(cell), textBound+1)]
	if !b.seen || b.compare(cell, b.min) < 0 {
		b.min = append([]byte{}, cell...)
	}
	if !b.seen || b.compare(cell, b.max) > 0 {
		b.max = append([]byte{}, cell...)
	}
	b.seen = true
}

func (b *bounds) stats() Stats {
	s := Stats{Nulls: b.nulls}
	switch {
	case !b.seen, b.nan:
	case b.t.IsText():
		s.Min, s.Max = cutText(b.min), b.max
		if len(b.max) > textBound {
			s.Max = raiseText(cutText(b.max))
		}
	case b.t.Kind == change.Float32, b.t.Kind == change.Float64:
		s.Min, s.Max = signZero(b.min, 0x80), signZero(b.max, 0)
	default:
		s.Min, s.Max = b.min, b.max
	}
	return s
}

// signZero gives a zero the sign that makes it a bound on both zeros.
func signZero(cell []byte, sign byte) []byte {
	if change.Float(cell) != 0 {
		return cell
	}
	return append(make([]byte, len(cell)-1), sign)
}

// cutText returns the whole characters in the first textBound bytes.
func cutText(text []byte) []byte {
	if len(text) <= textBound {
		return text
	}
	n := textBound
	for n > 0 && !utf8.RuneStart(text[n]) {
		n--
	}
	return text[:n]
}

// raiseText returns a text greater than all that start with prefix, or nil.
func raiseText(prefix []byte) []byte {
	for len(prefix) > 0 {
		r, size := utf8.DecodeLastRune(prefix)
		prefix = prefix[:len(prefix)-size]
		if r < unicode.MaxRune && utf8.ValidRune(r+1) && r != utf8.RuneError {
			return utf8.AppendRune(bytes.Clone(prefix), r+1)
		}
	}
	return nil
}
