package mode

import (
	"cmp"
	"context"
	"slices"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/spec"
)

// txn begins its inner transaction only when it needs it, so that it holds no
// lock of the target's while a table is rebuilt.
type txn struct {
	*target
	ctx   context.Context
	inner connector.Txn
	works map[change.Name]*work
	// own is this transaction's part of the held memory.
	own int64
}

// Begin implements connector.Target.
func (t *target) Begin(ctx context.Context) (connector.Txn, error) {
	return &txn{target: t, ctx: ctx, works: map[change.Name]*work{}}, nil
}

func (x *txn) begin() (connector.Txn, error) {
	if x.inner == nil {
		inner, err := x.Target.Begin(x.ctx)
		if err != nil {
			return nil, err
		}
		x.inner = inner
	}
	return x.inner, nil
}

func (x *txn) pass(ctx context.Context, b *change.Batch) error {
	inner, err := x.begin()
	if err != nil {
		return err
	}
	return inner.Write(ctx, b)
}

func (x *txn) passReplace(ctx context.Context, s *change.Schema, staged []connector.Staged) error {
	inner, err := x.begin()
	if err != nil {
		return err
	}
	return inner.Replace(ctx, s, staged)
}

// work returns a table's work, which it starts if need be.
func (x *txn) work(ctx context.Context, name change.Name) (*work, error) {
	w := x.works[name]
	if w == nil {
		base, err := x.base(ctx, name)
		if err != nil {
			return nil, err
		}
		w = &work{txn: x, base: base, counters: base.counters, settings: x.table(name).settings}
		if x.works[name] = w; base.layout != nil && w.settings.Mode != spec.Merge {
			w.use(base.layout)
		}
		w.changing = base.changesTo(w.settings)
	}
	w.ctx = ctx
	return w, w.failed
}

func (x *txn) Replace(ctx context.Context, s *change.Schema, staged []connector.Staged) error {
	w, err := x.work(ctx, s.Name)
	if err != nil {
		return err
	}
	if w.changing, w.replaced = false, true; w.settings.Mode == spec.Merge {
		return x.passReplace(ctx, s, staged)
	}
	return w.replace(s, staged)
}

func (x *txn) Write(ctx context.Context, b *change.Batch) error {
	w, err := x.work(ctx, b.Schema.Name)
	switch {
	case err != nil:
		return err
	case w.changing:
		return change.Faultf(change.Reload, "its mode has changed")
	case w.settings.Mode == spec.Merge:
		return x.pass(ctx, b)
	case w.untimed != nil:
		return errLoadGone
	}
	if err := w.take(b); err != nil {
		return err
	}
	x.count(w, w.size())
	// Each transaction sheds its own windows, unless it is the others that hold the memory.
	for tries := len(x.works); tries > 0 && x.held.Load() > x.Memory && x.own > x.Memory/8; tries-- {
		largest := w
		for _, other := range x.works {
			if other.held > largest.held {
				largest = other
			}
		}
		// The failure belongs to that table, which may not be the one being written.
		largest.ctx = ctx
		if largest.failed == nil {
			largest.failed = largest.shed()
		}
		x.count(largest, largest.size())
	}
	return w.failed
}

func (x *txn) count(w *work, size int64) {
	x.held.Add(size - w.held)
	x.own, w.held = x.own+size-w.held, size
}

func (x *txn) Abandon(name change.Name) {
	if w := x.works[name]; w != nil {
		x.count(w, 0)
		delete(x.works, name)
	}
	if x.inner != nil {
		x.inner.Abandon(name)
	}
}

func (x *txn) Rollback() {
	x.held.Add(-x.own)
	x.own = 0
	clear(x.works)
	if x.inner != nil {
		x.inner.Rollback()
	}
}

func (x *txn) Commit(ctx context.Context, steps []connector.Step) []error {
	defer x.Rollback()
	errs := make([]error, len(steps))
	var ready []int
	var physical []connector.Step
	var next []*stored
	for i, step := range steps {
		s, err := x.prepare(ctx, step)
		if err == nil {
			ready, next = append(ready, i), append(next, s)
			physical = append(physical, connector.Step{Expected: step.Expected, Next: s.checkpoint})
			continue
		}
		x.table(step.Next.Schema.Name).committed(nil)
		if change.ClassOf(err) == change.Passing && x.Together() {
			return slices.Repeat([]error{err}, len(steps))
		}
		errs[i] = err
		x.Abandon(step.Next.Schema.Name)
	}
	if len(ready) == 0 {
		return errs
	}
	var results []error
	if inner, err := x.begin(); err != nil {
		results = slices.Repeat([]error{err}, len(ready))
	} else {
		results = inner.Commit(ctx, physical)
	}
	for n, i := range ready {
		if errs[i] = results[n]; errs[i] != nil {
			next[n] = nil
		}
		x.table(steps[i].Next.Schema.Name).committed(next[n])
	}
	return errs
}

// prepare passes on what a table's work holds, and returns what its commit will store.
func (x *txn) prepare(ctx context.Context, step connector.Step) (*stored, error) {
	c := *step.Next
	w, err := x.work(ctx, c.Schema.Name)
	if err != nil {
		return nil, err
	}
	next := &stored{checkpoint: &c}
	if !w.replaced {
		next.damage = w.base.damage
	}
	switch {
	case w.changing: // the commit only records a load's progress, which is not kept
		c.Mode, c.Load, next.state = "", nil, w.base.state
	case w.settings.Mode == spec.Merge:
		c.Mode, c.ModeState = "", nil
	case cmp.Or(w.base.checkpoint, new(connector.Checkpoint)).Version != step.Expected:
		return nil, connector.ErrConflict // the counters are not those of the expected commit
	default:
		if w.untimed != nil {
			err = w.reload(w.untimed, nil, change.Txn{At: c.Position, Time: c.AsOf})
		}
		if w.replaced {
			w.Logged = !c.Position.IsZero()
		}
		if err == nil {
			err = w.adopt(c.Schema)
		}
		if err == nil {
			err = w.drain()
		}
		if err != nil {
			return nil, err
		}
		next.state = state{w.layout, w.counters}
	}
	if next.layout != nil {
		err = next.encode(&c)
	}
	return next, err
}
