package relational

import (
	"github.com/tailrace/tailrace/internal/change"
)

// window folds a table's changes into one net change for each key.
type window struct {
	// rows holds the changes as they came. The entries point into it.
	rows    *change.Batch
	entries []entry
	index   map[string]int32
	// emptied is set if the table's stored rows go before the entries are applied.
	emptied bool
	key     []byte
}

const none = -1

// entry is the net change of a key, or in a table with no key, of a whole row.
type entry struct {
	// key is a row that has the key, and row the one that it ends with, or none.
	key, row int32
	// cells names, for each column, the row that has its value, where those differ.
	cells []int32
	// base is the entry whose stored row fills the Unchanged cells, or none.
	base int32
	// copies is the net number of rows added to a table with no key.
	copies int32
	// stored tells whether the table has the key: a guess, until it is looked up.
	stored bool
}

// entryBytes is about what an entry costs, with its place in the index.
const entryBytes = 128

func (w *window) pending() bool { return w.emptied || len(w.entries) > 0 }

func (w *window) clear() {
	if w.rows != nil {
		w.rows.Truncate(0)
	}
	clear(w.index)
	w.entries, w.emptied = w.entries[:0], false
}

// extend gives the rows so far the further columns of s.
func (w *window) extend(s *change.Schema) {
	wider := change.NewBatch(s)
	if w.rows == nil {
		w.rows, w.index = wider, map[string]int32{}
		return
	}
	wider.Ops = w.rows.Ops
	copy(wider.Columns, w.rows.Columns)
	w.rows = wider
	w.pad()
}

func (w *window) pad() {
	for c := range w.rows.Columns {
		for v := &w.rows.Columns[c]; len(v.States) < w.rows.Len(); {
			v.AppendEmpty(change.Null)
		}
	}
}

// add folds in a batch, which may have fewer columns than the window.
func (w *window) add(b *change.Batch) error {
	if b.Len() == 1 && b.Ops[0] == change.Truncate {
		w.clear()
		w.emptied = true
		return nil
	}
	first := w.rows.Len()
	w.rows.Ops = append(w.rows.Ops, b.Ops...)
	partial := b.AnyUnchanged()
	for c := range b.Columns {
		w.rows.Columns[c].AppendRange(&b.Columns[c], 0, b.Len())
	}
	w.pad()
	identity, keyed := b.Schema.Identity(), len(b.Schema.Key) > 0
	var old entry
	for i, op := range b.Ops {
		row, removes := int32(first+i), op == change.Delete || op == change.Before
		moved := op == change.Update && i > 0 && b.Ops[i-1] == change.Before
		e := w.entry(row, identity, op != change.Insert && !moved)
		switch {
		case !keyed && removes:
			e.copies--
		case !keyed:
			e.copies, e.row = e.copies+1, row
		case removes:
			old = *e
			e.row, e.cells, e.base = none, nil, none
		default:
			if !moved {
				old = *e
			}
			e.row, e.cells, e.base = row, nil, none
			if partial && b.HasUnchanged(i) && !w.inherit(e, &old) {
				return noOldRow(b, i)
			}
		}
	}
	return nil
}

func noOldRow(b *change.Batch, row int) error {
	return change.Faultf(change.Reload, "the target lacks %s, of which the source has sent only a part", b.DescribeRow(row))
}

// entry returns that of a row's key. A new one stands for the stored row.
func (w *window) entry(row int32, identity []int, stored bool) *entry {
	w.key = w.rows.AppendIdentity(w.key[:0], int(row), identity)
	i, ok := w.index[string(w.key)]
	if !ok {
		i = int32(len(w.entries))
		w.index[string(w.key)] = i
		w.entries = append(w.entries, entry{key: row, row: none, base: i, stored: stored})
	}
	return &w.entries[i]
}

// inherit fills an entry's Unchanged cells from the one that it follows, and reports whether that has a row.
func (w *window) inherit(e, old *entry) bool {
	if old.row == none {
		e.base = old.base
		return e.base != none
	}
	e.cells = make([]int32, len(w.rows.Columns))
	for c := range e.cells {
		states := w.rows.Columns[c].States
		if e.cells[c] = e.row; states[e.row] == change.Unchanged {
			e.cells[c] = old.cell(c)
		}
		if states[e.cells[c]] == change.Unchanged {
			e.base = old.base
		}
	}
	return true
}

func (e *entry) cell(column int) int32 {
	if column < len(e.cells) {
		return e.cells[column]
	}
	return e.row
}

// gather gives each entry one row with all of its cells.
func (w *window) gather() {
	for i := range w.entries {
		e := &w.entries[i]
		if e.cells == nil {
			continue
		}
		for c := range w.rows.Columns {
			v, from := &w.rows.Columns[c], int(e.cell(c))
			v.AppendRange(v, from, from+1)
		}
		e.row, e.cells = int32(w.rows.Len()), nil
		w.rows.Ops = append(w.rows.Ops, change.Update)
	}
}
