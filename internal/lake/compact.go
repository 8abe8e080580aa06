package lake

import (
	"context"
	"slices"

	"github.com/RoaringBitmap/roaring/v2"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/lake/datafile"
)

// compaction rewrites some files beside the stream of commits.
type compaction struct {
	from []part
	to   []datafile.Info
	done bool
}

// upkeep follows a commit, while no work is open. What fails is due again after the next one.
func (t *table) upkeep(ctx context.Context) {
	if c := t.compaction; c != nil && c.done {
		t.compaction = nil
		if err := t.commitCompaction(ctx, c); err != nil {
			t.warn("compaction", err)
			return
		}
	}
	t.warn("upkeep", t.tidy(ctx))
	if t.compaction == nil && t.known && t.state.Checkpoint != nil && t.state.Damage == "" && !t.lake.closing.Load() {
		t.warn("compaction", t.startCompaction(ctx))
	}
}

func (t *table) startCompaction(ctx context.Context) error {
	files, maxRows := t.lake.pickFiles(t.log.Files())
	from, err := t.parts(ctx, files)
	if err != nil || len(from) == 0 {
		return err
	}
	c, schema := &compaction{from: from}, t.state.Checkpoint.Schema
	t.compaction = c
	ctx = context.WithoutCancel(ctx)
	t.lake.compactions.Go(func() {
		t.lake.compacting.Lock()
		defer t.lake.compacting.Unlock()
		if t.lake.closing.Load() {
			return
		}
		to, err := t.store.rewrite(ctx, schema, from, maxRows)
		t.Lock()
		defer t.Unlock()
		c.to, c.done = to, true
		if err != nil {
			t.compaction = nil
			t.noteFailedRead(from, err)
		} else if t.work == nil {
			t.upkeep(ctx)
		}
	})
	return nil
}

// noteFailedRead marks the table as damaged if a file that it still has is gone or unreadable.
func (t *table) noteFailedRead(from []part, err error) {
	left := func(p part) bool {
		return !slices.ContainsFunc(t.log.Files(), func(f File) bool { return f.Path == p.Path })
	}
	if change.ClassOf(err) != change.Reload {
		t.warn("compaction", err)
	} else if !slices.ContainsFunc(from, left) {
		t.state.Damage = err.Error()
	}
}

// commitCompaction swaps the files, and carries over the rows that were deleted meanwhile.
func (t *table) commitCompaction(ctx context.Context, c *compaction) error {
	commit := Commit{Add: c.to, Rearranged: true, Delete: map[string]*roaring.Bitmap{}}
	live := t.log.Files()
	var before int64 // the rows that earlier parts gave to the new files
	for _, was := range c.from {
		i := slices.IndexFunc(live, func(f File) bool { return f.Path == was.Path })
		if i < 0 || !t.known || t.state.Damage != "" {
			t.store.discard(paths(c.to))
			return nil
		}
		now, err := t.part(ctx, live[i])
		if err != nil {
			return err
		}
		for rows := roaring.AndNot(now.dead, was.dead).Iterator(); rows.HasNext(); {
			row := rows.Next()
			commit.deleteAdded(before + int64(row) - int64(was.dead.Rank(row)))
		}
		commit.Remove = append(commit.Remove, now.File)
		before += was.Rows - was.Dead
	}
	return t.publish(ctx, commit, t.state)
}

// deleteAdded marks a row, counted across the added files, as deleted.
func (c *Commit) deleteAdded(row int64) {
	for _, f := range c.Add {
		if row < f.Rows {
			if c.Delete[f.Path] == nil {
				c.Delete[f.Path] = roaring.New()
			}
			c.Delete[f.Path].Add(uint32(row))
			return
		}
		row -= f.Rows
	}
}
