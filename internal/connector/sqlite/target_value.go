package sqlite

import (
	"errors"
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/relational"
)

var (
	errNaN       = errors.New("it is NaN")
	errConverted = errors.New("the column's affinity would convert it to a number that reads differently")
	anyNumber    = regexp.MustCompile(`^\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*$`)
)

// numeric reports whether a field's column turns text into numbers where it can.
func numeric(f *relational.Field) bool {
	a := affinityOf(f.Type)
	return a == integers || a == reals || a == numbers
}

func (*database) Bind(s *change.Schema, f *relational.Field) {
	// A column of any declared type can hold a value of any class. What matters is its affinity.
	from, a := f.From, affinityOf(f.Type)
	f.Read, f.Holds = "t."+f.Quoted, from
	// The source's own spelling of numbers is the one to read back.
	spelled := s.System == system && from.Kind == change.String
	f.Decode = relational.CellDecoder(func(dst []byte, v *relational.Value) ([]byte, error) {
		if spelled {
			return appendText(dst, v)
		}
		return relational.ParseValue(dst, from, v)
	})
	switch {
	case from.Kind == change.Float32, from.Kind == change.Float64:
		f.Check = func(cell []byte) error {
			if math.IsNaN(change.Float(cell)) {
				return errNaN
			}
			return nil
		}
	case f.Exact, !numeric(f), from.Kind == change.Bytes, from.Kind == change.Bool:
	default:
		f.Check = func(cell []byte) error {
			e := cellEncoder{Field: f, converts: true}
			v := e.value(cell)
			if v.Class == relational.Text && !anyNumber.Match(v.Bytes) {
				return nil
			}
			if v.Class == relational.Integer && a == reals {
				v = relational.Value{Class: relational.Real, Float: float64(v.Int)}
			}
			if back, err := relational.ParseValue(nil, from, &v); v.Class == relational.Text || err != nil || !sameNumber(from, back, cell) {
				return errConverted
			}
			return nil
		}
	}
}

// sameNumber lets a numeric lose the zeros that end its fraction.
func sameNumber(t change.Type, a, b []byte) bool {
	trim := func(text string) string {
		if t.Kind == change.Numeric && strings.Contains(text, ".") {
			return strings.TrimSuffix(strings.TrimRight(text, "0"), ".")
		}
		return text
	}
	return trim(string(a)) == trim(string(b))
}

// cellEncoder turns a field's cells into arguments, each of which is valid until the next.
type cellEncoder struct {
	*relational.Field
	// converts is set if the column would turn text into a number. We do that for it, since SQLite may round otherwise.
	converts, asText bool
	text             []byte
}

func encoders(fields []*relational.Field) []cellEncoder {
	all := make([]cellEncoder, len(fields))
	for i, f := range fields {
		all[i] = cellEncoder{Field: f, converts: numeric(f), asText: affinityOf(f.Type) == texts}
	}
	return all
}

func appendArguments(args []relational.Value, encoders []cellEncoder, b *change.Batch, row int32) []relational.Value {
	for i := range encoders {
		if v := &b.Columns[encoders[i].Index]; v.States[row] == change.Present {
			args = append(args, encoders[i].value(v.Cell(int(row))))
		} else {
			args = append(args, relational.Value{})
		}
	}
	return args
}

func (e *cellEncoder) value(cell []byte) relational.Value {
	switch kind := e.From.Kind; {
	case kind == change.Bytes:
		return relational.Value{Class: relational.Blob, Bytes: cell}
	case e.asText:
	case kind == change.Bool:
		return relational.Int(int64(cell[0]))
	case kind == change.Int16, kind == change.Int32, kind == change.Int64:
		return relational.Int(change.Int(cell))
	case kind == change.Float32, kind == change.Float64:
		return relational.Value{Class: relational.Real, Float: change.Float(cell)}
	}
	if !e.From.IsText() {
		e.text = relational.AppendText(e.text[:0], e.From, cell)
		cell = e.text
	}
	if e.converts && numberText.Match(cell) {
		whole, fraction, _ := strings.Cut(string(cell), ".")
		if n, err := strconv.ParseInt(whole, 10, 64); err == nil && strings.Trim(fraction, "0") == "" {
			return relational.Int(n)
		}
		real, _ := strconv.ParseFloat(string(cell), 64) // Past the range, that is infinity.
		return relational.Value{Class: relational.Real, Float: real}
	}
	return relational.Value{Class: relational.Text, Bytes: cell}
}
