package relational

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"unicode/utf8"

	"github.com/tailrace/tailrace/internal/change"
)

func isInteger(t change.Type) bool {
	return t.Kind == change.Int16 || t.Kind == change.Int32 || t.Kind == change.Int64
}

func isFloat(t change.Type) bool { return t.Kind == change.Float32 || t.Kind == change.Float64 }

func isNumber(t change.Type) bool {
	return isInteger(t) || t.Kind == change.Decimal || t.Kind == change.Numeric
}

func isFinite(cell []byte) bool { return math.Abs(change.Float(cell)) <= math.MaxFloat64 }

// compatible reports whether a field's column can hold values of its type, some of them at least.
func compatible(f *Field) bool {
	switch from, to := f.From, f.Holds; {
	case f.Exact, f.Generated, from.Equal(to), to.Kind == change.String:
		return true
	case isNumber(to):
		return isNumber(from) || from.Kind == change.String || from.Kind == change.Bool && isInteger(to)
	case isFloat(to):
		return isFloat(from)
	case to.Kind == change.Bytes:
		return false
	default:
		return from.Kind == change.String && (to.Kind == "" || to.IsText() || to.Kind == change.List)
	}
}

var (
	errRange   = errors.New("it is out of range")
	errRounded = errors.New("it would be rounded")
	errPadded  = errors.New("it would lose its trailing spaces")
)

// limits returns what refuses the cells that a field's column would refuse or change, or nil if it takes all.
func limits(f *Field) func(cell []byte) error {
	from, to := f.From, f.Holds
	switch {
	case f.Generated, from.Kind == change.Bool && isInteger(to):
		return nil
	case f.Chars > 0 || f.Bytes > 0 || f.Padded:
		return asText(from, f.fitsLength)
	case isFloat(to) && (f.Finite || from.Width() > to.Width()):
		return f.fitsFloat
	case isInteger(to) && !isInteger(from), to.Kind == change.Decimal && !from.Equal(to):
		return asText(from, f.fitsDigits)
	case to.Kind == change.Numeric && f.Finite:
		return asText(from, f.fitsDigits)
	case f.Min != 0 || f.Max != 0 || f.Tick > 1:
		return f.fitsRange
	}
	return nil
}

func asText(t change.Type, check func([]byte) error) func([]byte) error {
	if t.IsText() || t.Kind == change.Bytes {
		return check
	}
	return func(cell []byte) error { return check(AppendText(make([]byte, 0, 48), t, cell)) }
}

func (c *Column) fitsLength(text []byte) error {
	switch {
	case c.Bytes > 0 && len(text) > c.Bytes:
		return fmt.Errorf("it has %d bytes, and the most is %d", len(text), c.Bytes)
	case c.Chars > 0 && len(text) > c.Chars && utf8.RuneCount(text) > c.Chars:
		return fmt.Errorf("it has %d characters, and the most is %d", utf8.RuneCount(text), c.Chars)
	case c.Padded && bytes.HasSuffix(text, []byte(" ")):
		return errPadded
	}
	return nil
}

func (c *Column) fitsFloat(cell []byte) error {
	switch f := change.Float(cell); {
	case c.Finite && !isFinite(cell):
		return fmt.Errorf("it is %v", f)
	case c.Holds.Kind == change.Float32 && float64(float32(f)) != f && !math.IsNaN(f):
		return errRounded
	}
	return nil
}

func (c *Column) fitsRange(cell []byte) error {
	switch n := change.Int(cell); {
	case (c.Min != 0 || c.Max != 0) && (n < c.Min || n > c.Max):
		return errRange
	case c.Tick > 1 && n%c.Tick != 0 && n != change.TimestampInfinity && n != change.TimestampNegInfinity:
		return errRounded
	}
	return nil
}

// fitsDigits leaves the range of an integer to the database, which refuses and does not round.
func (c *Column) fitsDigits(text []byte) error {
	if string(text) == "NaN" && !c.Finite && c.Holds.Kind == change.Decimal {
		return nil
	}
	whole, fraction, _ := bytes.Cut(bytes.TrimPrefix(text, []byte("-")), []byte("."))
	switch {
	case len(whole) == 0 || len(bytes.Trim(whole, "0123456789"))+len(bytes.Trim(fraction, "0123456789")) > 0:
		return errors.New("it is not a finite number")
	case c.Holds.Kind != change.Numeric && len(bytes.TrimRight(fraction, "0")) > c.Holds.Scale:
		return errRounded
	case c.Holds.Kind == change.Decimal && len(bytes.TrimLeft(whole, "0")) > c.Holds.Precision-c.Holds.Scale:
		return errRange
	}
	return nil
}

var errNull = errors.New("it is NULL")

// vet returns the fault of a cell that the table would refuse or change.
func (l *Layout) vet(b *change.Batch) error {
	for _, f := range l.Fields[:len(b.Columns)] {
		v := &b.Columns[f.Index]
		for _, check := range [...]func([]byte) error{f.fits, f.Check} {
			for row := 0; check != nil && row < b.Len(); row++ {
				if v.States[row] != change.Present {
					continue
				}
				if err := check(v.Cell(row)); err != nil {
					return l.badValue(b, row, f, err)
				}
			}
		}
		for row := 0; f.NotNull && !f.Generated && row < b.Len(); row++ {
			if v.States[row] == change.Null && (b.Ops[row] == change.Insert || b.Ops[row] == change.Update) {
				return l.badValue(b, row, f, errNull)
			}
		}
	}
	return nil
}

func (l *Layout) badValue(b *change.Batch, row int, f *Field, cause error) *change.Fault {
	name := b.Schema.Columns[f.Index].Name
	fault := change.Faultf(change.BadValue, "column %q of %s does not fit the target's %s: %w", name, b.DescribeRow(row), f.Type, cause)
	if !f.Exact || errors.Is(cause, errNull) {
		// The type is the user's, so there is no use in copying the column as text.
		return fault.WithFix("correct the value, or alter the column %s of %s in the target; the next run reloads the table", f.Quoted, l.Quoted)
	}
	if fault.Column = name; f.From.Kind == change.String {
		return fault.WithFix("correct the value, or exclude the column in a pipeline file; the next run reloads the table")
	}
	return fault.WithFix("%s", b.BadValue(row, f.Index, cause).Fix)
}
