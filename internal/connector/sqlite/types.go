package sqlite

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/relational"
)

// affinity is what a column converts its values to, where it can.
type affinity uint8

const (
	untyped affinity = iota
	integers
	texts
	blobs
	reals
	numbers
)

func affinityOf(declared string) affinity {
	declared = fold(declared)
	has := func(parts ...string) bool {
		return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(declared, part) })
	}
	switch {
	case declared == "", declared == "any":
		return untyped
	case has("int"):
		return integers
	case has("char", "clob", "text"):
		return texts
	case has("blob"):
		return blobs
	case has("real", "floa", "doub"): //nolint:misspell // SQLite looks for just these letters.
		return reals
	}
	return numbers
}

var decimalType = regexp.MustCompile(`^(?:decimal|numeric|number)\s*(?:\(\s*(\d+)\s*(?:,\s*(\d+)\s*)?\))?$`)

func typeOf(declared string) change.Type {
	declared = fold(declared)
	if m := decimalType.FindStringSubmatch(declared); m != nil {
		precision, _ := strconv.Atoi(m[1])
		scale, _ := strconv.Atoi(m[2])
		if precision < max(1, scale) || precision > change.MaxPrecision {
			return change.Type{Kind: change.Numeric}
		}
		return change.Type{Kind: change.Decimal, Precision: precision, Scale: scale}
	}
	kind := change.String
	switch a := affinityOf(declared); {
	case a == integers:
		kind = change.Int64
	case a == reals:
		kind = change.Float64
	case a == blobs:
		kind = change.Bytes
	case declared == "boolean", declared == "bool":
		kind = change.Bool
	}
	return change.Type{Kind: kind}
}

// keyClasses lists what a key column may hold. NULLs are not unique, and values
// of other classes could become equal in the copy, as 1 and '1' do in a String.
func keyClasses(a affinity) []relational.Class {
	switch a {
	case blobs:
		return []relational.Class{relational.Blob}
	case untyped:
		return []relational.Class{relational.Text}
	}
	return []relational.Class{relational.Integer, relational.Real, relational.Text}
}

var classNames = [...]string{"null", "integer", "real", "text", "blob"}

// vanished is what a trigger logs for a column that its table no longer has.
var vanished = []byte("\xfftailrace\xd1\x7c\x09\xe4\x5b\xa2\x38")

// dialect implements relational.Dialect.
type dialect struct {
	// distrustKey is told of a table whose primary key cannot serve as a key.
	distrustKey func(table string)
}

func (dialect) Quote(name string) string { return quote(name) }

func (d dialect) Decoder(s *change.Schema, column int) relational.Decoder {
	c := s.Columns[column]
	a, encode, inKey := affinityOf(c.Native), encoder(c.Type), slices.Contains(s.Key, column)
	classes := keyClasses(a)
	return func(v *change.Vector, value *relational.Value) error {
		switch {
		case value.Class == relational.Blob && bytes.Equal(value.Bytes, vanished):
			return change.Faultf(change.Reload, "the column %q of %s was dropped or renamed", c.Name, s.Name)
		case inKey && !slices.Contains(classes, value.Class):
			d.distrustKey(s.Name.Table)
			return change.Faultf(change.Reload, "the key column %q of %s holds a value of type %s, so the table will be copied without a key",
				c.Name, s.Name, classNames[value.Class])
		case value.Class == relational.Null:
			v.AppendEmpty(change.Null)
			return nil
		case value.Class == relational.Integer && a == reals:
			// SQLite stores whole reals as integers, and a trigger may see them so.
			*value = relational.Value{Class: relational.Real, Float: float64(value.Int)}
		}
		data, err := encode(v.Data, value)
		if err == nil {
			v.Data = data
			v.Seal()
		}
		return err
	}
}

var errNotUTF8 = errors.New("it is text that is not valid UTF-8")

func wrongClass(v *relational.Value) error {
	return fmt.Errorf("it is a value of type %s", classNames[v.Class])
}

// encoder returns a function that appends a value's cell.
func encoder(t change.Type) func(dst []byte, v *relational.Value) ([]byte, error) {
	switch t.Kind {
	case change.Int64:
		return func(dst []byte, v *relational.Value) ([]byte, error) {
			if v.Class != relational.Integer {
				return nil, wrongClass(v)
			}
			return binary.LittleEndian.AppendUint64(dst, uint64(v.Int)), nil
		}
	case change.Float64:
		return func(dst []byte, v *relational.Value) ([]byte, error) {
			if v.Class != relational.Real {
				return nil, wrongClass(v)
			}
			return binary.LittleEndian.AppendUint64(dst, math.Float64bits(v.Float)), nil
		}
	case change.Bool:
		return func(dst []byte, v *relational.Value) ([]byte, error) {
			if v.Class != relational.Integer || v.Int&^1 != 0 {
				return nil, errors.New("it is neither 0 nor 1")
			}
			return append(dst, byte(v.Int)), nil
		}
	case change.Bytes:
		return func(dst []byte, v *relational.Value) ([]byte, error) {
			if v.Class != relational.Blob && v.Class != relational.Text {
				return nil, wrongClass(v)
			}
			return append(dst, v.Bytes...), nil
		}
	case change.Numeric:
		return appendNumber
	case change.Decimal:
		var digits []byte
		return func(dst []byte, v *relational.Value) (_ []byte, err error) {
			if digits, err = appendNumber(digits[:0], v); err != nil {
				return nil, err
			}
			return change.AppendDecimal(dst, digits, t)
		}
	}
	return appendText
}

// appendNumber writes a real with the fewest digits that read back as the same value.
func appendNumber(dst []byte, v *relational.Value) ([]byte, error) {
	switch {
	case v.Class == relational.Integer:
		return strconv.AppendInt(dst, v.Int, 10), nil
	case v.Class != relational.Real:
		return nil, wrongClass(v)
	case math.IsInf(v.Float, 0):
		return nil, errors.New("it is infinite")
	}
	return strconv.AppendFloat(dst, v.Float, 'f', -1, 64), nil
}

// appendText writes text as it is, and any other value as its SQL literal.
func appendText(dst []byte, v *relational.Value) ([]byte, error) {
	switch size := math.Abs(v.Float); {
	case v.Class == relational.Text:
		if !utf8.Valid(v.Bytes) {
			return nil, errNotUTF8
		}
		return append(dst, v.Bytes...), nil
	case v.Class == relational.Blob:
		return fmt.Appendf(dst, "X'%X'", v.Bytes), nil
	case v.Class == relational.Integer:
		return appendNumber(dst, v)
	case math.IsInf(size, 0):
		return append(strconv.AppendFloat(dst, math.Copysign(9, v.Float), 'f', 1, 64), "e+999"...), nil
	case size >= 1e15, size < 1e-4 && size > 0:
		return strconv.AppendFloat(dst, v.Float, 'e', -1, 64), nil
	case size == math.Trunc(size):
		return strconv.AppendFloat(dst, v.Float, 'f', 1, 64), nil
	}
	return appendNumber(dst, v)
}

var numberText = regexp.MustCompile(`^-?\d+(\.\d+)?(e[-+]\d+)?$`)

func (dialect) Argument(c change.Column, cell []byte) relational.Value {
	if c.Type.Kind == change.Bytes {
		return relational.Value{Class: relational.Blob, Bytes: cell}
	}
	if c.Type.Kind == change.Bool {
		return relational.Int(int64(cell[0]))
	}
	text := c.Type.Format(cell)
	switch a := affinityOf(c.Native); {
	case a == blobs:
		blob, _ := hex.DecodeString(strings.Trim(text, "X'"))
		return relational.Value{Class: relational.Blob, Bytes: blob}
	case a == texts, a == untyped, c.Type.Kind != change.Float64 && !numberText.MatchString(text):
		return relational.String(text)
	}
	whole, fraction, _ := strings.Cut(text, ".")
	if n, err := strconv.ParseInt(whole, 10, 64); err == nil && strings.Trim(fraction, "0") == "" {
		return relational.Int(n)
	}
	// Go rounds to the nearest real, which SQLite does not promise. Past the range, that is infinity.
	real, _ := strconv.ParseFloat(text, 64)
	return relational.Value{Class: relational.Real, Float: real}
}
