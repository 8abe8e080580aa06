package change

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
)

// Int returns the integer in a cell of 4 or 8 bytes.
func Int(cell []byte) int64 {
	if len(cell) == 4 {
		return int64(int32(binary.LittleEndian.Uint32(cell)))
	}
	return int64(binary.LittleEndian.Uint64(cell))
}

// Float returns the number in a Float32 or Float64 cell.
func Float(cell []byte) float64 {
	if len(cell) == 4 {
		return float64(math.Float32frombits(binary.LittleEndian.Uint32(cell)))
	}
	return math.Float64frombits(binary.LittleEndian.Uint64(cell))
}

// Format returns a cell as text for people. Different values give different texts.
func (t Type) Format(cell []byte) string {
	switch t.Kind {
	case Bool:
		return strconv.FormatBool(cell[0] != 0)
	case Int16, Int32, Int64:
		return strconv.FormatInt(Int(cell), 10)
	case Float32, Float64:
		return strconv.FormatFloat(Float(cell), 'g', -1, 8*len(cell))
	case Decimal:
		return formatDecimal(cell, t.Scale)
	case Date, Timestamp, TimestampTZ:
		return formatTime(t.Kind, Int(cell))
	case Bytes:
		return `\x` + hex.EncodeToString(cell)
	case List:
		var elems []string
		for elem, present := range Elements(cell) {
			elems = append(elems, t.Elem.literal(elem, present))
		}
		return "[" + strings.Join(elems, ",") + "]"
	default:
		return string(cell)
	}
}

func formatTime(kind Kind, n int64) string {
	switch {
	case n == TimestampInfinity, kind == Date && n == DateInfinity:
		return "infinity"
	case n == TimestampNegInfinity, kind == Date && n == DateNegInfinity:
		return "-infinity"
	case kind == Date:
		return time.Unix(n*86400, 0).UTC().Format(time.DateOnly)
	case kind == Timestamp:
		return time.UnixMicro(n).UTC().Format("2006-01-02T15:04:05.999999")
	default:
		return time.UnixMicro(n).UTC().Format(time.RFC3339Nano)
	}
}

func (t Type) literal(cell []byte, present bool) string {
	switch {
	case !present:
		return "NULL"
	case t.IsText():
		return strconv.Quote(string(cell))
	default:
		return t.Format(cell)
	}
}

// Literal returns a cell as Format does, with text in quotes and NULL as NULL.
func (b *Batch) Literal(row, column int) string {
	v := &b.Columns[column]
	return b.Schema.Columns[column].Type.literal(v.Cell(row), v.States[row] == Present)
}

// DescribeRow names a row by its key, for a message.
func (b *Batch) DescribeRow(row int) string {
	if len(b.Schema.Key) == 0 {
		return "a row with no key"
	}
	var parts []string
	for _, c := range b.Schema.Key {
		parts = append(parts, fmt.Sprintf("%s=%.80s", b.Schema.Columns[c].Name, b.Literal(row, c)))
	}
	return "the row " + strings.Join(parts, ", ")
}
