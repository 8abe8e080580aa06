package mode

import (
	"cmp"
	"context"
	"crypto/rand"
	"maps"
	"slices"
	"strings"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/compare"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/spec"
)

// chunk is a part of a load. That of a first load goes straight to the inner
// target. That of a reload waits in a spool, to be compared with the table. Either
// is known only to this process, since such loads are never resumed.
type chunk struct {
	target *target
	table  *table
	// load is nil until a row has come.
	load *change.Txn

	spool *compare.Spool

	inner  connector.Stager
	own    *writer
	staged connector.Staged

	finished bool
}

const handlePrefix = "mode:"

// Stage implements connector.Target.
func (t *target) Stage(ctx context.Context, s *change.Schema) (connector.Stager, error) {
	c := &chunk{target: t, table: t.table(s.Name)}
	base, err := t.base(ctx, s.Name)
	if err != nil {
		return nil, err
	} else if c.table.settings.Mode == spec.Merge {
		return t.Target.Stage(ctx, s)
	}
	anew, err := t.startsAnew(base, s)
	if err != nil {
		return nil, err
	} else if !anew {
		c.spool = compare.NewSpool(s, compare.Scratch{Dir: t.Scratch, Memory: connector.BatchBytes / 2})
		return c, nil
	}
	c.own = newWriter(newLayout(c.table.settings, s), nil)
	if c.inner, err = t.Target.Stage(ctx, c.own.physical); err != nil {
		return nil, err
	}
	return c, nil
}

// startsAnew reports whether a load of s has no past to keep.
func (t *target) startsAnew(base *stored, s *change.Schema) (bool, error) {
	settings := t.table(s.Name).settings
	if base.layout == nil || base.Clock == 0 || base.Mode != settings.Mode {
		return true, nil
	} else if settings.Mode != spec.SoftDelete || len(s.Key) == 0 || !base.reshape(settings, s).rekeyed {
		return false, nil
	} else if t.OtherMode == Reload {
		return true, nil
	}
	return false, change.Faultf(change.StopTable, "its key has changed, and its deleted rows may not be unique under the new one").
		WithFix("save the deleted rows if you need them, then run with --change, which loads the table without them")
}

func (c *chunk) Write(ctx context.Context, b *change.Batch) error {
	if b.Len() == 0 {
		return nil
	} else if len(b.Origins) == 0 {
		return errNoOrigins
	} else if c.load == nil {
		c.load = new(b.Origins[0].Txn)
	}
	if c.spool != nil {
		b, err := c.target.AsStored(b)
		if err != nil {
			return err
		}
		return c.spool.Add(b)
	}
	w, rows := c.own, int64(b.Len())
	w.out.Truncate(0)
	s := stamp{time: c.load.Time.UnixMicro(), seq: c.table.loadSeq.Add(rows) - rows, tx: cmp.Or(c.load.ID, c.load.At.At)}
	for range rows {
		if s.seq++; w.Mode == spec.History {
			w.number(spec.ValidFrom, s.time)
		} else if w.Mode != spec.Append {
			w.mark(loaded, s)
		}
	}
	// The source's columns come first, and are not copied.
	physical := &change.Batch{Schema: w.physical, Ops: b.Ops, Origins: b.Origins}
	physical.Columns = append(append(physical.Columns, b.Columns...), w.out.Columns[len(b.Columns):]...)
	padNull(physical)
	return c.inner.Write(ctx, physical)
}

func (c *chunk) Finish(ctx context.Context) (_ connector.Staged, err error) {
	if c.inner != nil {
		if c.staged, err = c.inner.Finish(ctx); err != nil {
			return "", err
		}
		c.own = nil
	}
	handle := connector.Staged(handlePrefix + rand.Text())
	c.table.mu.Lock()
	defer c.table.mu.Unlock()
	// Nothing will ask for the chunks of an earlier load.
	maps.DeleteFunc(c.table.chunks, func(_ connector.Staged, other *chunk) bool {
		stale := c.load != nil && other.load != nil && other.load.Time.Before(c.load.Time)
		if stale {
			other.close()
		}
		return stale
	})
	c.table.chunks[handle], c.finished = c, true
	return handle, nil
}

func (c *chunk) Abort() {
	if c.inner != nil {
		c.inner.Abort()
	}
	if !c.finished {
		c.close()
	}
}

func (c *chunk) close() {
	if c.spool != nil {
		c.spool.Close()
	}
}

// take removes chunks from the table, and returns those that it had.
func (t *table) take(staged []connector.Staged) (chunks []*chunk) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, handle := range staged {
		if c := t.chunks[handle]; c != nil {
			chunks = append(chunks, c)
			delete(t.chunks, handle)
		}
	}
	return chunks
}

// Discard implements connector.Target.
func (t *target) Discard(ctx context.Context, name change.Name, staged []connector.Staged) error {
	inner := slices.DeleteFunc(slices.Clone(staged), func(s connector.Staged) bool { return strings.HasPrefix(string(s), handlePrefix) })
	for _, c := range t.table(name).take(staged) {
		if c.close(); c.inner != nil {
			inner = append(inner, c.staged)
		}
	}
	if len(inner) == 0 {
		return nil
	}
	return t.Target.Discard(ctx, name, inner)
}
