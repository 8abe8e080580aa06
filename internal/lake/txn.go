package lake

import (
	"context"
	"errors"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// txn gathers work on several tables, each of which commits alone.
type txn struct {
	lake *Target
	// held is the memory that each written table takes.
	held  map[change.Name]int
	total int
}

// Begin implements connector.Target.
func (l *Target) Begin(context.Context) (connector.Txn, error) {
	return &txn{lake: l, held: map[change.Name]int{}}, nil
}

// on runs f on a table's work, which it starts if need be.
func (x *txn) on(ctx context.Context, s *change.Schema, f func(*work) error) error {
	t := x.lake.lock(s.Name)
	defer t.Unlock()
	if err := t.begin(ctx, s); err != nil {
		return classify(err, change.StopTable)
	}
	err := f(t.work)
	held := t.work.held()
	x.total += held - x.held[s.Name]
	x.held[s.Name] = held
	return classify(err, change.StopTable)
}

func (x *txn) Replace(ctx context.Context, s *change.Schema, staged []connector.Staged) error {
	return x.on(ctx, s, func(w *work) error { return w.replace(ctx, s, staged) })
}

func (x *txn) Write(ctx context.Context, b *change.Batch) error {
	if b.Len() == 1 && b.Ops[0] == change.Truncate {
		return x.Replace(ctx, b.Schema, nil)
	}
	if err := x.on(ctx, b.Schema, func(w *work) error { return w.write(ctx, b) }); err != nil {
		return err
	}
	if limit := int(x.lake.Memory) / 2; x.total > limit {
		x.shed(ctx, limit/2)
	}
	return nil
}

// shed writes out the tables that hold most, until they all hold no more than limit.
func (x *txn) shed(ctx context.Context, limit int) {
	for _, name := range slices.SortedFunc(maps.Keys(x.held), func(a, b change.Name) int { return x.held[b] - x.held[a] }) {
		if x.total <= limit {
			return
		}
		t := x.lake.lock(name)
		// The failure belongs to this table, which may not be the one being written.
		t.work.failed = errors.Join(t.work.failed, t.work.release(ctx))
		t.Unlock()
		x.total -= x.held[name]
		x.held[name] = 0
	}
}

func (x *txn) Abandon(name change.Name) {
	if held, ok := x.held[name]; ok {
		t := x.lake.lock(name)
		t.abandon()
		t.Unlock()
		x.total -= held
		delete(x.held, name)
	}
}

func (x *txn) Rollback() {
	for name := range x.held {
		x.Abandon(name)
	}
}

func (x *txn) Commit(ctx context.Context, steps []connector.Step) []error {
	defer x.Rollback()
	errs := make([]error, len(steps))
	if len(steps) == 0 {
		return errs
	}
	if err := x.lake.records.fence(ctx, steps[0].Next.Epoch); err != nil {
		return slices.Repeat([]error{classify(err, change.StopJob)}, len(steps))
	}
	// A commit mostly waits for the store, so several go at once.
	var group errgroup.Group
	group.SetLimit(8)
	for i, step := range steps {
		group.Go(func() error {
			t := x.lake.lock(step.Next.Schema.Name)
			defer t.Unlock()
			errs[i] = classify(t.commit(ctx, step), change.StopTable)
			return nil
		})
	}
	_ = group.Wait()
	return errs
}
