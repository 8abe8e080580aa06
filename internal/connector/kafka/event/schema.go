package event

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf16"
)

// node is a Kafka Connect schema.
type node struct {
	Type       string            `json:"type"`
	Fields     []node            `json:"fields,omitempty"`
	Items      *node             `json:"items,omitempty"`
	Optional   bool              `json:"optional"`
	Name       string            `json:"name,omitempty"`
	Version    int               `json:"version,omitempty"`
	Parameters map[string]string `json:"parameters,omitempty"`
	Field      *string           `json:"field,omitempty"`
}

const (
	decimalName = "org.apache.kafka.connect.data.Decimal"
	precision   = "connect.decimal.precision"
)

func semantic(kind, name string) node { return node{Type: kind, Name: name, Version: 1} }

func (n node) required(field string) node {
	n.Field = &field
	return n
}

func (n node) optional(field string) node {
	n.Optional = true
	return n.required(field)
}

func (n node) String() string {
	switch {
	case n.Items != nil:
		return "array of " + n.Items.String()
	case n.Name != "":
		return n.Type + " (" + n.Name + ")"
	}
	return n.Type
}

// namespace is that of the table's records.
func (p *Plan) namespace() string {
	parts := []string{p.prefix, p.Schema.Name.Schema, p.Schema.Name.Table}
	if p.Format == Avro {
		for i := range parts {
			parts[i] = avroName(parts[i])
		}
	}
	return strings.Join(parts, ".")
}

// keyNode describes a key, in which some field may be null unless it is strict.
func (p *Plan) keyNode(strict bool) node {
	key := node{Type: "struct", Name: p.namespace() + ".Key"}
	for _, c := range p.Schema.Key {
		field := p.columns[c].required(p.columns[c].name)
		field.Optional = !strict
		key.Fields = append(key.Fields, field)
	}
	if p.Shared {
		key.Fields = append(key.Fields, node{Type: "string"}.required(tableField))
	}
	return key
}

// envelopeNode must agree with Encoder.value and Encoder.setOrigin.
func (p *Plan) envelopeNode() node {
	text, long := node{Type: "string"}, node{Type: "int64"}
	row := node{Type: "struct", Name: p.namespace() + ".Value"}
	for _, c := range p.columns {
		row.Fields = append(row.Fields, c.optional(c.name))
	}
	snapshot := semantic("string", "io.debezium.data.Enum")
	snapshot.Parameters = map[string]string{"allowed": "true,last,false,incremental"}
	source := node{Type: "struct", Name: "io.debezium.connector." + avroName(p.connector()) + ".Source", Fields: []node{
		text.required("version"), text.required("connector"), text.required("name"), long.required("ts_ms"),
		snapshot.optional("snapshot"), text.required("db"), text.optional("sequence"), long.optional("ts_us"), long.optional("ts_ns"),
		text.required("schema"), text.required("table"), long.optional("txId"), long.optional("lsn"), long.optional("xmin"),
	}}
	transaction := semantic("struct", "event.block")
	transaction.Fields = []node{text.required("id"), long.required("total_order"), long.required("data_collection_order")}
	return node{Type: "struct", Name: p.namespace() + ".Envelope", Version: 2, Fields: []node{
		row.optional("before"), row.optional("after"), source.required("source"), transaction.optional("transaction"),
		text.required("op"), long.optional("ts_ms"), long.optional("ts_us"), long.optional("ts_ns"),
	}}
}

// connector is Debezium's name for the source's system.
func (p *Plan) connector() string {
	switch p.Schema.System {
	case "postgres":
		return "postgresql"
	case "":
		return "tailrace"
	}
	return p.Schema.System
}

// AvroSchema is a schema to be registered.
type AvroSchema struct{ Name, Text string }

// AvroSchemas returns the schemas of the keys, which a table with no key does not use, and of the values.
func (p *Plan) AvroSchemas() (key, value AvroSchema) {
	render := func(n node) AvroSchema {
		text, _ := json.Marshal(n.avro(map[string]bool{})) // of maps, slices and strings
		return AvroSchema{n.Name, string(text)}
	}
	return render(p.keyNode(false)), render(p.envelopeNode())
}

var avroTypes = map[string]string{"int16": "int", "int32": "int", "int64": "long", "struct": "record"}

// avro returns the schema as Confluent's AvroConverter gives it. A record that is in defined is only named.
func (n node) avro(defined map[string]bool) any {
	if n.Optional {
		n.Optional = false
		return []any{"null", n.avro(defined)}
	}
	out := map[string]any{"type": n.Type}
	if name, ok := avroTypes[n.Type]; ok {
		out["type"] = name
	}
	switch {
	case n.Type == "struct" && defined[n.Name]:
		return n.Name
	case n.Type == "struct":
		defined[n.Name] = true
		dot := strings.LastIndex(n.Name, ".")
		out["namespace"], out["name"], out["fields"] = n.Name[:dot], n.Name[dot+1:], n.avroFields(defined)
	case n.Items != nil:
		out["items"] = n.Items.avro(defined)
	case n.Type == "int16":
		out["connect.type"] = n.Type
	case n.Name == decimalName:
		out["logicalType"], out["precision"], out["scale"] = "decimal", json.Number(n.Parameters[precision]), json.Number(n.Parameters["scale"])
	}
	if n.Name != "" {
		out["connect.name"] = n.Name
	}
	if n.Version != 0 {
		out["connect.version"] = n.Version
	}
	if n.Parameters != nil {
		out["connect.parameters"] = n.Parameters
	}
	if len(out) == 1 {
		return out["type"]
	}
	return out
}

func (n node) avroFields(defined map[string]bool) []any {
	fields := []any{}
	for _, f := range n.Fields {
		field := map[string]any{"name": avroName(*f.Field), "type": f.avro(defined)}
		if f.Optional {
			field["default"] = nil // which makes a new column compatible both ways
		}
		fields = append(fields, field)
	}
	return fields
}

var notAvro = regexp.MustCompile(`^[0-9]|[^A-Za-z0-9_]|_u[0-9a-f]{4}`)

// avroName maps names one-to-one to those that Avro allows, by escapes of the form _u20ac.
func avroName(name string) string {
	if name == "" {
		return "_u0000"
	}
	return notAvro.ReplaceAllStringFunc(name, func(match string) string {
		if len(match) > 1 && match[0] == '_' {
			return "_u005f" + match[1:]
		}
		var out []byte
		for _, unit := range utf16.Encode([]rune(match)) {
			out = fmt.Appendf(out, "_u%04x", unit)
		}
		return string(out)
	})
}

func decimalNode(digits, scale int) node {
	n := semantic("bytes", decimalName)
	n.Parameters = map[string]string{"scale": strconv.Itoa(scale), precision: strconv.Itoa(digits)}
	return n
}
