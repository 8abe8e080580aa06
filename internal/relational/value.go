// Package relational holds what is the same for every SQL database, written
// over a small dialect: the chunked copy, and the stream of a log that triggers fill.
package relational

import (
	"context"

	"github.com/tailrace/tailrace/internal/change"
)

// Class tells which field of a Value is set.
type Class uint8

// The classes of value.
const (
	Null Class = iota
	Integer
	Real
	Text
	Blob
)

// Value is a cell as a database driver gives or takes it.
type Value struct {
	Class Class
	Int   int64
	Float float64
	// Bytes holds a Text or a Blob.
	Bytes []byte
}

// Int returns an Integer.
func Int(n int64) Value { return Value{Class: Integer, Int: n} }

// String returns a Text.
func String(s string) Value { return Value{Class: Text, Bytes: []byte(s)} }

// Querier runs statements.
type Querier interface {
	// Query calls each, if it is not nil, for every row, which is valid until
	// each returns. It stops at the first error and returns it.
	Query(ctx context.Context, sql string, args []Value, each func(row []Value) error) error
}

// Decoder adds a value to a column as one cell, or fails and adds nothing. An
// error that is not a change.Fault says why the value does not fit.
type Decoder func(*change.Vector, *Value) error

// Dialect is what reading rows needs to know of a database.
type Dialect interface {
	// Quote returns a name as an identifier.
	Quote(name string) string
	Decoder(s *change.Schema, column int) Decoder
	// Argument is the reverse of a Decoder, for a cell of a key.
	Argument(c change.Column, cell []byte) Value
}

// decoders turns rows into those of one schema.
type decoders []Decoder

func newDecoders(d Dialect, s *change.Schema) decoders {
	plan := make(decoders, len(s.Columns))
	for i := range plan {
		plan[i] = d.Decoder(s, i)
	}
	return plan
}

// null is never written to.
var null Value

// append adds a row to b. Columns that the row lacks are NULL.
func (plan decoders) append(b *change.Batch, op change.Op, row []Value) error {
	var cause error
	var column int
	for i, decode := range plan {
		value := &null
		if i < len(row) {
			value = &row[i]
		}
		if err := decode(&b.Columns[i], value); err != nil {
			// The row is completed all the same, so that its key can be named.
			b.Columns[i].AppendEmpty(change.Null)
			if cause == nil {
				cause, column = err, i
			}
		}
	}
	b.Ops = append(b.Ops, op)
	if cause == nil || change.ClassOf(cause) != change.Passing {
		return cause
	}
	return b.BadValue(b.Len()-1, column, cause)
}
