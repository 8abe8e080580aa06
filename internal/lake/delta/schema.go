package delta

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/lake/datafile"
)

// sourceNameKey is the field metadata that holds the name of a renamed column.
const sourceNameKey = "tailrace.sourceName"

type schema struct {
	Type   string  `json:"type"`
	Fields []field `json:"fields"`
}

type field struct {
	Name     string                     `json:"name"`
	Type     any                        `json:"type"`
	Nullable bool                       `json:"nullable"`
	Metadata map[string]json.RawMessage `json:"metadata"`
}

// Fields keeps the source's names, and only numbers those that Delta would take
// for an earlier one because it ignores case. Column mapping is never used: it
// locks out polars and deltalake's pyarrow reader, which take any name without it.
func (format) Fields(s *change.Schema) []datafile.Field {
	fields := make([]datafile.Field, len(s.Columns))
	taken := make(map[string]bool, len(s.Columns))
	for i, c := range s.Columns {
		name := c.Name
		for n := 2; taken[foldCase(name)]; n++ {
			name = fmt.Sprintf("%s_%d", c.Name, n)
		}
		taken[foldCase(name)] = true
		fields[i].Name = name
	}
	return fields
}

func foldCase(name string) string { return strings.ToLower(strings.ToUpper(name)) }

// schemaOf returns the Delta schema for s, with the comments that old has on its columns.
func (f format) schemaOf(s *change.Schema, old schema) schema {
	notes := make(map[string]map[string]json.RawMessage, len(old.Fields))
	for _, field := range old.Fields {
		notes[field.Name] = field.Metadata
	}
	fields := make([]field, len(s.Columns))
	for i, named := range f.Fields(s) {
		c, metadata := s.Columns[i], map[string]json.RawMessage{}
		maps.Copy(metadata, notes[named.Name])
		delete(metadata, sourceNameKey)
		if named.Name != c.Name {
			metadata[sourceNameKey] = json.RawMessage(toJSON(c.Name))
		}
		fields[i] = field{named.Name, typeOf(c.Type), true, metadata}
	}
	return schema{"struct", fields}
}

var typeNames = map[change.Kind]string{
	change.Bool: "boolean", change.Int16: "short", change.Int32: "integer", change.Int64: "long",
	change.Float32: "float", change.Float64: "double", change.Bytes: "binary",
	change.Date: "date", change.Timestamp: "timestamp_ntz", change.TimestampTZ: "timestamp",
}

func typeOf(t change.Type) any {
	switch {
	case t.IsText():
		return "string"
	case t.Kind == change.Decimal:
		return fmt.Sprintf("decimal(%d,%d)", t.Precision, t.Scale)
	case t.Kind == change.List:
		return map[string]any{"type": "array", "elementType": typeOf(*t.Elem), "containsNull": true}
	default:
		return typeNames[t.Kind]
	}
}

// ColumnType returns the Delta type of a column, for the documentation.
func ColumnType(t change.Type) string {
	if t.Kind == change.List {
		return "array<" + ColumnType(*t.Elem) + ">"
	}
	return fmt.Sprint(typeOf(t))
}

func hasZonelessTime(s *change.Schema) bool {
	return slices.ContainsFunc(s.Columns, func(c change.Column) bool {
		return c.Type.Kind == change.Timestamp || c.Type.Kind == change.List && c.Type.Elem.Kind == change.Timestamp
	})
}

func parseSchema(text string) (s schema, err error) {
	if err := json.Unmarshal([]byte(text), &s); err != nil {
		return s, fmt.Errorf("its schema: %w", err)
	}
	return s, nil
}

// shape is a digest of the columns that ignores their comments, and how an engine spaces its JSON.
func (s schema) shape() uint64 {
	var parts []any
	for _, f := range s.Fields {
		var source string
		_ = json.Unmarshal(f.Metadata[sourceNameKey], &source) // most columns have none
		parts = append(parts, f.Name, f.Type, f.Nullable, source)
	}
	return xxh3.HashString(toJSON(parts))
}

// toJSON is for values made of plain data and valid JSON, which always encode.
func toJSON(v any) string {
	text, err := json.Marshal(v)
	if err != nil {
		panic(err)
	}
	return string(text)
}
