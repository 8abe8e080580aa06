// Package change is the vocabulary that sources, the engine and targets share:
// types, schemas, batches of rows, log positions and faults.
package change

import (
	"fmt"
	"math"
)

// Kind is a family of values with one encoding in a cell. Numbers are
// little-endian. The names are stored in checkpoints.
type Kind string

// The kinds, each with its encoding.
const (
	Bool        Kind = "boolean"     // one byte, 0 or 1
	Int16       Kind = "int16"       // an int32
	Int32       Kind = "int32"       // an int32
	Int64       Kind = "int64"       // an int64
	Float32     Kind = "float32"     // IEEE 754
	Float64     Kind = "float64"     // IEEE 754
	Decimal     Kind = "decimal"     // unscaled two's complement: 8 bytes up to 18 digits, else 16
	Date        Kind = "date"        // int32 days since 1970
	Timestamp   Kind = "timestamp"   // int64 microseconds since 1970 on a clock with no zone
	TimestampTZ Kind = "timestamptz" // int64 microseconds since 1970 UTC
	String      Kind = "string"      // valid UTF-8
	Numeric     Kind = "numeric"     // text of a number that no Decimal is sure to hold
	UUID        Kind = "uuid"        // text, lower case with hyphens
	JSON        Kind = "json"        // text
	Bytes       Kind = "bytes"       // any bytes
	List        Kind = "list"        // see AppendElement; its elements are not lists
)

// The cells that stand for infinity and -infinity in dates and timestamps.
const (
	DateInfinity         = math.MaxInt32
	DateNegInfinity      = math.MinInt32
	TimestampInfinity    = math.MaxInt64
	TimestampNegInfinity = math.MinInt64
)

// MaxPrecision is the most digits that a Decimal has.
const MaxPrecision = 38

// Type is a Kind with its parameters.
type Type struct {
	Kind      Kind  `json:"kind"`
	Precision int   `json:"precision,omitempty"` // of a Decimal: 1 to MaxPrecision
	Scale     int   `json:"scale,omitempty"`     // of a Decimal: 0 to Precision
	Elem      *Type `json:"elem,omitempty"`      // of a List
}

// Width is the size of a cell in bytes, or 0 where it varies.
func (t Type) Width() int {
	switch t.Kind {
	case Bool:
		return 1
	case Int16, Int32, Float32, Date:
		return 4
	case Int64, Float64, Timestamp, TimestampTZ:
		return 8
	case Decimal:
		if t.Precision <= 18 {
			return 8
		}
		return 16
	default:
		return 0
	}
}

// IsText reports whether cells hold UTF-8 text.
func (t Type) IsText() bool {
	return t.Kind == String || t.Kind == Numeric || t.Kind == UUID || t.Kind == JSON
}

// Equal reports whether the two are the same type.
func (t Type) Equal(u Type) bool {
	if t.Kind == List && u.Kind == List {
		return t.Elem.Equal(*u.Elem)
	}
	return t == u
}

func (t Type) String() string {
	switch t.Kind {
	case Decimal:
		return fmt.Sprintf("decimal(%d,%d)", t.Precision, t.Scale)
	case List:
		return "list<" + t.Elem.String() + ">"
	default:
		return string(t.Kind)
	}
}
