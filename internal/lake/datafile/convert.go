package datafile

import (
	"encoding/binary"
	"fmt"
	"math"
	"time"

	"github.com/parquet-go/parquet-go"
	"github.com/parquet-go/parquet-go/format"

	"github.com/tailrace/tailrace/internal/change"
)

// converter appends the cell for a Parquet value.
type converter func(dst []byte, v *parquet.Value) []byte

// newConverter covers the physical forms that other engines give a type when they compact.
func newConverter(from parquet.Type, to change.Type) (converter, error) {
	kind, le := from.Kind(), binary.LittleEndian
	isTime := to.Kind == change.Timestamp || to.Kind == change.TimestampTZ
	switch {
	case to.Kind == change.Decimal:
		return decimalConverter(kind, to.Width())
	case isTime && kind == parquet.Int96:
		return int96Micros, nil
	case isTime && kind == parquet.Int64:
		return timestampConverter(timeUnit(from.LogicalType())), nil
	case format.Type(kind) != physicalType(to):
		return nil, fmt.Errorf("it holds %s, and the table's column is %s", from, to)
	case kind == parquet.Boolean:
		return func(dst []byte, v *parquet.Value) []byte { return append(dst, v.Byte()) }, nil
	case kind == parquet.Float:
		return func(dst []byte, v *parquet.Value) []byte { return le.AppendUint32(dst, math.Float32bits(v.Float())) }, nil
	case to.Width() == 4:
		return func(dst []byte, v *parquet.Value) []byte { return le.AppendUint32(dst, v.Uint32()) }, nil
	case to.Width() == 8:
		return func(dst []byte, v *parquet.Value) []byte { return le.AppendUint64(dst, v.Uint64()) }, nil
	default:
		return func(dst []byte, v *parquet.Value) []byte { return append(dst, v.ByteArray()...) }, nil
	}
}

func decimalConverter(kind parquet.Kind, width int) (converter, error) {
	put := func(dst []byte, hi, lo int64) []byte {
		if dst = binary.LittleEndian.AppendUint64(dst, uint64(lo)); width == 16 {
			dst = binary.LittleEndian.AppendUint64(dst, uint64(hi))
		}
		return dst
	}
	switch kind {
	case parquet.Int32:
		return func(dst []byte, v *parquet.Value) []byte { return put(dst, int64(v.Int32())>>63, int64(v.Int32())) }, nil
	case parquet.Int64:
		return func(dst []byte, v *parquet.Value) []byte { return put(dst, v.Int64()>>63, v.Int64()) }, nil
	case parquet.ByteArray, parquet.FixedLenByteArray:
		return func(dst []byte, v *parquet.Value) []byte {
			var hi, lo int64
			for i, b := range v.ByteArray() {
				if i == 0 && b >= 0x80 {
					hi, lo = -1, -1
				}
				hi, lo = hi<<8|int64(uint64(lo)>>56), lo<<8|int64(b)
			}
			return put(dst, hi, lo)
		}, nil
	default:
		return nil, fmt.Errorf("it holds a decimal as %s", kind)
	}
}

// timeUnit returns that of a timestamp, and a microsecond for any other type.
func timeUnit(logical *format.LogicalType) time.Duration {
	if logical != nil {
		if t, ok := logical.Value.(*format.TimestampType); ok && t.Unit.Value != nil {
			return t.Unit.Value.Duration()
		}
	}
	return time.Microsecond
}

func timestampConverter(unit time.Duration) converter {
	up, down := int64(max(1, unit/time.Microsecond)), int64(max(1, time.Microsecond/unit))
	if down == 1 {
		return func(dst []byte, v *parquet.Value) []byte {
			return binary.LittleEndian.AppendUint64(dst, uint64(v.Int64()*up))
		}
	}
	return func(dst []byte, v *parquet.Value) []byte {
		return binary.LittleEndian.AppendUint64(dst, uint64(v.Int64()/down))
	}
}

// int96Micros reads Spark's timestamps: nanoseconds of the day, then the Julian day.
func int96Micros(dst []byte, v *parquet.Value) []byte {
	const julian1970, microsPerDay = 2440588, 86400e6
	t := v.Int96()
	nanos := int64(t[1])<<32 | int64(t[0])
	return binary.LittleEndian.AppendUint64(dst, uint64((int64(int32(t[2]))-julian1970)*microsPerDay+nanos/1000))
}
