// Package mode writes the apply modes into any target that holds tables.
//
// The engine sees tables in the source's shape, and the target inside sees
// physical ones, which have our columns too. A change that needs no old row is
// passed on at once. The others wait in a window, so that one reading of the
// table serves many.
package mode

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/compare"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/spec"
)

// Options says how the tables of one target are written.
type Options struct {
	Settings func(change.Name) spec.Apply
	// Scratch is a folder for the rows of reloads.
	Scratch string
	// Memory is the bytes that held changes may take.
	Memory    int64
	OtherMode Policy
}

// Policy is what becomes of a table that was written under other settings.
type Policy uint8

// The policies.
const (
	Refuse Policy = iota
	Reload
	// Overlook takes the table as it is, for a caller that writes no rows.
	Overlook
)

// Wrap returns inner with the apply modes. A target that keeps no rows has none, and is returned as it is.
func Wrap(inner connector.Target, o Options) connector.Target {
	if _, ok := inner.(connector.Forgetful); ok {
		return inner
	}
	o.Memory = min(o.Memory, 1<<30) // a window is one batch
	return &target{Target: inner, Options: o, tables: map[change.Name]*table{}}
}

type target struct {
	connector.Target
	Options
	// held is the memory that all transactions take.
	held atomic.Int64
	// admitted is set once this run has saved a record.
	admitted atomic.Bool

	mu     sync.Mutex
	tables map[change.Name]*table
}

// table is what is known of a table between transactions.
type table struct {
	settings spec.Apply
	// loadSeq numbers the rows of a first load.
	loadSeq atomic.Int64

	mu sync.Mutex
	// stored is nil if the inner target must be asked. commits counts those that were tried.
	stored  *stored
	commits int
	chunks  map[connector.Staged]*chunk
}

func (t *target) table(name change.Name) *table {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.tables[name] == nil {
		t.tables[name] = &table{settings: t.Settings(name), chunks: map[connector.Staged]*chunk{}}
	}
	return t.tables[name]
}

func (t *table) known() (*stored, int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.stored, t.commits
}

func (t *table) committed(s *stored) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stored = s
	t.commits++
}

// scratch returns room with one part of the memory.
func (t *target) scratch(parts int64) compare.Scratch {
	return compare.Scratch{Dir: t.Scratch, Memory: t.Memory / parts}
}

func (t *target) inspect(ctx context.Context, name change.Name) (connector.Copy, *stored, error) {
	table := t.table(name)
	s, commits := table.known()
	c, err := t.Target.Inspect(ctx, name)
	if err != nil {
		return c, nil, err
	}
	if s != nil && s.checkpoint != nil && c.Checkpoint != nil && s.checkpoint.Version == c.Checkpoint.Version && s.damage == c.Damage {
		return c, s, nil
	} else if s, err = decode(c); err != nil {
		return c, nil, err
	}
	table.mu.Lock()
	defer table.mu.Unlock()
	if table.commits == commits { // or what was read may be stale
		table.stored = s
	}
	return c, s, nil
}

// base returns what a write to a table builds on.
func (t *target) base(ctx context.Context, name change.Name) (s *stored, err error) {
	if s, _ = t.table(name).known(); s == nil {
		_, s, err = t.inspect(ctx, name)
	}
	if err == nil {
		err = t.refusal(name, s)
	}
	return s, err
}

func (t *target) refusal(name change.Name, s *stored) error {
	settings := t.table(name).settings
	if t.OtherMode != Refuse || !s.changesTo(settings) {
		return nil
	}
	cost := "which replaces all its rows, past ones included"
	if s.layout != nil && s.Mode == settings.Mode {
		cost = "which rewrites it and keeps its past"
	}
	return change.Faultf(change.Usage, "%s is kept in the mode %s, and the pipeline now asks for %s", name, s.settings(), settings).
		WithFix("ask for the mode that it has, or add --change to reload the table, %s", cost)
}

// Inspect implements connector.Target. A table whose mode is changing is reported as damaged, so that it is reloaded.
func (t *target) Inspect(ctx context.Context, name change.Name) (connector.Copy, error) {
	c, s, err := t.inspect(ctx, name)
	if err != nil {
		return c, err
	}
	if s.layout != nil {
		checkpoint := *c.Checkpoint
		checkpoint.Schema, checkpoint.ModeState = s.Source, nil
		c.Checkpoint = &checkpoint
	}
	if settings := t.table(name).settings; t.OtherMode == Reload && s.changesTo(settings) {
		c.Damage = fmt.Sprintf("its mode changes from %s to %s", s.settings(), settings)
	}
	return c, t.refusal(name, s)
}

// refusals returns a fault for each table whose mode may not change. Other failures are left to those who meet them again.
func (t *target) refusals(ctx context.Context, names []change.Name) []error {
	errs := make([]error, len(names))
	var group errgroup.Group
	group.SetLimit(8)
	for i, name := range names {
		group.Go(func() error {
			if _, s, err := t.inspect(ctx, name); err == nil {
				errs[i] = t.refusal(name, s)
			}
			return nil
		})
	}
	_ = group.Wait()
	return errs
}

// Check implements connector.Target.
func (t *target) Check(ctx context.Context, tables []*change.Schema) ([]connector.Finding, error) {
	physical, names := make([]*change.Schema, len(tables)), make([]change.Name, len(tables))
	for i, s := range tables {
		physical[i], names[i] = s, s.Name
		if settings := t.table(s.Name).settings; settings.Mode != spec.Merge {
			physical[i] = newLayout(settings, s).physical
		}
	}
	findings, err := t.Target.Check(ctx, physical)
	if err != nil {
		return findings, err
	}
	for _, err := range t.refusals(ctx, names) {
		if err != nil {
			findings = append(findings, connector.Finding{Blocking: true, Text: err.Error(), Fix: change.FixOf(err)})
		}
	}
	return findings, nil
}

// SaveRecord implements connector.Target. A run's first save fences the run
// before it, so one that asks for a wrong mode is refused here.
func (t *target) SaveRecord(ctx context.Context, r *connector.Record) error {
	if t.OtherMode == Refuse && !t.admitted.Load() {
		var names []change.Name
		for _, e := range r.Tables {
			names = append(names, e.Name)
		}
		for _, err := range t.refusals(ctx, names) {
			if err != nil {
				return err
			}
		}
		t.admitted.Store(true)
	}
	return t.Target.SaveRecord(ctx, r)
}

// Scan emits the rows that the source had at the table's checkpoint, or in append all rows.
func (t *target) Scan(ctx context.Context, name change.Name, emit connector.Emit) error {
	_, s, err := t.inspect(ctx, name)
	if err != nil {
		return err
	} else if s.layout == nil {
		return t.Target.Scan(ctx, name, emit)
	}
	return s.current(ctx, t.committedRows(ctx, s.physical), t.scratch(1), emit)
}

// committedRows returns what reads a table in the columns of physical.
func (t *target) committedRows(ctx context.Context, physical *change.Schema) func(connector.Emit) error {
	return func(emit connector.Emit) error {
		return t.Target.Scan(ctx, physical.Name, func(b *change.Batch) error {
			if !b.Schema.Extends(physical) {
				return errors.New("the table was rewritten while it was read")
			}
			return emit(&change.Batch{Schema: physical, Ops: b.Ops, Columns: b.Columns[:len(physical.Columns)]})
		})
	}
}

var _ connector.Journal = (*target)(nil)

var _ interface {
	connector.Journal
	connector.Chooser
	connector.Mapper
} = (*target)(nil)

// Mirrors implements connector.Journal.
func (t *target) Mirrors(name change.Name) bool { return t.table(name).settings.Mode == spec.Merge }

// KeepsPast implements connector.Journal. A change of mode that the user has allowed needs no resync as well.
func (t *target) KeepsPast(name change.Name) bool {
	table := t.table(name)
	s, _ := table.known()
	return table.settings.Mode.KeepsPast() && (s == nil || t.OtherMode != Reload || !s.changesTo(table.settings))
}

// ChooseTypes implements connector.Chooser.
func (t *target) ChooseTypes(s *change.Schema) *change.Schema {
	if inner, ok := t.Target.(connector.Chooser); ok {
		return inner.ChooseTypes(s)
	}
	return s
}

// AsStored implements connector.Mapper.
func (t *target) AsStored(b *change.Batch) (*change.Batch, error) {
	if inner, ok := t.Target.(connector.Mapper); ok {
		return inner.AsStored(b)
	}
	return b, nil
}

// Close implements connector.Target.
func (t *target) Close() error {
	for _, table := range t.tables {
		for _, c := range table.chunks {
			c.close()
		}
	}
	return t.Target.Close()
}
