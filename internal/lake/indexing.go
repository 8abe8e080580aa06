package lake

import (
	"context"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/lake/keyindex"
)

// useIndex brings the key index in line with the files that the work builds on.
// It reads the keys of files that the index lacks, whether they come from a
// load, a compaction or another engine, or the whole cache was lost.
func (w *work) useIndex(ctx context.Context) error {
	if w.files != nil {
		return nil
	} else if err := w.finishAppending(ctx); err != nil {
		return err
	}
	files := w.visible()
	missing := make(map[string]File, len(files))
	for _, f := range files {
		missing[f.Path] = f
	}
	if w.index == nil {
		w.index = keyindex.Open(w.cache)
	}
	rows := int(liveRows(files))
	if w.index != nil && !w.indexFits(missing, rows) {
		w.dropIndex()
	}
	if w.index == nil {
		index, err := keyindex.New(w.cache, rows)
		if err != nil {
			return err
		}
		w.index = index
	}
	w.files = make(map[uint32]File, len(files))
	for number, known := range w.index.Files {
		if f, live := missing[known.Path]; live {
			w.files[number] = f
			delete(missing, f.Path)
		} else {
			delete(w.index.Files, number)
		}
	}
	for _, f := range missing {
		if err := w.indexFile(ctx, f); err != nil {
			return err
		}
	}
	return nil
}

// indexFits reports whether the index knows of every deletion in the files that
// it has, and is not mostly taken up by files that are gone.
func (t *table) indexFits(live map[string]File, rows int) bool {
	for _, known := range t.index.Files {
		if f, ok := live[known.Path]; ok && f.Vector != known.Vector {
			return false
		}
	}
	return t.index.Len() <= 2*rows+4096
}

func (w *work) indexFile(ctx context.Context, f File) error {
	p, err := w.part(ctx, f)
	if err != nil {
		return err
	}
	number := w.index.AddFile(keyindex.File{Path: f.Path, Vector: f.Vector})
	w.files[number] = f
	return w.store.scan(ctx, w.schema, f, indexed(w.schema), func(first uint32, b *change.Batch) error {
		w.keys = hashKeys(w.keys[:0], w.index, b)
		// Slots that are fetched together must stay in the processor's cache until they are used.
		const step = 512
		for i, key := range w.keys {
			if i%step == 0 {
				if err := w.index.Prepare(w.keys[i:min(i+step, len(w.keys))]); err != nil {
					return err
				}
			}
			if row := first + uint32(i); f.Dead == 0 || !p.dead.Contains(row) {
				w.index.Put(key, keyindex.Place{File: number, Row: row})
			}
		}
		return nil
	})
}

// indexed returns the columns that the index is keyed by. A key's versions share an entry.
func indexed(s *change.Schema) []int {
	if s.Versioned {
		return s.Key[:len(s.Key)-1]
	}
	return s.Identity()
}

func hashKeys(dst []keyindex.Hash, index *keyindex.Index, b *change.Batch) []keyindex.Hash {
	identity := indexed(b.Schema)
	key := make([]byte, 0, 64)
	for row := range b.Len() {
		key = b.AppendIdentity(key[:0], row, identity)
		dst = append(dst, index.Hash(key))
	}
	return dst
}

// settleIndex notes the vectors that the commit gave to the work's deletions.
func (w *work) settleIndex(c Commit) {
	if w.files == nil {
		return
	}
	vectors := make(map[string]string, len(c.Delete))
	for _, f := range w.log.Files() {
		if c.Delete[f.Path] != nil {
			vectors[f.Path] = f.Vector
		}
	}
	for number := range w.dead {
		path := w.files[number].Path
		if vector, live := vectors[path]; live {
			w.index.Files[number] = keyindex.File{Path: path, Vector: vector}
		} else {
			delete(w.index.Files, number)
		}
	}
}

func (t *table) dropIndex() {
	if t.index != nil {
		t.index.Drop()
		t.index = nil
	}
}
