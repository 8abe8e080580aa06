package relational

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/tailrace/tailrace/internal/connector"
)

func (x *txn) Commit(ctx context.Context, steps []connector.Step) []error {
	works := make([]*work, len(steps))
	for i, step := range steps {
		works[i] = x.work(step.Next.Schema.Name)
		x.fail(works[i], x.follow(ctx, works[i], step.Next))
	}
	x.flush(ctx)
	loads := slices.DeleteFunc(slices.Clone(works), func(w *work) bool { return w.table == nil })
	if slices.ContainsFunc(loads, func(w *work) bool { return w.table.Found != nil && len(w.table.Found.Links) > 0 }) {
		x.lifting.Lock()
		defer x.lifting.Unlock()
	}
	for _, w := range loads {
		if w.err == nil && x.broken == nil {
			x.fail(w, x.fault(w.table, x.land(ctx, w)))
		}
	}
	err := x.seal(ctx, steps, works)
	x.Rollback()
	errs := make([]error, len(steps))
	for i, w := range works {
		x.inspections.void(steps[i].Next.Schema.Name)
		if errs[i] = cmp.Or(w.err, err); errs[i] != nil || w.table != nil {
			x.forget(steps[i].Next.Schema.Name)
		}
	}
	if err == nil {
		x.tidy(ctx, loads)
	} else {
		x.inspections.voidAll()
	}
	return errs
}

// follow gives a table the columns of its next checkpoint. One that is being loaded stays as it is.
func (x *txn) follow(ctx context.Context, w *work, next *connector.Checkpoint) error {
	if x.broken != nil || w.err != nil || w.table != nil {
		return nil
	}
	if next.Load != nil && w.layout == nil {
		return x.look(ctx, func(session Session) error {
			st, err := x.readState(ctx, session, next.Schema.Name)
			if err == nil && !st.entered {
				_, err = x.run(ctx, plain(x.enter(next.Schema.Name, st)))
				w.touched = true
			}
			return err
		})
	}
	if err := x.widen(ctx, w, next.Schema); err != nil {
		return err
	}
	return x.open(ctx, w)
}

// seal moves the checkpoints and commits, unless another writer has come first.
func (x *txn) seal(ctx context.Context, steps []connector.Step, works []*work) error {
	var swaps []*Statement
	var epoch int64
	for i, step := range steps {
		w, next, expected := works[i], step.Next, step.Expected
		if w.err != nil {
			continue
		}
		rows := fmt.Sprintf("row_count + %d", w.gained)
		if epoch = next.Epoch; w.counted {
			rows = fmt.Sprint(w.gained)
		}
		swaps = append(swaps, &Statement{SQL: fmt.Sprintf(
			"UPDATE %s SET generation = %d, commits = %d, epoch = %d, row_count = %s, checkpoint = %s WHERE place = %s AND generation = %d AND commits = %d AND epoch = %d",
			x.own(tablesTable), next.Generation, next.Commits, next.Epoch, rows, x.json(next), x.placeKey(next.Schema.Name), expected.Generation, expected.Commits, expected.Epoch)})
	}
	if len(swaps) == 0 {
		return x.broken
	}
	var statements []*Statement
	for _, link := range x.lifted {
		statements = append(statements, plain(link.Restore)...)
	}
	superseded := false
	fence := &Statement{SQL: x.epochQuery() + x.ForShare, Each: func(row []Value) error {
		superseded = row[0].number() > epoch
		return nil
	}}
	if _, err := x.run(ctx, slices.Concat(statements, swaps, []*Statement{fence})); err != nil {
		return x.jobFault(err)
	}
	if superseded || slices.ContainsFunc(swaps, func(s *Statement) bool { return s.Count != 1 }) {
		return connector.ErrConflict
	}
	return exec(ctx, x.session, "COMMIT")
}

// tidy does what may follow a commit. What it leaves undone, a later transaction or run does.
func (x *txn) tidy(ctx context.Context, loads []*work) {
	x.mu.Lock()
	for _, link := range x.lifted {
		if link.Validate != "" {
			x.unproven[link.Validate] = true
		}
	}
	x.mu.Unlock()
	for _, w := range loads {
		if w.err != nil {
			continue
		}
		if x.sweep(ctx, w.table.Schema.Name); x.DDLCommits && !w.table.indexed() {
			x.note(x.with(ctx, true, func(s Session) error { return exec(ctx, s, x.db.Index(w.table)...) }))
		}
		x.prove(ctx)
	}
}
