package lake

import (
	"bytes"
	"context"
	"maps"
	"runtime"
	"slices"
	"sync"

	"github.com/RoaringBitmap/roaring/v2"
	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/lake/keyindex"
)

// places is a set of rows, by file number.
type places map[uint32]*roaring.Bitmap

func (s places) add(p keyindex.Place) {
	if s[p.File] == nil {
		s[p.File] = roaring.New()
	}
	s[p.File].Add(p.Row)
}

func (s places) has(p keyindex.Place) bool { return s[p.File] != nil && s[p.File].Contains(p.Row) }

// Find implements connector.Finder. It reads the rows in the order of their places.
func (x *txn) Find(ctx context.Context, keys *change.Batch, emit connector.Emit) error {
	var files store
	wanted := map[File]*roaring.Bitmap{}
	err := x.on(ctx, keys.Schema, func(w *work) error {
		found, err := w.locate(ctx, keys)
		for number, rows := range found {
			wanted[w.files[number]] = rows
		}
		files = w.store
		return err
	})
	if err != nil {
		return err
	}
	// Finished files do not change, so emit is free to write meanwhile. Most of
	// the work is decoding pages, which several files do at once.
	var turn sync.Mutex
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(min(4, runtime.GOMAXPROCS(0)))
	for f, rows := range wanted {
		group.Go(func() error {
			return files.pick(ctx, keys.Schema, f, rows, keys.Schema.All(), func(b *change.Batch) error {
				turn.Lock()
				defer turn.Unlock()
				if ctx.Err() != nil {
					return ctx.Err()
				}
				return emit(b)
			})
		})
	}
	return group.Wait()
}

// Scan implements connector.Finder.
func (x *txn) Scan(ctx context.Context, s *change.Schema, emit connector.Emit) error {
	var files store
	var parts []part
	err := x.on(ctx, s, func(w *work) (err error) {
		if err = w.release(ctx); err == nil {
			parts, err = w.current(ctx, w.visible())
		}
		files = w.store
		return err
	})
	if err != nil {
		return err
	}
	return files.scanLive(ctx, s, parts, emit)
}

// current returns finished files with all their deleted rows, this work's included.
func (w *work) current(ctx context.Context, files []File) ([]part, error) {
	dead := make(map[string]*roaring.Bitmap, len(w.dead))
	for number, rows := range w.dead {
		dead[w.files[number].Path] = rows
	}
	parts, err := w.parts(ctx, files)
	for i, p := range parts {
		if rows := dead[p.Path]; rows != nil {
			parts[i].dead = roaring.Or(p.dead, rows)
		}
	}
	return parts, err
}

// locate returns the places of the rows with those keys, all in finished files.
func (w *work) locate(ctx context.Context, keys *change.Batch) (places, error) {
	if err := w.adopt(ctx, keys.Schema); err != nil {
		return nil, err
	} else if err := w.useIndex(ctx); err != nil {
		return nil, err
	}
	w.keys = hashKeys(w.keys[:0], w.index, keys)
	if err := w.keepLatest(ctx, func(int) bool { return true }); err != nil {
		return nil, err
	}
	for {
		found := places{}
		for _, key := range w.keys {
			if p, _ := w.index.Peek(key); p.File != 0 {
				found.add(p)
			}
		}
		if found[w.tail.number] == nil {
			return found, nil
		} else if err := w.finishTail(ctx); err != nil {
			return nil, err
		}
	}
}

// keepLatest leaves the chosen of w.keys with one place each: that of their
// greatest version. An index that was built from files has all the versions,
// and sorts them out only for the keys that are used.
func (w *work) keepLatest(ctx context.Context, chosen func(row int) bool) error {
	if !w.schema.Versioned {
		return nil
	}
	type candidate struct {
		place   keyindex.Place
		version []byte
	}
	latest, rivals := map[keyindex.Hash]candidate{}, places{}
	for row, key := range w.keys {
		if _, several := w.index.Peek(key); several && chosen(row) {
			// None is in the tail, as writing a key leaves it one place.
			for p, ok := w.index.Take(key); ok; p, ok = w.index.Take(key) {
				rivals.add(p)
			}
		}
	}
	column := w.schema.Key[len(w.schema.Key)-1]
	var keys []keyindex.Hash
	for _, number := range slices.Sorted(maps.Keys(rivals)) {
		rows := rivals[number].Iterator()
		err := w.store.pick(ctx, w.schema, w.files[number], rivals[number], w.schema.Key, func(b *change.Batch) error {
			keys = hashKeys(keys[:0], w.index, b)
			for row, key := range keys {
				place, version := keyindex.Place{File: number, Row: rows.Next()}, b.Columns[column].Cell(row)
				if best, ok := latest[key]; !ok || later(version, best.version, b.Columns[column].Width) {
					latest[key] = candidate{place, append(best.version[:0], version...)}
				}
			}
			return nil
		})
		if err != nil {
			w.failed = err // the index now lacks those keys
			return err
		}
	}
	for key, best := range latest {
		w.index.Put(key, best.place)
	}
	return nil
}

func later(a, b []byte, width int) bool {
	if width == 0 {
		return bytes.Compare(a, b) > 0
	}
	return change.Int(a) > change.Int(b)
}
