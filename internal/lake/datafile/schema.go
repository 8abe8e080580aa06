package datafile

import (
	"github.com/parquet-go/parquet-go/deprecated"
	"github.com/parquet-go/parquet-go/encoding/thrift"
	"github.com/parquet-go/parquet-go/format"

	"github.com/tailrace/tailrace/internal/change"
)

// schemaElements returns a column's part of the Parquet schema, its leaf last.
func schemaElements(f Field, t change.Type) []format.SchemaElement {
	if t.Kind != change.List {
		leaf := leafElement(t)
		leaf.Name, leaf.FieldID = f.Name, f.ID
		return []format.SchemaElement{leaf}
	}
	leaf := leafElement(*t.Elem)
	leaf.Name = "element"
	return []format.SchemaElement{
		{
			Name: f.Name, FieldID: f.ID, RepetitionType: thrift.New(format.Optional), NumChildren: thrift.New[int32](1),
			ConvertedType: thrift.New(deprecated.List), LogicalType: format.LogicalType{Value: &format.ListType{}},
		},
		{Name: "list", RepetitionType: thrift.New(format.Repeated), NumChildren: thrift.New[int32](1)},
		leaf,
	}
}

func leafElement(t change.Type) format.SchemaElement {
	e := format.SchemaElement{RepetitionType: thrift.New(format.Optional), Type: thrift.New(physicalType(t))}
	annotate := func(logical format.LogicalTypeValue, converted deprecated.ConvertedType) {
		e.LogicalType.Value, e.ConvertedType = logical, thrift.New(converted)
	}
	micros := format.TimeUnit{Value: &format.MicroSeconds{}}
	switch {
	case t.IsText():
		annotate(&format.StringType{}, deprecated.UTF8)
	case t.Kind == change.Int16:
		annotate(&format.IntType{BitWidth: 16, IsSigned: true}, deprecated.Int16)
	case t.Kind == change.Date:
		annotate(&format.DateType{}, deprecated.Date)
	case t.Kind == change.TimestampTZ:
		annotate(&format.TimestampType{IsAdjustedToUTC: true, Unit: micros}, deprecated.TimestampMicros)
	case t.Kind == change.Timestamp:
		e.LogicalType.Value = &format.TimestampType{Unit: micros}
	case t.Kind == change.Decimal:
		annotate(&format.DecimalType{Precision: int32(t.Precision), Scale: int32(t.Scale)}, deprecated.Decimal)
		e.Precision, e.Scale = thrift.New(int32(t.Precision)), thrift.New(int32(t.Scale))
		if t.Width() == 16 {
			e.TypeLength = thrift.New[int32](16)
		}
	}
	return e
}

func physicalType(t change.Type) format.Type {
	switch {
	case t.Kind == change.Bool:
		return format.Boolean
	case t.Kind == change.Float32:
		return format.Float
	case t.Kind == change.Float64:
		return format.Double
	case t.Width() == 4, t.Kind == change.Decimal && t.Precision <= 9:
		return format.Int32
	case t.Width() == 8:
		return format.Int64
	case t.Width() == 16:
		return format.FixedLenByteArray
	default:
		return format.ByteArray
	}
}
