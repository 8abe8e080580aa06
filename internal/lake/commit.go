package lake

import (
	"context"
	"errors"
	"slices"

	"github.com/RoaringBitmap/roaring/v2"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// commit makes the work durable with the step's checkpoint.
func (t *table) commit(ctx context.Context, step connector.Step) error {
	if err := t.begin(ctx, step.Next.Schema); err != nil {
		return err
	}
	defer t.abandon()
	w := t.work
	if err := w.usable(); err != nil {
		return err
	}
	if t.state.version() != step.Expected {
		return connector.ErrConflict
	}
	c, err := w.plan(ctx, !step.Next.Position.IsZero())
	if err != nil {
		return err
	}
	next := state{Checkpoint: step.Next, Mapped: w.mapped}
	if !w.replaced {
		next.Mapped, next.Damage = next.Mapped+t.state.Mapped, t.state.Damage
	}
	// Another engine's commit that touched no file, such as a vacuum's, is no obstacle.
	err = t.publish(ctx, c, next)
	for tries := 0; errors.Is(err, connector.ErrConflict); tries++ {
		if tries == 10 {
			return change.Faultf(change.StopTable, "the log of %s takes no commit, and shows none that is in the way", t.store.dir).
				WithFix("if part of the table's folder was deleted, delete the rest, and it is loaded again")
		}
		if err := errors.Join(t.refresh(ctx), w.usable(), ctx.Err()); err != nil {
			return err
		}
		if t.state.Damage != next.Damage && !w.replaced {
			return change.Faultf(change.Reload, "%s", t.state.Damage)
		}
		err = t.publish(ctx, c, next)
	}
	w.written = nil // even after an error, the commit may have landed
	if err != nil {
		return err
	}
	w.settleIndex(c)
	t.store.discard(w.unused)
	t.work = nil
	t.upkeep(ctx)
	return nil
}

// plan turns the work into a commit, after which changes may follow or not.
func (w *work) plan(ctx context.Context, changesFollow bool) (Commit, error) {
	c := Commit{Delete: map[string]*roaring.Bitmap{}}
	if err := w.release(ctx); err != nil {
		return c, err
	}
	gone := map[string]bool{}
	var touched []part
	for number, dead := range w.dead {
		p, err := w.part(ctx, w.files[number])
		if err != nil {
			return c, err
		}
		p.dead = roaring.Or(p.dead, dead)
		if p.Dead = int64(p.dead.GetCardinality()); p.Dead == p.Rows {
			gone[p.Path] = true
		} else {
			touched = append(touched, p)
		}
	}
	maxRows := w.lake.sliceAt(slices.DeleteFunc(w.visible(), func(f File) bool { return gone[f.Path] }), sliceBelow)
	for _, info := range w.added {
		// A small table is sliced as it is loaded, so that its first change is as cheap as the rest.
		f := asFile(info)
		if changesFollow && maxRows > 0 && f.Rows > sliceRows && !gone[f.Path] && !slices.ContainsFunc(touched, func(p part) bool { return p.Path == f.Path }) {
			touched = append(touched, part{f, roaring.New()})
		}
	}
	for _, p := range touched {
		if w.lake.takesVector(p.File, maxRows) {
			p.dead.RunOptimize()
			c.Delete[p.Path] = p.dead
			continue
		}
		rest, err := w.store.rewrite(ctx, w.schema, []part{p}, maxRows)
		if err != nil {
			return c, err
		}
		gone[p.Path], c.Add, w.written = true, append(c.Add, rest...), append(w.written, paths(rest)...)
	}
	for _, f := range w.log.Files() {
		if w.replaced || gone[f.Path] {
			c.Remove = append(c.Remove, f)
		}
	}
	for _, f := range w.added {
		if !gone[f.Path] {
			c.Add = append(c.Add, f)
		} else {
			w.unused = append(w.unused, f.Path)
		}
	}
	return c, w.describeChanges(ctx, &c)
}
