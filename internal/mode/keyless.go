package mode

import (
	"github.com/zeebo/xxh3"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/spec"
)

// holdKeyless holds a change to a table with no key, with its Unchanged cells filled.
func (w *work) holdKeyless(b *change.Batch, i int, s stamp) error {
	first := firstRow(b, i)
	old := row{b: b, i: first}
	r, err := row{b: b, i: i}.filled(old)
	if err != nil || w.Mode == spec.History && first != i && r.equal(old) {
		return err
	}
	if w.rows == nil {
		w.rows = change.NewBatch(w.Source)
	}
	w.rows.AppendRange(b, first, i)
	for c := range b.Columns {
		r.cell(c).appendTo(&w.rows.Columns[c])
	}
	w.rows.Ops = append(w.rows.Ops, b.Ops[i])
	w.events = append(w.events, event{stamp: s, row: int32(w.rows.Len() - 1)})
	return nil
}

// stacks holds events by the row that they add or remove.
type stacks struct {
	events []event
	top    map[xxh3.Uint128]int32
	next   []int32
}

func newStacks(events []event) *stacks {
	return &stacks{events, map[xxh3.Uint128]int32{}, make([]int32, len(events))}
}

func (s *stacks) push(h xxh3.Uint128, i int) {
	if below, ok := s.top[h]; ok {
		s.next[i] = below
	} else {
		s.next[i] = none
	}
	s.top[h] = int32(i)
}

func (s *stacks) pop(h xxh3.Uint128) *event {
	i, ok := s.top[h]
	if !ok {
		return nil
	} else if s.top[h] = s.next[i]; s.next[i] == none {
		delete(s.top, h)
	}
	return &s.events[i]
}

// walkKeyless records changes to a table with no key. Each ends one live copy of
// its old row: one that these events added, or else one that a scan finds.
func (w *work) walkKeyless(events []event) error {
	asStored, err := w.txn.AsStored(w.rows)
	if err != nil {
		return err
	}
	born, gone, all := newStacks(events), newStacks(events), w.Source.All()
	for i, e := range events {
		o := w.rows.Ops[e.row]
		if o != change.Insert {
			h := w.hash(asStored, firstRow(w.rows, int(e.row)), all)
			if birth := born.pop(h); birth == nil {
				gone.push(h, i)
			} else if w.outlives(&e) {
				w.recordKeyless(birth, &e)
			}
		}
		if o != change.Delete {
			born.push(w.hash(asStored, int(e.row), all), i)
		}
	}
	if len(gone.top) > 0 {
		err := w.sweep(func(r row) (stamp, bool, bool) {
			if e := gone.pop(w.hash(r.b, r.i, all)); e != nil {
				return e.stamp, true, w.outlives(e)
			}
			return stamp{}, false, false
		})
		if err != nil {
			return err
		}
	}
	if len(gone.top) > 0 && w.Loaded {
		return change.Faultf(change.Reload, "a row was changed that the copy lacks")
	}
	for h := range gone.top {
		for e := gone.pop(h); e != nil; e = gone.pop(h) {
			if w.outlives(e) {
				w.recordKeyless(nil, e)
			}
		}
	}
	for h := range born.top {
		for e := born.pop(h); e != nil; e = born.pop(h) {
			w.recordKeyless(e, nil)
		}
	}
	return w.err
}

// outlives reports whether the table keeps the row that e removes. In soft-delete an update replaces it.
func (w *work) outlives(e *event) bool {
	return w.Mode == spec.History || w.rows.Ops[e.row] == change.Delete
}

// recordKeyless writes the row that one event added and another removed. Either may be nil.
func (w *work) recordKeyless(birth, death *event) {
	l := &w.lives[0]
	*l = life{}
	if birth != nil {
		o := inserted
		if w.rows.Ops[birth.row] == change.Update {
			o = updated
		}
		w.put(l, o, birth.stamp, row{b: w.rows, i: int(birth.row)}, row{})
	}
	if death != nil {
		w.remove(l, death.stamp, row{b: w.rows, i: int(death.row)}, row{})
	}
	w.finish(l)
}
