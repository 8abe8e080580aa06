package relational

import (
	"context"
	"fmt"
	"strings"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// chunkRows is the fewest rows that are worth a chunk of their own.
const chunkRows = 50_000

// Range is a part of a table by the values of an integer column: from From up
// to but not including To. A nil end is open.
type Range struct {
	From *int64 `json:"from,omitempty"`
	To   *int64 `json:"to,omitempty"`
}

// Split returns ranges that cover every value, for a table with that many rows
// whose values now run from lowest to highest.
func Split(lowest, highest, rows int64, workers int) []Range {
	// Several chunks to a worker even out the gaps in the values.
	parts := uint64(max(1, min(rows/chunkRows, 4*int64(workers))))
	step := uint64(highest-lowest) / parts
	ranges := make([]Range, 1, parts)
	for i := uint64(1); i < parts && step > 0; i++ {
		bound := lowest + int64(i*step)
		ranges[i-1].To = &bound
		ranges = append(ranges, Range{From: &bound})
	}
	return ranges
}

// Reader reads the rows of one table.
type Reader struct {
	Dialect Dialect
	DB      Querier
	Schema  *change.Schema
	// Table is the table's name in SQL.
	Table string
}

// Copy emits the rows for which an expression lies in a range.
func (r Reader) Copy(ctx context.Context, expression string, part Range, emit connector.Emit) error {
	where := "1 = 1"
	if part.From != nil {
		where += fmt.Sprintf(" AND %s >= %d", expression, *part.From)
	}
	if part.To != nil {
		where += fmt.Sprintf(" AND %s < %d", expression, *part.To)
	}
	out := r.newOutput(emit)
	if err := r.DB.Query(ctx, r.selectWhere(where), nil, out.add); err != nil {
		return err
	}
	return out.flush()
}

// Lookup emits the rows that have the given keys. where finds one row, and
// takes the key's cells as its arguments.
func (r Reader) Lookup(ctx context.Context, where string, keys *change.Batch, emit connector.Emit) error {
	sql, out := r.selectWhere(where), r.newOutput(emit)
	args := make([]Value, len(r.Schema.Key))
	for row := range keys.Len() {
		for i, c := range r.Schema.Key {
			args[i] = r.Dialect.Argument(r.Schema.Columns[c], keys.Columns[c].Cell(row))
		}
		if err := r.DB.Query(ctx, sql, args, out.add); err != nil {
			return err
		}
	}
	return out.flush()
}

func (r Reader) selectWhere(where string) string {
	names := make([]string, len(r.Schema.Columns))
	for i, c := range r.Schema.Columns {
		names[i] = r.Dialect.Quote(c.Name)
	}
	return "SELECT " + strings.Join(names, ", ") + " FROM " + r.Table + " WHERE " + where
}

// output gathers rows into batches.
type output struct {
	plan  decoders
	batch *change.Batch
	emit  connector.Emit
}

func (r Reader) newOutput(emit connector.Emit) *output {
	return &output{newDecoders(r.Dialect, r.Schema), change.NewBatch(r.Schema), emit}
}

func (o *output) add(row []Value) error {
	if err := o.plan.append(o.batch, change.Insert, row); err != nil || o.batch.Size() < connector.BatchBytes {
		return err
	}
	return o.flush()
}

func (o *output) flush() error {
	if o.batch.Len() == 0 {
		return nil
	}
	defer o.batch.Truncate(0)
	return o.emit(o.batch)
}
