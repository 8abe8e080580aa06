package change

import (
	"errors"
	"fmt"
)

// Class tells the engine what to do about an error.
type Class uint8

// The classes of fault.
const (
	// Passing may go away by itself: the engine recovers from what is durable
	// and tries again. An error that is not a Fault has this class.
	Passing Class = iota
	// Reload means that one table's copy can no longer be derived from the log.
	Reload
	// BadValue stops one table, because a value does not fit its column's type.
	BadValue
	// StopTable stops one table until the user acts.
	StopTable
	// StopJob stops the pipeline until the user acts.
	StopJob
	// Usage is a wrong URL, setting or call.
	Usage
)

// Fault is an error classed where it arose. Neither its text nor its fix holds a secret.
type Fault struct {
	Class Class
	Err   error
	// Fix is what the user can do: a sentence, or statements to run.
	Fix string
	// Column names the column of a BadValue.
	Column string
}

// Faultf returns a fault whose cause is formatted as by fmt.Errorf.
func Faultf(class Class, format string, args ...any) *Fault {
	return &Fault{Class: class, Err: fmt.Errorf(format, args...)}
}

// WithFix sets the fix and returns f.
func (f *Fault) WithFix(format string, args ...any) *Fault {
	f.Fix = fmt.Sprintf(format, args...)
	return f
}

func (f *Fault) Error() string { return f.Err.Error() }

func (f *Fault) Unwrap() error { return f.Err }

// ClassOf returns the class of err.
func ClassOf(err error) Class {
	if f, ok := errors.AsType[*Fault](err); ok {
		return f.Class
	}
	return Passing
}

// FixOf returns the fix that err carries, if any.
func FixOf(err error) string {
	if f, ok := errors.AsType[*Fault](err); ok {
		return f.Fix
	}
	return ""
}

// BadValue returns the fault for a cell that does not fit its column. The row
// must be whole, with Null for that cell if need be, so that its key can be named.
func (b *Batch) BadValue(row, column int, cause error) *Fault {
	c := b.Schema.Columns[column]
	f := Faultf(BadValue, "column %q of %s does not fit %s: %w", c.Name, b.DescribeRow(row), c.Type, cause)
	f.Column = c.Name
	return f.WithFix("correct the value, or set `columns: {%q: {type: string}}` for this table in a pipeline file; the next run reloads the table", c.Name)
}
