package mode

import (
	"slices"

	"github.com/tailrace/tailrace/internal/change"
)

// walk looks up the keys of events, and records those. The changes of a key that
// stands alone are walked as its row comes, which is then dropped. Where rows
// move between keys, the old rows are kept until all have come.
func (w *work) walk(events []event) error {
	keys := w.chain(events)
	kept, keptKeys, keptBytes := change.NewBatch(w.physical), []int32{}, int64(0)
	limit := w.txn.Memory / 4
	err := w.find(keys, func(k int32, r row) error {
		if !w.keys[k].tangled {
			return w.walkKey(events, k, w.resume(r))
		}
		// Once they are too many, the rest are only measured.
		before := kept.Size()
		kept.AppendRange(r.stored, r.i, r.i+1)
		keptBytes += int64(kept.Size() - before)
		if keptKeys = append(keptKeys, k); keptBytes > limit && len(events) > 1 {
			kept.Truncate(0)
		}
		return nil
	})
	for _, k := range keys {
		if held := &w.keys[k]; err == nil && held.wanted && !held.tangled {
			err = w.walkKey(events, k, life{})
		}
		w.keys[k].wanted = false
	}
	if err != nil {
		return err
	}
	var tangled []event
	for _, e := range events {
		if w.keys[e.to].tangled {
			tangled = append(tangled, e)
		}
	}
	if kept.Len() == len(keptKeys) {
		return w.walkTangled(tangled, kept, keptKeys)
	}
	for part := range slices.Chunk(tangled, max(1, len(tangled)/int(1+2*keptBytes/max(1, limit)))) {
		if err := w.walk(part); err != nil {
			return err
		}
	}
	return nil
}

// chain links the events of each key in order, and returns the keys.
func (w *work) chain(events []event) (keys []int32) {
	for i := len(events) - 1; i >= 0; i-- {
		e := &events[i]
		for _, k := range [...]int32{e.from, e.to} {
			held := &w.keys[k]
			if !held.wanted {
				*held, keys = key{row: held.row, first: none, wanted: true}, append(keys, k)
			}
			held.tangled = held.tangled || e.from != e.to
		}
		e.next, w.keys[e.to].first = w.keys[e.to].first, int32(i)
	}
	slices.Reverse(keys)
	return keys
}

// find passes on the latest physical row of each key that has one.
func (w *work) find(keys []int32, found func(int32, row) error) error {
	finder, err := w.finder()
	if err != nil {
		return err
	}
	b := change.NewBatch(w.physical)
	b.Ops = slices.Repeat([]change.Op{change.Delete}, len(keys))
	for _, c := range w.Source.Key {
		for _, k := range keys {
			cell{&w.rows.Columns[c], int(w.keys[k].row)}.appendTo(&b.Columns[w.Values[c]])
		}
	}
	padNull(b)
	return finder.Find(w.ctx, b, func(stored *change.Batch) error {
		view := w.view(stored)
		for i := range stored.Len() {
			if k, held := w.index[w.hash(view, i, w.Source.Key)]; held && w.keys[k].wanted {
				w.keys[k].wanted = false
				if err := found(k, row{b: view, i: i, stored: stored}); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

// padNull fills the empty columns of b with NULLs. They share their memory, so b is only for reading.
func padNull(b *change.Batch) {
	nulls, ends, zeros := slices.Repeat([]change.State{change.Null}, b.Len()), make([]uint32, b.Len()), []byte{}
	for c := range b.Columns {
		if v := &b.Columns[c]; len(v.States) == 0 {
			if len(zeros) < v.Width*b.Len() {
				zeros = make([]byte, v.Width*b.Len())
			}
			if v.States, v.Data = nulls, zeros[:v.Width*b.Len()]; v.Width == 0 {
				v.Ends = ends
			}
		}
	}
}

func (w *work) walkKey(events []event, k int32, start life) error {
	l := &w.lives[0]
	*l = start
	for i := w.keys[k].first; i != none; i = events[i].next {
		if err := w.apply(w.rows, int(events[i].row), events[i].stamp, l, l); err != nil {
			return err
		}
	}
	w.finish(l)
	return w.err
}

func (w *work) walkTangled(events []event, kept *change.Batch, keptKeys []int32) error {
	lives, view := map[int32]*life{}, w.view(kept)
	for i, k := range keptKeys {
		lives[k] = new(w.resume(row{b: view, i: i, stored: kept}))
	}
	for _, e := range events {
		for _, k := range [...]int32{e.from, e.to} {
			if lives[k] == nil {
				lives[k] = new(life)
			}
		}
		if err := w.apply(w.rows, int(e.row), e.stamp, lives[e.from], lives[e.to]); err != nil {
			return err
		}
	}
	for _, l := range lives {
		w.finish(l)
	}
	return w.err
}
