package lake

import (
	"context"
	"errors"

	"github.com/RoaringBitmap/roaring/v2"
	"gocloud.dev/gcerrors"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/lake/datafile"
	"github.com/tailrace/tailrace/internal/lake/keyindex"
)

// work is a table's uncommitted changes.
type work struct {
	*table
	schema *change.Schema
	// replaced is set if none of the committed files stays.
	replaced bool
	added    []datafile.Info
	// written holds the paths that are this work's to delete if it is abandoned.
	written []string
	mapped  int64

	// files holds every finished file by its number in the index, once that is in use.
	files map[uint32]File
	// dead holds the rows that this work deletes, by file number.
	dead places

	// New rows go to the appender until the index is in use, and then to the tail.
	appender *stager
	tail     tail
	readers  map[uint32]*openFile
	keys     []keyindex.Hash

	// overtaken is set if another writer has committed since the work began.
	overtaken bool
	failed    error
}

func (t *table) begin(ctx context.Context, s *change.Schema) error {
	if t.work != nil {
		return nil
	}
	if err := t.open(ctx); err != nil {
		return err
	}
	t.work = &work{table: t, schema: s, dead: places{}, readers: map[uint32]*openFile{}}
	return nil
}

// abandon drops the work. The index holds its changes, so that goes too.
func (t *table) abandon() {
	w := t.work
	if w == nil {
		return
	}
	w.closeReaders()
	if w.tail.file != nil {
		w.tail.file.abort()
	}
	if w.appender != nil {
		w.appender.Abort()
	}
	t.store.discard(w.written)
	if w.files != nil {
		t.dropIndex()
	}
	t.work = nil
}

func (w *work) replace(ctx context.Context, s *change.Schema, staged []connector.Staged) error {
	h, err := readHandles(staged)
	if err != nil {
		return err
	}
	for _, f := range h.Files {
		attrs, err := w.lake.Bucket.Attributes(ctx, w.store.dir+f.Path)
		if gcerrors.Code(err) == gcerrors.NotFound || err == nil && attrs.Size != f.Size {
			return change.Faultf(change.Reload, "the loaded file %s is missing or damaged", f.Path)
		} else if err != nil {
			return err
		}
	}
	t := w.table
	t.abandon()
	t.dropIndex()
	if err := t.begin(ctx, s); err != nil {
		t.work = &work{table: t, failed: err}
		return err
	}
	t.work.replaced, t.work.added, t.work.mapped = true, h.Files, h.Mapped
	return nil
}

// usable fails if the work cannot lead to a commit.
func (w *work) usable() error {
	switch {
	case w.failed != nil:
		return w.failed
	case w.overtaken:
		return connector.ErrConflict
	default:
		return nil
	}
}

// visible returns the committed files that the work builds on, and those that it has finished.
func (w *work) visible() []File {
	var files []File
	if !w.replaced {
		files = append(files, w.log.Files()...)
	}
	for _, info := range w.added {
		files = append(files, asFile(info))
	}
	return files
}

func asFile(info datafile.Info) File { return File{Path: info.Path, Size: info.Size, Rows: info.Rows} }

func (w *work) held() int {
	held := 1 << 20 * len(w.readers)
	if w.tail.rows != nil {
		held += 2*w.tail.rows.Size() + 16*len(w.tail.keys)
	}
	if w.tail.file != nil {
		held += w.tail.file.Held()
	}
	if w.appender != nil && w.appender.file != nil {
		held += w.appender.file.Held()
	}
	return held
}

// release finishes the open file, and lets go of the buffers.
func (w *work) release(ctx context.Context) error {
	w.closeReaders()
	w.keys = nil
	return errors.Join(w.finishAppending(), w.finishTail(ctx))
}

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
	c, err := w.plan(ctx)
	if err != nil {
		return err
	}
	next := state{Checkpoint: step.Next, Mapped: w.mapped}
	if !w.replaced {
		next.Mapped, next.Damage = next.Mapped+t.state.Mapped, t.state.Damage
	}
	// Another engine's commit that touched no file, such as a vacuum's, is no obstacle.
	for err = t.publish(ctx, c, next); errors.Is(err, connector.ErrConflict); err = t.publish(ctx, c, next) {
		if err := errors.Join(t.refresh(ctx), w.usable(), ctx.Err()); err != nil {
			return err
		}
		if t.state.Damage != next.Damage && !w.replaced {
			return change.Faultf(change.Reload, "%s", t.state.Damage)
		}
	}
	w.written = nil // even after an error, the commit may have landed
	if err != nil {
		return err
	}
	w.settleIndex(c)
	t.work = nil
	t.upkeep(ctx)
	return nil
}

// plan turns the work into a commit.
func (w *work) plan(ctx context.Context) (Commit, error) {
	c := Commit{Delete: map[string]*roaring.Bitmap{}}
	if err := w.release(ctx); err != nil {
		return c, err
	}
	gone := map[string]bool{}
	for number, dead := range w.dead {
		p, err := w.part(ctx, w.files[number])
		if err != nil {
			return c, err
		}
		p.dead = roaring.Or(p.dead, dead)
		allDead := int64(p.dead.GetCardinality()) == p.Rows
		// A vector needs the file's row count, which another engine may not have recorded.
		if !allDead && !w.lake.Rewrite && p.Rows >= 0 {
			p.dead.RunOptimize()
			c.Delete[p.Path] = p.dead
			continue
		}
		gone[p.Path] = true
		if !allDead {
			rest, err := w.store.rewrite(ctx, w.schema, []part{p})
			if err != nil {
				return c, err
			}
			c.Add, w.written = append(c.Add, rest...), append(w.written, paths(rest)...)
		}
	}
	for _, f := range w.log.Files() {
		if w.replaced || gone[f.Path] {
			c.Remove = append(c.Remove, f)
		}
	}
	for _, f := range w.added {
		if !gone[f.Path] {
			c.Add = append(c.Add, f)
		}
	}
	return c, nil
}
