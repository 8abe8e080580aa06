package mode

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/deltalake"
	"github.com/tailrace/tailrace/internal/connector/targettest"
	"github.com/tailrace/tailrace/internal/spec"
)

var (
	integer, text = targettest.Int, targettest.Text
	unchanged     = targettest.Unchanged{}
)

// rig drives one table through a mode, as the engine would.
type rig struct {
	*targettest.Driver
	t        *testing.T
	settings spec.Apply
	options  Options
	open     func() connector.Target
	inner    connector.Target
	s        *change.Schema
	// txns counts the source's transactions.
	txns int
}

func inMemory(t *testing.T) func() connector.Target {
	m := &memory{t: t}
	return func() connector.Target { return m }
}

func onDelta(t *testing.T, dir, pipeline string) func() connector.Target {
	cache := t.TempDir()
	return func() connector.Target {
		target, err := deltalake.Kind.OpenTarget(t.Context(), connector.Config{
			URL: "delta:" + dir, Pipeline: pipeline, Cache: cache, Memory: 32 << 20, Log: slog.New(slog.DiscardHandler),
		})
		if err != nil {
			t.Fatal(err)
		}
		return target
	}
}

func newRig(t *testing.T, open func() connector.Target, mode spec.Mode, columns spec.Added, s *change.Schema) *rig {
	r := &rig{t: t, open: open, s: s, settings: spec.Apply{Mode: mode, Prefix: "_tr_", Columns: columns}}
	r.options = Options{Scratch: t.TempDir(), Memory: 8 << 20, Settings: func(change.Name) spec.Apply { return r.settings }}
	r.Driver = targettest.NewDriver(t, r.wrap())
	t.Cleanup(func() { r.Must(r.Target.Close()) })
	return r
}

func (r *rig) wrap() connector.Target {
	r.inner = r.open()
	return Wrap(r.inner, r.options)
}

func (r *rig) restart() {
	r.Must(r.Target.Close())
	r.Use(r.wrap())
}

// origin returns the next transaction, at a time in microseconds.
func (r *rig) origin(row int, micros int64) change.Origin {
	r.txns++
	return change.Origin{Row: row, Txn: change.Txn{At: change.Position{At: fmt.Sprintf("%04d", r.txns)}, Time: time.UnixMicro(micros)}}
}

// batch returns changes, each given as its operation and then its cells.
func (r *rig) batch(changes ...[]any) *change.Batch {
	b := change.NewBatch(r.s)
	for _, c := range changes {
		targettest.Append(b, c[0].(change.Op), c[1:]...)
	}
	return b
}

func ins(cells ...any) []any    { return append([]any{change.Insert}, cells...) }
func upd(cells ...any) []any    { return append([]any{change.Update}, cells...) }
func del(cells ...any) []any    { return append([]any{change.Delete}, cells...) }
func before(cells ...any) []any { return append([]any{change.Before}, cells...) }

// commit applies one source transaction.
func (r *rig) commit(micros int64, changes ...[]any) {
	r.t.Helper()
	b := r.batch(changes...)
	b.Origins = []change.Origin{r.origin(0, micros)}
	r.Must(r.write(b))
}

func (r *rig) write(batches ...*change.Batch) error {
	txn := r.Begin()
	defer txn.Rollback()
	for _, b := range batches {
		if err := txn.Write(r.t.Context(), b); err != nil {
			return err
		}
	}
	return r.Commit(txn, r.s)
}

// load makes the chunks the table's rows.
func (r *rig) load(origin change.Origin, chunks ...*change.Batch) {
	r.t.Helper()
	for _, b := range chunks {
		b.Origins = []change.Origin{origin}
	}
	staged, txn := r.Stage(chunks...), r.Begin()
	defer txn.Rollback()
	r.Must(txn.Replace(r.t.Context(), r.s, staged))
	r.Must(r.Commit(timed{txn, origin}, r.s))
}

func (r *rig) loadRows(micros int64, rows ...[]any) {
	r.t.Helper()
	r.load(r.origin(0, micros), r.batch(rows...))
}

// timed gives a commit the position and time of its load.
type timed struct {
	connector.Txn
	origin change.Origin
}

func (x timed) Commit(ctx context.Context, steps []connector.Step) []error {
	steps[0].Next.Position, steps[0].Next.AsOf = x.origin.At, x.origin.Time
	return x.Txn.Commit(ctx, steps)
}

// literals gives times as microseconds, and texts without quotes.
func literals(b *change.Batch, i int) []string {
	cells := make([]string, len(b.Columns))
	for c, v := range b.Columns {
		if cells[c] = strings.Trim(b.Literal(i, c), `"`); b.Schema.Columns[c].Type.Kind == change.TimestampTZ && v.States[i] == change.Present {
			cells[c] = fmt.Sprint(change.Int(v.Cell(i)))
		}
	}
	return cells
}

func (r *rig) scan(target connector.Target) (rows [][]string) {
	r.t.Helper()
	r.Must(target.Scan(r.t.Context(), r.s.Name, func(b *change.Batch) error {
		for i := range b.Len() {
			rows = append(rows, literals(b, i))
		}
		return nil
	}))
	return rows
}

func lines(rows [][]string) (out []string) {
	for _, cells := range rows {
		out = append(out, strings.Join(cells, " "))
	}
	return out
}

func (r *rig) same(what string, want, got []string) {
	r.t.Helper()
	if want, got = slices.Sorted(slices.Values(want)), slices.Sorted(slices.Values(got)); !slices.Equal(want, got) {
		r.t.Fatalf("%s (-want +got):\n%s", what, cmp.Diff(want, got, cmpopts.EquateEmpty()))
	}
}

// expect checks the names of the physical columns, and the physical rows.
func (r *rig) expect(header string, rows ...string) {
	r.t.Helper()
	c, err := r.inner.Inspect(r.t.Context(), r.s.Name)
	r.Must(err)
	var names []string
	for _, column := range c.Checkpoint.Schema.Columns {
		names = append(names, column.Name)
	}
	r.same("columns", []string{header}, lines([][]string{names}))
	r.same("rows", rows, lines(r.scan(r.inner)))
}
