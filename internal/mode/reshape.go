package mode

import (
	"encoding/binary"
	"math"
	"slices"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/spec"
)

// reshaping is the way from one layout of a mode to another, by which no value is lost.
type reshaping struct {
	*layout
	// from holds, for each physical column, the one that it gets its values from, or -1.
	from []int
	// rekeyed is set if the key has other columns than before.
	rekeyed bool
}

// reshape plans the table for other settings of its mode, or another schema.
func (l *layout) reshape(settings spec.Apply, s *change.Schema) *reshaping {
	r := &reshaping{layout: newLayout(settings, s)}
	r.from = slices.Repeat([]int{-1}, len(r.physical.Columns))
	var key []int
	for c, was := range matchColumns(l.Source, s) {
		if was < 0 || widening(l.Source.Columns[was].Type, s.Columns[c].Type) == nil {
			continue
		}
		if r.from[r.Values[c]] = l.Values[was]; r.Olds != nil && l.Olds != nil {
			r.from[r.Olds[c]] = l.Olds[was]
		}
		if slices.Contains(s.Key, c) && slices.Contains(l.Source.Key, was) {
			key = append(key, c)
		}
	}
	r.rekeyed = len(key) != len(s.Key) || len(key) != len(l.Source.Key)
	for i, at := range r.own {
		if at >= 0 {
			r.from[at] = l.own[i]
		}
	}
	for at, c := range l.physical.Columns {
		if !slices.Contains(r.from, at) {
			addSpare(r.physical, c)
			r.from = append(r.from, at)
		}
	}
	return r
}

// matchColumns returns the position in was of each column of now, or -1.
func matchColumns(was, now *change.Schema) []int {
	numbered := was.ID == now.ID && !was.Positional && !now.Positional
	match := make([]int, len(now.Columns))
	for c, column := range now.Columns {
		match[c] = slices.IndexFunc(was.Columns, func(old change.Column) bool {
			return numbered && old.ID == column.ID || !numbered && old.Name == column.Name
		})
	}
	// New columns come last. So where there are no numbers, a new name ahead of a
	// column that has kept its place is a rename. At the end it may not be one.
	for c := len(match) - 2; c >= 0 && !numbered && was.ID == now.ID; c-- {
		if match[c] < 0 && match[c+1] == c+1 && !slices.Contains(match, c) {
			match[c] = c
		}
	}
	return match
}

// convert returns physical rows in the new layout. Under a new key, history's current versions end at that time.
func (r *reshaping) convert(b *change.Batch, time int64) *change.Batch {
	out := change.NewBatch(r.physical)
	out.Ops = b.Ops
	for c, from := range r.from {
		if from < 0 {
			continue
		}
		was, now := b.Schema.Columns[from].Type, r.physical.Columns[c].Type
		src, dst, closing := &b.Columns[from], &out.Columns[c], r.rekeyed && c == r.at(spec.ValidTo)
		if was.Equal(now) && !closing {
			*dst = *src
			continue
		}
		widen := widening(was, now)
		for i, state := range src.States {
			switch {
			case state == change.Present:
				dst.Data = widen(dst.Data, src.Cell(i))
				dst.Seal()
			case closing:
				dst.Data = binary.LittleEndian.AppendUint64(dst.Data, uint64(time))
				dst.Seal()
			default:
				dst.AppendEmpty(change.Null)
			}
		}
	}
	padNull(out)
	return out
}

// wholeDigits holds the digits of the greatest integer of each kind.
var wholeDigits = map[change.Kind]int{change.Int16: 5, change.Int32: 10, change.Int64: 19}

// widening returns what appends a cell of one type as another, or nil unless that holds every value exactly.
func widening(from, to change.Type) func(dst, cell []byte) []byte {
	digits, integer := wholeDigits[from.Kind]
	if from.Kind == change.Decimal {
		digits = from.Precision - from.Scale
	}
	exact := integer || from.Kind == change.Decimal
	switch {
	case from.Equal(to), from.Kind == change.Int16 && to.Kind == change.Int32:
		return func(dst, cell []byte) []byte { return append(dst, cell...) }
	case integer && to.Kind == change.Int64:
		return func(dst, cell []byte) []byte { return binary.LittleEndian.AppendUint64(dst, uint64(change.Int(cell))) }
	case from.Kind == change.Float32 && to.Kind == change.Float64:
		return func(dst, cell []byte) []byte {
			return binary.LittleEndian.AppendUint64(dst, math.Float64bits(change.Float(cell)))
		}
	case exact && to.Kind == change.Decimal && digits <= to.Precision-to.Scale && from.Scale <= to.Scale:
		return func(dst, cell []byte) []byte {
			dst, _ = change.AppendDecimal(dst, []byte(from.Format(cell)), to) // it fits
			return dst
		}
	case to.Kind == change.String, exact && to.Kind == change.Numeric:
		return func(dst, cell []byte) []byte { return append(dst, from.Format(cell)...) }
	default:
		return nil
	}
}
