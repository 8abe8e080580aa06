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
	if len(w.Source.Key) > 0 {
		e.to = w.keyOf(e.row)
		if e.from = e.to; first != i {
			e.from = w.keyOf(e.row - 1)
		}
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

// shed makes room in the window. In history, a transaction that may go on stays
// if it is the smaller part, so that its changes to a row still make one version.
func (w *work) shed() error {
	n := len(w.events)
	for w.Mode == spec.History && n > 0 && w.events[n-1].time == w.current.time {
		n--
	}
	if n == 0 || 2*n < len(w.events) {
		n = len(w.events)
	}
	enough, err := w.shedNewKeys(n)
	if !enough {
		err = w.resolve(n)
	}
	err = cmp.Or(err, w.flush())
	w.out = change.NewBatch(w.physical)
	return err
}

// shedNewKeys records, of the first n changes, those to keys that begin with an
// Insert, if they are many. Such keys seldom have a row to be read, so the
// reading of the table is put off until the window is full of those that do.
func (w *work) shedNewKeys(n int) (enough bool, err error) {
	if len(w.keys) == 0 {
		return false, nil
	}
	var fresh []event
	rest, waits := make([]int32, 0, len(w.events)), make([]bool, len(w.keys))
	for i, e := range w.events {
		if i < n && e.from == e.to && !waits[e.to] && w.rows.Ops[w.keys[e.to].row] == change.Insert {
			fresh = append(fresh, e)
		} else {
			rest, waits[e.from], waits[e.to] = append(rest, int32(i)), true, true
		}
	}
	if 8*len(fresh) < len(w.events) {
		return false, nil
	} else if err := w.walk(fresh); err != nil {
		return true, err
	}
	// The rest move up within the same memory, where none lands beyond its old place.
	rows, events := *w.rows, w.events
	rows.Columns = slices.Clone(rows.Columns)
	w.rows.Truncate(0)
	clear(w.index)
	w.events, w.keys, w.moves = w.events[:0], w.keys[:0], 0
	for _, i := range rest {
		w.hold(&rows, int(events[i].row), events[i].stamp)
	}
	if len(rest) < len(events)/8 { // too few for that memory
		w.rehold(w.events)
	}
	return true, nil
}

// resolve records the first n held changes, and starts a new window with the rest.
func (w *work) resolve(n int) error {
	if n == 0 {
		return nil
	}
	walk := w.walkKeyless
	if len(w.Source.Key) > 0 {
		walk = w.walk
	}
	err := walk(w.events[:n])
	w.rehold(w.events[n:])
	return err
}

// rehold starts a new window with some changes of this one.
func (w *work) rehold(events []event) {
	rows := w.rows
	w.window = window{}
	for _, e := range events {
		w.hold(rows, int(e.row), e.stamp)
	}
}
