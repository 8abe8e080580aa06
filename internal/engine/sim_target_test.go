package engine_test

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/engine"
)

// copyState is a target's table after one commit.
type copyState struct {
	checkpoint *connector.Checkpoint
	rows       [][]string
	damage     string
	previous   *copyState
	// live is the staged chunks that the rows came from.
	live []connector.Staged
	// loadedAt is when the last finished load read the source, loadingAt the
	// same for the one under way, and replacedAt when the former was committed.
	loadedAt, loadingAt, replacedAt time.Time
	// since is the position after which a partial copy has every change.
	since int
	// ahead is set if some rows may have been read from the source later than the checkpoint says.
	ahead bool
	// unknowable is set for a partial copy that cannot be expected to be exact.
	unknowable bool
	// verdicts saves comparing the rows with the same table again.
	verdicts map[*table]bool
}

// store is what a target holds.
type store struct {
	system
	w *world
	nature
	record *connector.Record
	// owner saved the record.
	owner  *process
	tables map[string]*copyState
	staged map[connector.Staged][][]string
	// broken names a table that cannot be written, and fault is the error.
	broken  string
	fault   error
	commits int
	// causes is when each table last got a reason to reload, and upsets one to start a load afresh.
	causes, upsets map[string]time.Time
	// resyncs is when the user last asked for one.
	resyncs map[string]time.Time
}

func newStore(w *world, name string, n nature) *store {
	return &store{
		system: system{name: name}, w: w, nature: n, tables: map[string]*copyState{},
		staged: map[connector.Staged][][]string{}, causes: map[string]time.Time{}, upsets: map[string]time.Time{}, resyncs: map[string]time.Time{},
	}
}

func cloneRecord(r *connector.Record) *connector.Record {
	if r == nil {
		return nil
	}
	clone := *r
	clone.Tables = slices.Clone(r.Tables)
	return &clone
}

// cloneCheckpoint shares the schemas, which nobody changes.
func cloneCheckpoint(c *connector.Checkpoint) *connector.Checkpoint {
	clone := *c
	if clone.Text = slices.Clone(c.Text); c.Load != nil {
		clone.Load = new(*c.Load)
		clone.Load.Todo, clone.Load.Staged = slices.Clone(c.Load.Todo), slices.Clone(c.Load.Staged)
	}
	return &clone
}

// restore takes a table back so many commits, or deletes it.
func (s *store) restore(name string, commits int) {
	c := s.tables[name]
	for ; c != nil && commits > 0; commits-- {
		c = c.previous
	}
	if s.tables[name] = c; c == nil {
		delete(s.tables, name)
	}
	s.cause(name)
}

func (s *store) damage(name string) {
	if c := s.tables[name]; c != nil {
		damaged := *c
		damaged.rows, damaged.verdicts, damaged.damage = c.rows[len(c.rows)/2:], map[*table]bool{}, "another engine has deleted rows"
		s.tables[name] = &damaged
		s.cause(name)
	}
}

// backUp returns a function that restores the whole target to this moment.
func (s *store) backUp() func() {
	record, tables := s.record, maps.Clone(s.tables)
	return func() {
		s.record, s.tables = record, maps.Clone(tables)
		s.cause(everything)
	}
}

// target is a process's connector.Target.
type target struct {
	process *process
	*store
	writing map[change.Name]*txn
	turn    chan struct{}
	// states is what the tables were doing at the last commit of streamed changes, at statesAt.
	states   map[string]engine.State
	statesAt time.Time
}

type forgetful struct{ connector.Target }

func (forgetful) Forgetful() {}

type journal struct{ connector.Target }

func (journal) Mirrors(change.Name) bool { return false }

func (journal) KeepsPast(change.Name) bool { return true }

func (t *target) call(ctx context.Context, op string, effect func() error) error {
	return t.process.call(ctx, &t.system, op, effect)
}

func (t *target) Check(ctx context.Context, _ []*change.Schema) ([]connector.Finding, error) {
	return nil, t.call(ctx, "Check", func() error { return nil })
}

func (t *target) Interval() time.Duration { return t.w.interval }

func (t *target) Together() bool { return t.together }

func (*target) Close() error { return nil }

func (t *target) Record(ctx context.Context) (r *connector.Record, err error) {
	err = t.call(ctx, "Record", func() error {
		r = cloneRecord(t.record)
		return nil
	})
	return r, err
}

func (t *target) SaveRecord(ctx context.Context, r *connector.Record) error {
	return t.process.write(ctx, &t.system, "SaveRecord", func() error {
		if t.record == nil && r.Serial != 1 || t.record != nil && r.Serial != t.record.Serial+1 {
			return connector.ErrConflict
		}
		t.w.note("%s %s saves the record at %d, epoch %d", t.process.name, t.name, indexOf(r.Position), r.Epoch)
		t.checkRecord(r)
		if t.record == nil || t.record.Epoch != r.Epoch {
			t.owner = t.process
		}
		t.record = cloneRecord(r)
		return nil
	})
}

func (t *target) Inspect(ctx context.Context, name change.Name) (c connector.Copy, err error) {
	err = t.call(ctx, "Inspect "+name.Table, func() error {
		if s := t.tables[name.Table]; s != nil {
			c = connector.Copy{Checkpoint: cloneCheckpoint(s.checkpoint), Rows: int64(len(s.rows)), Damage: s.damage}
		}
		return nil
	})
	return c, err
}

func (t *target) Scan(ctx context.Context, name change.Name, _ connector.Emit) error {
	return t.call(ctx, "Scan", func() error {
		t.w.violate(misuse, "%s is scanned, which costs as much as the table is large", name)
		return errReset
	})
}

func (t *target) Discard(ctx context.Context, name change.Name, staged []connector.Staged) error {
	return t.process.write(ctx, &t.system, "Discard "+name.Table, func() error {
		for _, handle := range staged {
			if c := t.tables[name.Table]; c != nil && !t.causes[name.Table].After(c.replacedAt) &&
				(slices.Contains(c.live, handle) || c.checkpoint.Load != nil && slices.Contains(c.checkpoint.Load.Staged, handle)) {
				t.w.violate(harm, "%s discards %s, which the table uses", t.process.name, handle)
			}
			delete(t.staged, handle)
		}
		return nil
	})
}

// writable fails for the broken table.
func (t *target) writable(name string) error {
	if name != t.broken {
		return nil
	}
	t.process.refused[name] = true
	return t.fault
}

type stager struct {
	*target
	table string
	rows  [][]string
	ended bool
}

func (t *target) Stage(ctx context.Context, s *change.Schema) (connector.Stager, error) {
	err := t.call(ctx, "Stage "+s.Name.Table, func() error {
		t.process.open++
		return nil
	})
	if err != nil {
		return nil, err
	}
	return &stager{target: t, table: s.Name.Table}, nil
}

func (s *stager) Write(ctx context.Context, b *change.Batch) error {
	return s.call(ctx, "stage rows of "+s.table, func() error {
		for i := range b.Len() {
			s.rows = append(s.rows, cellsOf(b, i))
		}
		return s.writable(s.table)
	})
}

func (s *stager) Finish(ctx context.Context) (handle connector.Staged, err error) {
	err = s.process.write(ctx, &s.system, "Finish "+s.table, func() error {
		handle = connector.Staged(fmt.Sprint(s.table, "-", s.w.draw("handle"+s.table, 1<<40)))
		s.staged[handle] = s.rows
		s.end()
		return nil
	})
	return handle, err
}

func (s *stager) Abort() { s.w.locked(s.end) }

func (s *stager) end() {
	if !s.ended {
		s.ended = true
		s.process.open--
	}
}
