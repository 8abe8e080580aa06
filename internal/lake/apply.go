package lake

import (
	"context"
	"slices"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/lake/keyindex"
)

// write applies a batch: each change marks the old row dead, and adds the new one to the tail.
func (w *work) write(ctx context.Context, b *change.Batch) error {
	b, mapped, err := mapInfinities(b)
	if err != nil {
		return err
	} else if err := w.adopt(ctx, b.Schema); err != nil {
		return err
	}
	w.mapped += mapped
	keyed, versioned := len(b.Schema.Key) > 0, b.Schema.Versioned
	if w.files == nil && (versioned || !keyed) && !slices.ContainsFunc(b.Ops, func(op change.Op) bool { return op != change.Insert }) {
		// Rows that replace none need no index, and a table that only grows never gets one.
		if w.appender == nil {
			w.appender = &stager{store: w.store, schema: w.schema}
		}
		return w.appender.write(ctx, b)
	}
	if err := w.useIndex(ctx); err != nil {
		return err
	}
	w.keys = hashKeys(w.keys[:0], w.index, b)
	if err := w.index.Prepare(w.keys); err != nil {
		return err
	}
	if err := w.keepLatest(ctx, func(row int) bool { return b.Ops[row] == change.Update }); err != nil {
		return err
	}
	w.startTail()
	partial := b.AnyUnchanged()

	var old keyindex.Place // of the row that the next Update replaces; its File is 0 for none
	whole := 0             // rows from here on are placed in the tail, and not copied to it yet
	for row, op := range b.Ops {
		key := w.keys[row]
		if op == change.Delete || op == change.Before {
			w.tail.rows.AppendRange(b, whole, row)
			whole = row + 1
			old = w.kill(key, keyed)
			continue
		}
		if versioned && op == change.Insert {
			for more := true; more; { // the earlier versions leave the index, and stay in the table
				_, more = w.index.Take(key)
			}
		} else if keyed {
			if own := w.kill(key, true); row == 0 || b.Ops[row-1] != change.Before {
				old = own
			}
		}
		if !partial || !b.HasUnchanged(row) {
			w.place(key)
			continue
		}
		w.tail.rows.AppendRange(b, whole, row)
		whole = row + 1
		if err := w.appendFilled(ctx, b, row, old); err != nil {
			return err
		}
	}
	w.tail.rows.AppendRange(b, whole, b.Len())
	return w.drainTail(ctx)
}

// adopt readies the work for rows of s.
func (w *work) adopt(ctx context.Context, s *change.Schema) error {
	if err := w.usable(); err != nil {
		return err
	} else if w.state.Damage != "" && !w.replaced {
		return change.Faultf(change.Reload, "%s", w.state.Damage)
	} else if s.SameShape(w.schema) {
		return nil
	}
	err := w.release(ctx)
	w.schema = s
	return err
}

func (w *work) finishAppending(ctx context.Context) error {
	a := w.appender
	if a == nil {
		return nil
	}
	err := a.finishFile(ctx)
	w.appender, w.added, w.written = nil, append(w.added, a.Files...), append(w.written, paths(a.Files)...)
	return err
}

// kill marks one row with a key as dead, or all of them, and returns its place.
func (w *work) kill(key keyindex.Hash, all bool) keyindex.Place {
	var last keyindex.Place
	for {
		p, ok := w.index.Take(key)
		if !ok {
			return last
		}
		w.dead.add(p)
		if last = p; !all {
			return last
		}
	}
}

// appendFilled adds a row to the tail, with its Unchanged cells read from the old row.
func (w *work) appendFilled(ctx context.Context, b *change.Batch, row int, old keyindex.Place) error {
	if old.File == 0 {
		return change.Faultf(change.Reload, "%s was updated, and the copy lacks the values that it kept", b.DescribeRow(row))
	}
	t := &w.tail
	if old.File == t.number && old.Row < t.first {
		// The old row is in a file that cannot be read before it is finished.
		if err := w.closeTail(ctx); err != nil {
			return err
		}
		w.startTail()
	}
	w.place(w.keys[row])
	for c := range b.Columns {
		out := &t.rows.Columns[c]
		switch {
		case b.Columns[c].States[row] != change.Unchanged:
			out.AppendRange(&b.Columns[c], row, row+1)
		case old.File == t.number:
			out.AppendRange(out, int(old.Row-t.first), int(old.Row-t.first)+1)
		default:
			file, err := w.reader(ctx, old.File)
			if err != nil {
				return err
			}
			if err := file.explain(file.AppendCell(out, int64(old.Row), c)); err != nil {
				return err
			}
		}
	}
	t.rows.Ops = append(t.rows.Ops, change.Update)
	// What was filled in is of any size, so the tail cannot wait for the batch's end.
	return w.drainTail(ctx)
}

// reader returns a finished file, open for reading single cells.
func (w *work) reader(ctx context.Context, number uint32) (*openFile, error) {
	if file := w.readers[number]; file != nil {
		file.ctx = ctx
		return file, nil
	}
	if len(w.readers) >= 32 {
		for other, file := range w.readers {
			file.Close()
			delete(w.readers, other)
			break
		}
	}
	file, err := w.store.open(ctx, w.schema, w.files[number], 32<<10)
	if err == nil {
		w.readers[number] = file
	}
	return file, err
}

func (w *work) closeReaders() {
	for _, file := range w.readers {
		file.Close()
	}
	clear(w.readers)
}
