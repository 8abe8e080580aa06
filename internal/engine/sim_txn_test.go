package engine_test

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/engine"
)

type txn struct {
	*target
	works map[change.Name]*work
	ended bool
}

// work is a table as a transaction sees it.
type work struct {
	rows     [][]string
	replaced bool
	staged   []connector.Staged
	failed   bool
	// lenient is set for a partial journal, which also gets the rows that have left the source.
	lenient bool
	// origins has an entry for each change.
	origins []change.Origin
}

func (t *target) Begin(ctx context.Context) (connector.Txn, error) {
	if err := t.call(ctx, "Begin", func() error { return nil }); err != nil {
		return nil, err
	}
	if t.serial {
		select {
		case t.turn <- struct{}{}:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	t.w.locked(func() { t.process.open++ })
	return &txn{target: t, works: map[change.Name]*work{}}, nil
}

// on runs f on a table's work. After an error the work must be abandoned.
func (x *txn) on(ctx context.Context, op string, name change.Name, f func(*work) error) error {
	var w *work
	x.w.locked(func() {
		if other := x.writing[name]; x.ended || other != nil && other != x {
			x.w.violate(misuse, "%s writes %s in two transactions at once, or in one that has ended", x.process.name, name)
		}
		if w = x.works[name]; w == nil {
			w = &work{lenient: x.journal && x.process.cfg.Load == engine.Incremental}
			if c := x.tables[name.Table]; c != nil {
				w.rows = slices.Clone(c.rows)
			}
			x.works[name], x.writing[name] = w, x
		}
	})
	err := x.call(ctx, op+name.Table, func() error { return cmp.Or(x.writable(name.Table), f(w)) })
	w.failed = w.failed || err != nil
	return err
}

func (x *txn) Replace(ctx context.Context, s *change.Schema, staged []connector.Staged) error {
	return x.on(ctx, "Replace ", s.Name, func(w *work) error {
		w.rows, w.replaced, w.staged = nil, true, slices.Clone(staged)
		for _, handle := range staged {
			rows, ok := x.staged[handle]
			if !ok {
				return change.Faultf(change.Reload, "the staged rows %s are gone", handle)
			}
			w.rows = append(w.rows, rows...)
		}
		return nil
	})
}

func (x *txn) Write(ctx context.Context, b *change.Batch) error {
	return x.on(ctx, "Write ", b.Schema.Name, func(w *work) error {
		if c := x.tables[b.Schema.Name.Table]; c != nil && c.damage != "" && !w.replaced {
			return change.Faultf(change.Reload, "%s", c.damage)
		}
		if x.forgetful && slices.Contains(b.Columns[bodyColumn].States, change.Unchanged) {
			x.w.violate(misuse, "a forgetful target gets an unchanged cell")
		}
		for i, o := range b.Origins {
			end := b.Len()
			if i+1 < len(b.Origins) {
				end = b.Origins[i+1].Row
			}
			for row := o.Row; row < end && x.journal; row++ {
				if b.Ops[row] != change.Before {
					w.origins = append(w.origins, o.From(row, 0))
				}
			}
		}
		return w.apply(b)
	})
}

func (w *work) apply(b *change.Batch) error {
	keyed := len(b.Schema.Key) > 0
	// take removes every row with a key, or one copy of a row with none.
	take := func(cells []string) (old []string) {
		w.rows = slices.DeleteFunc(w.rows, func(r []string) bool {
			if keyed && r[idColumn] == cells[idColumn] || !keyed && old == nil && slices.Equal(padded(r, len(cells)), cells) {
				old = r
				return true
			}
			return false
		})
		return old
	}
	var old []string
	for i, op := range b.Ops {
		if op == change.Truncate {
			w.rows = nil
			continue
		}
		cells := cellsOf(b, i)
		if op == change.Delete || op == change.Before {
			old = take(cells)
			continue
		}
		if keyed {
			if own := take(cells); i == 0 || b.Ops[i-1] != change.Before {
				old = own
			}
		}
		if cells[bodyColumn] == unchanged {
			if old == nil && w.lenient {
				old = []string{null, null, "lost"}
			} else if old == nil {
				return change.Faultf(change.Reload, "no old row can fill an unchanged cell of %s", b.DescribeRow(i))
			}
			cells[bodyColumn] = old[bodyColumn]
		}
		w.rows = append(w.rows, cells)
	}
	return nil
}

// padded returns a row with NULL for the columns added since it was written.
func padded(cells []string, columns int) []string {
	for cells = slices.Clip(cells); len(cells) < columns; {
		cells = append(cells, null)
	}
	return cells
}

func (x *txn) Abandon(name change.Name) {
	x.w.locked(func() {
		if x.works[name] != nil {
			delete(x.works, name)
			delete(x.writing, name)
		}
	})
}

func (x *txn) Rollback() {
	x.w.locked(func() {
		if !x.ended {
			if x.ended = true; x.serial {
				<-x.turn
			}
			x.process.open--
			for name := range x.works {
				delete(x.writing, name)
			}
		}
	})
}

func (x *txn) Commit(ctx context.Context, steps []connector.Step) []error {
	defer x.Rollback()
	x.w.locked(func() { x.checkSteps(steps) })
	if x.together {
		return slices.Repeat([]error{x.commit(ctx, "Commit", steps)}, len(steps))
	}
	errs := make([]error, len(steps))
	for _, step := range slices.SortedFunc(slices.Values(steps), byTable) {
		errs[slices.Index(steps, step)] = x.commit(ctx, "Commit "+tableOf(step), []connector.Step{step})
	}
	return errs
}

func tableOf(step connector.Step) string { return step.Next.Schema.Name.Table }

func byTable(a, b connector.Step) int { return cmp.Compare(tableOf(a), tableOf(b)) }

var errDamaged = errors.New("the table was changed during the transaction")

// commit makes all the steps durable, or none.
func (x *txn) commit(ctx context.Context, op string, steps []connector.Step) error {
	steps = slices.SortedFunc(slices.Values(steps), byTable)
	return x.process.write(ctx, &x.system, op, func() error {
		for _, step := range steps {
			var version connector.Version
			c, w := x.tables[tableOf(step)], x.works[step.Next.Schema.Name]
			if c != nil {
				version = c.checkpoint.Version
			}
			if version != step.Expected || x.record != nil && x.record.Epoch > step.Next.Epoch {
				x.w.seen["conflict"]++
				return connector.ErrConflict
			} else if c != nil && c.damage != "" && w != nil && !w.replaced {
				return errDamaged
			}
		}
		for _, step := range steps {
			x.publish(step)
		}
		x.checkInStep(steps)
		return nil
	})
}

func (x *txn) publish(step connector.Step) {
	name, w := tableOf(step), x.works[step.Next.Schema.Name]
	was, now := x.tables[name], new(copyState)
	if was != nil {
		*now = *was
	}
	now.checkpoint, now.previous, now.verdicts = cloneCheckpoint(step.Next), was, map[*table]bool{}
	now.ahead = step.Next.Partial || x.forgetful && (w == nil && now.ahead || w != nil && !w.replaced)
	if w != nil {
		if now.rows = w.rows; w.replaced {
			now.damage, now.live = "", w.staged
		}
	}
	x.w.note("%s %s commits %s at %d as %v, %d rows, load under way: %t", x.process.name, x.name, name,
		indexOf(step.Next.Position), step.Next.Version, len(now.rows), step.Next.Load != nil)
	x.checkCommit(name, was, now, w)
	x.tables[name] = now
	x.commits++
}
