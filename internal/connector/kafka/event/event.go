// Package event turns changes into the keys and values of Kafka records, and
// those back into rows. It has Debezium's envelope, in JSON and in Avro, and flat JSON.
package event

import (
	"encoding/json"
	"regexp"

	"github.com/tailrace/tailrace/internal/change"
)

// Format is the syntax and structure of a record's value. The names are stored.
type Format string

// The formats.
const (
	Debezium Format = "debezium"
	Flat     Format = "json"
	Avro     Format = "avro"
)

// Layout holds the choices that a consumer must know to read a record.
type Layout struct {
	Format Format `json:"format"`
	// Schemas wraps Debezium's JSON in its schema, as Kafka Connect's JsonConverter can.
	Schemas bool `json:"schemas,omitempty"`
	// DecimalText writes decimals as strings in the envelope. Flat JSON always does.
	DecimalText bool `json:"decimal_text,omitempty"`
	// Shared is set if tables share a topic, so that a key must also name its table.
	Shared bool `json:"shared,omitempty"`
}

// tableField is the field of a key in which Debezium's topic router names the table.
const tableField = "__dbz__physicalTableIdentifier"

// Plan is what is worked out once for a schema. It is safe for concurrent use.
type Plan struct {
	Layout
	// Schema is the table's, and prefix the first part of its records' names.
	Schema  *change.Schema
	prefix  string
	columns []column
	// Database is the source's, for the envelope. It is set before the plan is shared.
	Database string
}

type column struct {
	codec
	name string
	// label is the name as JSON, with its colon.
	label string
}

var flatMetadata = regexp.MustCompile(`^_tr_(op|time)_*$`)

// NewPlan plans a table's records. The prefix names the source, as Debezium's topic.prefix does.
func NewPlan(l Layout, prefix string, s *change.Schema) *Plan {
	p := &Plan{Layout: l, Schema: s, prefix: prefix}
	for _, c := range s.Columns {
		name := c.Name
		if l.Format == Flat && flatMetadata.MatchString(name) {
			name += "_"
		}
		p.columns = append(p.columns, column{l.codec(c.Type), name, string(appendQuoted(nil, name)) + ":"})
	}
	return p
}

// Forms says how a type's values are written, for the documentation.
type Forms struct {
	// Debezium is the Kafka Connect type, with its semantic name, and Flat the form in flat JSON.
	Debezium, Flat string
	// Avro is the schema of a value that is not null.
	Avro string
}

// FormsOf returns a type's forms under the default settings.
func FormsOf(t change.Type) Forms {
	n := Layout{Format: Debezium}.codec(t).node
	avro, _ := json.Marshal(n.avro(map[string]bool{})) // of maps, slices and strings
	return Forms{Debezium: n.String(), Flat: Layout{Format: Flat}.codec(t).String(), Avro: string(avro)}
}
