package relational

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

const (
	// layoutLife is how long a table's definition is trusted before it is read again.
	layoutLife = 5 * time.Second
	// maxWindow bounds the changes that a transaction folds before it applies them.
	maxWindow = 16 << 20
)

// target implements connector.Target over a Database.
type target struct {
	*Syntax
	db           Database
	log          *slog.Logger
	pipeline, id string
	window       int
	// epoch is the one that was last saved through this target.
	epoch atomic.Int64

	// staging is held while a stage is made or dropped, and guards stagers, which counts those open for each table.
	staging sync.Mutex
	stagers map[change.Name]int
	// lifting is held by the load that has lifted foreign keys, since two could deadlock.
	lifting sync.Mutex

	inspections inspections

	mu      sync.Mutex
	layouts map[change.Name]*Layout
	// unproven holds the Link.Validate of foreign keys that were lifted.
	unproven map[string]bool
}

// NewTarget returns the target that writes to a database, and closes it.
func NewTarget(db Database, c connector.Config) connector.Target {
	t := &target{
		Syntax: db.Syntax(), db: db, log: cmp.Or(c.Log, slog.Default()), pipeline: c.Pipeline, window: maxWindow,
		stagers: map[change.Name]int{}, layouts: map[change.Name]*Layout{}, unproven: map[string]bool{},
	}
	// A window is held once as cells and once as statements, and a catch-up has one of its own.
	if t.id = t.Literal(digest(c.Pipeline)); c.Memory > 0 {
		t.window = int(min(maxWindow, c.Memory/6))
	}
	return t
}

func (t *target) Interval() time.Duration { return 0 }
func (t *target) Together() bool          { return true }

func (t *target) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	t.prove(ctx)
	return t.db.Close()
}

// prove validates the foreign keys that were lifted. One fails while its tables are at different positions, and is tried again later.
func (t *target) prove(ctx context.Context) {
	t.mu.Lock()
	statements := slices.Collect(maps.Keys(t.unproven))
	t.mu.Unlock()
	for _, sql := range statements {
		if t.with(ctx, true, func(s Session) error { return exec(ctx, s, sql) }) == nil {
			t.mu.Lock()
			delete(t.unproven, sql)
			t.mu.Unlock()
		}
	}
}

func (t *target) with(ctx context.Context, write bool, use func(Session) error) error {
	s, err := t.db.Open(ctx, write)
	if err != nil {
		return err
	}
	defer s.Release()
	return use(s)
}

// jobFault classes an error that concerns our own tables.
func (t *target) jobFault(err error) error {
	if err != nil && t.db.Trouble(err) == Refused {
		return change.Faultf(change.StopJob, "the target refuses to keep the pipeline's state: %w", err).WithFix("`tailrace check` lists the rights that are needed")
	}
	return err
}

// fault classes an error that concerns one table, and none of its rows in particular.
func (t *target) fault(l *Layout, err error) error {
	if err == nil || change.ClassOf(err) != change.Passing {
		return err
	}
	err = fmt.Errorf("write to %s: %w", l.Quoted, err)
	switch t.db.Trouble(err) {
	case Passing, Missing:
		return err
	case BadData:
		return (&change.Fault{Class: change.BadValue, Err: err}).WithFix("correct the value, or alter the target's table; the next run reloads it")
	}
	return (&change.Fault{Class: change.StopTable, Err: err}).WithFix("grant the right that is lacking, or drop the rule or the object in the target that stands in the way; then run again")
}

func (t *target) Inspect(ctx context.Context, table change.Name) (c connector.Copy, err error) {
	c, fresh, keep := t.inspections.get(table)
	if fresh {
		return c, nil
	}
	err = t.with(ctx, false, func(s Session) error {
		st, err := t.readState(ctx, s, table)
		c = connector.Copy{Checkpoint: st.checkpoint, Rows: st.rows, Damage: st.damage()}
		return err
	})
	if err != nil || c.Damage != "" {
		t.forget(table)
	} else if t.epoch.Load() != 0 {
		keep(c)
	}
	return c, t.jobFault(err)
}

func (t *target) forget(table change.Name) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.layouts, table)
}

func (t *target) Check(ctx context.Context, tables []*change.Schema) (findings []connector.Finding, err error) {
	add := func(fault error) {
		findings = append(findings, connector.Finding{Blocking: true, Text: fault.Error(), Fix: change.FixOf(fault)})
	}
	err = t.with(ctx, false, func(session Session) error {
		landed := map[string]change.Name{}
		var places []Place
		for _, s := range tables {
			if other, taken := landed[t.placeKey(s.Name)]; taken {
				add(t.collision(s.Name, other))
				continue
			}
			landed[t.placeKey(s.Name)], places = s.Name, append(places, t.place(s.Name))
			l, err := t.lay(ctx, session, s, true)
			switch {
			case err != nil && change.ClassOf(t.jobFault(err)) == change.Passing:
				return err
			case err != nil:
				add(err)
			case l.Found != nil && len(l.Found.Links) > 0:
				findings = append(findings, connector.Finding{Fix: l.Found.Links[0].Fix,
					Text: "the foreign keys of " + l.Quoted + " bind this user, so loads and some commits lock its readers out"})
			}
		}
		faults, err := t.db.Rights(ctx, session, places)
		for _, fault := range faults {
			add(fault)
		}
		return err
	})
	return findings, err
}

func (t *target) Scan(ctx context.Context, table change.Name, emit connector.Emit) error {
	return t.with(ctx, false, func(session Session) error {
		st, err := t.readState(ctx, session, table)
		if err != nil || st.schema() == nil {
			return err
		}
		l, err := t.describe(ctx, session, st.schema(), t.place(table))
		if err != nil {
			return err
		}
		return scan(ctx, session, l, l.Schema, emit)
	})
}
