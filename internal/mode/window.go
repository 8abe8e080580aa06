package mode

import (
	"cmp"
	"math/rand/v2"
	"slices"

	"github.com/zeebo/xxh3"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/spec"
)

// window holds the changes that wait for rows of the table, so that one reading serves them all.
type window struct {
	rows   *change.Batch
	events []event
	keys   []key
	index  map[xxh3.Uint128]int32
	moves  int

	buf   []byte
	lives [2]life
}

// event is a held change. from and to are its keys.
type event struct {
	stamp
	row, from, to int32
	// next is the following event in a chain, or none.
	next int32
}

const none = -1

// key is a held key, first seen in that row. Its other fields belong to a lookup.
type key struct {
	row   int32
	first int32
	// wanted is set until the key's row has come. tangled is set if a row moves from it or to it.
	wanted, tangled bool
}

var seed = rand.Uint64()

func (w *window) hash(b *change.Batch, i int, columns []int) xxh3.Uint128 {
	w.buf = b.AppendIdentity(w.buf[:0], i, columns)
	return xxh3.Hash128Seed(w.buf, seed)
}

// size returns the memory that the work takes, with what its lookup will.
func (w *work) size() int64 {
	if w.writer == nil {
		return 0
	}
	size := w.out.Size()
	if w.rows != nil {
		const eventBytes, keyBytes, lifeBytes = 56, 80, 256
		size += w.rows.Size() + eventBytes*len(w.events) + keyBytes*len(w.keys) + 2*lifeBytes*w.moves
	}
	return int64(size)
}

func (w *work) holds(b *change.Batch, i int) bool {
	if len(w.index) == 0 {
		return false
	}
	_, held := w.index[w.hash(b, i, w.Source.Key)]
	return held
}

func (w *work) hold(b *change.Batch, i int, s stamp) {
	if w.rows == nil {
		w.rows, w.index = change.NewBatch(w.Source), map[xxh3.Uint128]int32{}
	}
	first := firstRow(b, i)
	w.rows.AppendRange(b, first, i+1)
	e := event{stamp: s, row: int32(w.rows.Len() - 1)}
	e.to = w.keyOf(e.row)
	if e.from = e.to; first != i {
		e.from = w.keyOf(e.row - 1)
	}
	if e.from != e.to {
		w.moves++
	}
	w.events = append(w.events, e)
}

func (w *work) keyOf(row int32) int32 {
	h := w.hash(w.rows, int(row), w.Source.Key)
	k, known := w.index[h]
	if !known {
		k, w.keys = int32(len(w.keys)), append(w.keys, key{row: row})
		w.index[h] = k
	}
	return k
}

// shed frees the window. In history, a transaction that may go on stays if it is
// the smaller part, so that its changes to a row still make one version.
func (w *work) shed() error {
	n := len(w.events)
	for w.Mode == spec.History && n > 0 && w.events[n-1].time == w.current.time {
		n--
	}
	if n == 0 || 2*n < len(w.events) {
		n = len(w.events)
	}
	err := cmp.Or(w.resolve(n), w.flush())
	w.out = change.NewBatch(w.physical)
	return err
}

// resolve records the first n held changes, and starts a new window with the rest.
func (w *work) resolve(n int) error {
	if n == 0 {
		return nil
	}
	keyed, walk := len(w.Source.Key) > 0, w.walkKeyless
	if keyed {
		walk = w.walk
	}
	err := walk(w.events[:n])
	rows, rest := w.rows, w.events[n:]
	w.window = window{}
	for _, e := range rest {
		if keyed {
			w.hold(rows, int(e.row), e.stamp)
		} else {
			err = cmp.Or(err, w.holdKeyless(rows, int(e.row), e.stamp))
		}
	}
	return err
}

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
