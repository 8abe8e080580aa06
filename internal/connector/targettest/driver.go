package targettest

import (
	"errors"
	"testing"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/sourcetest"
)

// Pipeline is the name that Driver puts in checkpoints.
const Pipeline = "test"

// Driver writes to a target as the engine would, and keeps a model of what each table should hold.
type Driver struct {
	T      testing.TB
	Target connector.Target
	Epoch  int64
	Models map[change.Name]*sourcetest.Model
	last   map[change.Name]connector.Version
}

// NewDriver claims the next epoch of a target.
func NewDriver(t testing.TB, target connector.Target) *Driver {
	t.Helper()
	d := &Driver{T: t, Models: map[change.Name]*sourcetest.Model{}, last: map[change.Name]connector.Version{}}
	d.Use(target)
	return d
}

// Use goes on with another instance of the target, as a new run would.
func (d *Driver) Use(target connector.Target) {
	d.T.Helper()
	record, err := target.Record(d.T.Context())
	d.Must(err)
	if record == nil {
		record = &connector.Record{Format: connector.Format}
	}
	record.Serial, record.Epoch = record.Serial+1, record.Epoch+1
	d.Must(target.SaveRecord(d.T.Context(), record))
	d.Target, d.Epoch = target, record.Epoch
}

// Must fails the test at an error.
func (d *Driver) Must(errs ...error) {
	d.T.Helper()
	if err := errors.Join(errs...); err != nil {
		d.T.Fatal(err)
	}
}

// Begin starts a transaction.
func (d *Driver) Begin() connector.Txn {
	d.T.Helper()
	txn, err := d.Target.Begin(d.T.Context())
	d.Must(err)
	return txn
}

// Step returns the step from a table's last commit by this driver.
func (d *Driver) Step(s *change.Schema) connector.Step {
	last := d.last[s.Name]
	return connector.Step{Expected: last, Next: &connector.Checkpoint{
		Format: connector.Format, Pipeline: Pipeline, Schema: s, Position: change.Position{At: "1"},
		Version: connector.Version{Generation: 1, Commits: last.Commits + 1, Epoch: d.Epoch},
	}}
}

// Commit ends a transaction that has written those tables.
func (d *Driver) Commit(txn connector.Txn, schemas ...*change.Schema) error {
	var steps []connector.Step
	for _, s := range schemas {
		steps = append(steps, d.Step(s))
	}
	errs := txn.Commit(d.T.Context(), steps)
	for i, step := range steps {
		if errs[i] == nil {
			d.last[step.Next.Schema.Name] = step.Next.Version
		}
	}
	return errors.Join(errs...)
}

// Stage stores each batch as a chunk.
func (d *Driver) Stage(chunks ...*change.Batch) []connector.Staged {
	d.T.Helper()
	var handles []connector.Staged
	for _, b := range chunks {
		stager, err := d.Target.Stage(d.T.Context(), b.Schema)
		d.Must(err)
		d.Must(stager.Write(d.T.Context(), b))
		handle, err := stager.Finish(d.T.Context())
		d.Must(err)
		stager.Abort()
		handles = append(handles, handle)
	}
	return handles
}

// Load replaces a table's rows with the chunks.
func (d *Driver) Load(s *change.Schema, chunks ...*change.Batch) {
	d.T.Helper()
	staged, txn := d.Stage(chunks...), d.Begin()
	defer txn.Rollback()
	d.Must(txn.Replace(d.T.Context(), s, staged))
	d.Must(d.Commit(txn, s))
	d.Models[s.Name] = sourcetest.NewModel(s)
	d.Remember(chunks...)
}

// Apply commits batches of one table in one transaction.
func (d *Driver) Apply(batches ...*change.Batch) {
	d.T.Helper()
	txn := d.Begin()
	defer txn.Rollback()
	for _, b := range batches {
		d.Must(txn.Write(d.T.Context(), b))
	}
	d.Must(d.Commit(txn, batches[len(batches)-1].Schema))
	d.Remember(batches...)
}

// Remember applies batches to the model alone.
func (d *Driver) Remember(batches ...*change.Batch) {
	d.T.Helper()
	for _, b := range batches {
		if d.Models[b.Schema.Name] == nil {
			d.Models[b.Schema.Name] = sourcetest.NewModel(b.Schema)
		}
		d.Models[b.Schema.Name].Schema = b.Schema
		d.Must(d.Models[b.Schema.Name].Apply(b))
	}
}

// Inspect returns what the target says of a table.
func (d *Driver) Inspect(s *change.Schema) connector.Copy {
	d.T.Helper()
	c, err := d.Target.Inspect(d.T.Context(), s.Name)
	d.Must(err)
	return c
}

// Expect fails the test unless the target holds these rows, written as sourcetest.Model has them.
func (d *Driver) Expect(s *change.Schema, rows ...string) {
	d.T.Helper()
	// With no key, the model keeps a row that the target wrongly has twice.
	got := sourcetest.NewModel(s)
	d.Must(d.Target.Scan(d.T.Context(), s.Name, func(b *change.Batch) error {
		keyless, schema := *b, *b.Schema
		keyless.Schema, schema.Key = &schema, nil
		return got.Apply(&keyless)
	}))
	got.Expect(d.T, rows...)
}

// Check fails the test unless the target holds the model's rows, at the last commit's checkpoint.
func (d *Driver) Check(s *change.Schema) {
	d.T.Helper()
	rows := d.Models[s.Name].Rows()
	d.Expect(s, rows...)
	c := d.Inspect(s)
	if c.Checkpoint == nil || c.Checkpoint.Version != d.last[s.Name] || !c.Checkpoint.Schema.Equal(s) || c.Damage != "" || c.Rows != int64(len(rows)) {
		d.T.Fatalf("Inspect(%s) = %+v with checkpoint %+v, want %d sound rows at %+v", s.Name, c, c.Checkpoint, len(rows), d.last[s.Name])
	}
}
