package lake

import (
	"context"

	"github.com/RoaringBitmap/roaring/v2"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/lake/datafile"
	"github.com/tailrace/tailrace/internal/lake/keyindex"
)

// tailBytes is how much of the newest rows stays in memory, where a row that
// changes again is dropped before it is ever written.
const tailBytes = 2 << 20

// tail is the file that new rows go to: a part already encoded, then rows in memory.
type tail struct {
	// number is the file's in the index, or 0 before the first row.
	number uint32
	path   string
	file   *datafile.Writer
	// first is the position of the first row in memory.
	first uint32
	rows  *change.Batch
	// keys has an entry for each row that has been given a position from first on.
	keys  []keyindex.Hash
	spare *change.Batch
}

func (w *work) startTail() {
	if t := &w.tail; t.number == 0 {
		t.path, t.rows = newPath(), change.NewBatch(w.schema)
		t.number = w.index.AddFile(keyindex.File{Path: t.path})
	}
}

// place gives a key the next position.
func (w *work) place(key keyindex.Hash) {
	t := &w.tail
	w.index.Put(key, keyindex.Place{File: t.number, Row: t.first + uint32(len(t.keys))})
	t.keys = append(t.keys, key)
}

// drainTail bounds the rows in memory.
func (w *work) drainTail(ctx context.Context) error {
	t := &w.tail
	if t.rows.Size() < tailBytes {
		return nil
	}
	if w.fold(); t.rows.Size() < tailBytes/2 {
		return nil
	}
	if w.spill(); !w.lake.full(t.file) {
		return nil
	}
	err := w.finishTail(ctx)
	w.startTail()
	return err
}

// fold drops the rows in memory that are dead, and moves the others up. Rows
// with no key are left to a vector, as equal ones cannot be told apart in the index.
func (w *work) fold() {
	t := &w.tail
	dead := w.dead[t.number]
	if dead == nil || dead.IsEmpty() || dead.Maximum() < t.first || len(w.schema.Key) == 0 {
		return
	}
	if t.spare == nil {
		t.spare = new(change.Batch)
	}
	t.spare.Reshape(w.schema)
	appendLive(t.spare, t.rows, t.first, dead)
	t.rows, t.spare = t.spare, t.rows

	keys := t.keys
	t.keys = t.keys[:0]
	for i, key := range keys {
		switch {
		case dead.Contains(t.first + uint32(i)):
		case len(t.keys) == i:
			t.keys = t.keys[:i+1]
		default:
			w.index.Take(key)
			w.place(key)
		}
	}
	dead.RemoveRange(uint64(t.first), roaring.MaxRange)
	if dead.IsEmpty() {
		delete(w.dead, t.number)
	}
}

// spill encodes the rows in memory.
func (w *work) spill() {
	t := &w.tail
	if t.rows.Len() == 0 {
		return
	} else if t.file == nil {
		t.file = w.store.newWriter(w.schema)
	}
	t.file.Write(t.rows)
	t.first, t.keys = t.first+uint32(t.rows.Len()), t.keys[:0]
	t.rows.Reshape(w.schema)
}

// finishTail makes the tail a finished file. Its rows keep their places, unless they are folded.
func (w *work) finishTail(ctx context.Context) error {
	if w.tail.number == 0 {
		return nil
	}
	w.fold()
	return w.closeTail(ctx)
}

// closeTail is finishTail without folding, so that a dead row can still be read.
func (w *work) closeTail(ctx context.Context) error {
	w.spill()
	t := w.tail
	w.tail = tail{}
	if t.file == nil {
		delete(w.index.Files, t.number)
		return nil
	}
	w.written = append(w.written, t.path)
	info, err := w.store.put(ctx, t.path, t.file)
	w.added, w.files[t.number] = append(w.added, info), asFile(info)
	return err
}
