package engine_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"
)

// history makes up an application's writes. Its methods need w.mu.
type history struct {
	*rand.Rand
	db *database
	// values makes each written value new, so that a stale one shows.
	values int
	// lateness is the longest that a commit is in the log before queries see it.
	lateness time.Duration
}

const (
	keys  = 40
	pages = 60
)

// tableNames holds the tables that may exist. Nothing writes rows to the last.
var tableNames = []string{"a", "b", "c", "d", "quiet"}

func (h *history) value() string {
	h.values++
	return strconv.Itoa(h.values)
}

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

func (h *history) create(name string) {
	h.db.transact(func(tx *transaction) {
		tx.create(name, h.IntN(4) > 0)
		tx.tables[name].reloadOnly = h.IntN(8) == 0
		for range pick(h.Rand, 0, 5, 20, 30) {
			h.insert(tx, name)
		}
	})
}

func (h *history) freeKey(t *table) (string, bool) {
	key := strconv.Itoa(h.IntN(keys))
	return key, !slices.ContainsFunc(t.rows, func(r row) bool { return r.cells[idColumn] == key })
}

func (h *history) insert(tx *transaction, name string) {
	t := tx.tables[name]
	if !t.keyed && len(t.rows) < keys {
		tx.insert(name, h.IntN(pages), pick(h.Rand, "1", "2", null), pick(h.Rand, "1", null), pick(h.Rand, "x", h.value()))
	} else if key, free := h.freeKey(t); free && t.keyed {
		tx.insert(name, h.IntN(pages), key, h.value(), pick(h.Rand, null, "b"+h.value(), "b"+h.value()))
	}
}

func (h *history) changeRow(tx *transaction, name string) {
	t := tx.tables[name]
	if len(t.rows) == 0 || h.IntN(4) == 0 {
		h.insert(tx, name)
		return
	}
	i, j, page := h.IntN(len(t.rows)), h.IntN(len(t.rows)), h.IntN(pages)
	switch n := h.IntN(200); {
	case n == 0:
		tx.truncate(name)
	case n < 30:
		tx.remove(name, i)
	case n < 60:
		if key, free := h.freeKey(t); free {
			tx.update(name, i, page, idColumn, key)
		}
	case n < 80 && i != j:
		x, y := t.rows[i].cells[idColumn], t.rows[j].cells[idColumn]
		tx.update(name, i, page, idColumn, "-1")
		tx.update(name, j, page, idColumn, x)
		tx.update(name, i, page, idColumn, y)
	default:
		tx.update(name, i, page, 1+h.IntN(len(t.columns)-1), pick(h.Rand, null, h.value(), h.value(), h.value()))
	}
}

// write commits one transaction, over any of the tables or over none that is copied.
func (h *history) write() {
	h.db.transact(func(tx *transaction) {
		tx.delay = 1 + time.Duration(h.Int64N(int64(h.lateness)+1))
		changes := h.IntN(6)
		if h.IntN(60) == 0 {
			changes = 400
		}
		for range changes {
			if name := pick(h.Rand, tableNames[:len(tableNames)-1]...); tx.tables[name] != nil {
				h.changeRow(tx, name)
			}
		}
	})
}

// alter changes the catalog, and says how.
func (h *history) alter() string {
	name := pick(h.Rand, tableNames...)
	t := h.db.tables()[name]
	if t == nil {
		h.create(name)
		return "create " + name
	}
	what := pick(h.Rand, "add column", "add column", "add column", "add default", "drop column", "rewrite", "remark", "drop", "re-create", "switch capture")
	if what == "re-create" {
		h.create(name)
	}
	h.db.transact(func(tx *transaction) {
		switch what {
		case "add column":
			tx.addColumn(name, null)
		case "add default":
			tx.addColumn(name, h.value())
		case "drop column":
			if len(t.columns) > 3 {
				tx.dropLastColumn(name)
			}
		case "rewrite":
			tx.rewrite(name)
		case "remark":
			tx.edit(name).remarks++
			h.db.w.upset(name, time.Now())
		case "drop":
			tx.drop(name)
		case "switch capture":
			tx.setReloadOnly(name, !t.reloadOnly)
		}
	})
	return fmt.Sprint(what, " ", name)
}

func (h *history) spoil(name string) {
	h.db.transact(func(tx *transaction) {
		if t := tx.tables[name]; t != nil && len(t.rows) > 0 {
			tx.update(name, h.IntN(len(t.rows)), 0, nColumn, misfit)
		}
	})
}

// mend does what a user does about stopped tables.
func (db *database) mend() {
	db.transact(func(tx *transaction) {
		for _, name := range slices.Sorted(maps.Keys(tx.tables)) {
			tx.edit(name).denied = false
			for i, r := range tx.tables[name].rows {
				if r.cells[nColumn] == misfit {
					tx.update(name, i, r.page, nColumn, "0")
				}
			}
		}
	})
}
