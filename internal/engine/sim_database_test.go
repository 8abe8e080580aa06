package engine_test

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// Cells are text. Every table starts with the columns id, n and body.
const (
	null      = "NULL"
	unchanged = "UNCHANGED"
	// misfit is a value of n that is no integer.
	misfit = "many"

	idColumn, nColumn, bodyColumn = 0, 1, 2
)

type row struct {
	cells []string
	// page decides the row's chunk, and written is the position that last changed it.
	page, written int
}

// table is a source table at one position. It is never changed once committed.
type table struct {
	name, id   string
	columns    []change.Column
	lastColumn int
	keyed      bool
	rows       []row
	// rewritten and published are positions, and change with what the log cannot show. remarks is harmless.
	rewritten, published, remarks int
	reloadOnly, denied            bool
}

func nameOf(table string) change.Name { return change.Name{Schema: "main", Table: table} }

func (t *table) stamp() string { return fmt.Sprintf("%d %d", t.rewritten, t.published) }

func (t *table) describe() connector.Table {
	s := &change.Schema{Name: nameOf(t.name), ID: t.id, Columns: t.columns, Stamp: fmt.Sprint(t.stamp(), "/", t.remarks)}
	d := connector.Table{Schema: s, Capture: connector.ByLog, Rows: int64(len(t.rows))}
	if t.keyed {
		s.Key = []int{idColumn}
	}
	if t.reloadOnly {
		d.Capture, d.Why = connector.ByReload, "it is unlogged"
	}
	if t.denied {
		d.Fault = change.Faultf(change.StopTable, "permission denied").WithFix("GRANT")
	}
	return d
}

// event is a change in the log: a truncation if it has neither row.
type event struct {
	table         *table
	before, after []string
}

// entry is a committed transaction. Its index in the log is its position.
type entry struct {
	events []event
	// tables is the database after it, and bytes the size of the log up to it.
	tables             map[string]*table
	bytes              int64
	committed, visible time.Time
}

// database is the source, with all its past.
type database struct {
	system
	w   *world
	log []entry
	// grown is closed when the log grows.
	grown chan struct{}
	// server is the proof in its positions.
	server string

	// slot is the position at which the retained log was set up, or 0 if there is none.
	slot, earliest, acknowledged int
	reader                       *stream
	// cutAt is when a position was first the cut of a snapshot.
	cutAt map[int]time.Time
}

func newDatabase(w *world) *database {
	return &database{
		system: system{name: "source"}, w: w, log: []entry{{tables: map[string]*table{}}},
		grown: make(chan struct{}), server: "first", cutAt: map[int]time.Time{},
	}
}

func (db *database) head() int { return len(db.log) - 1 }

func (db *database) tables() map[string]*table { return db.log[db.head()].tables }

// visible returns the position that a query sees.
func (db *database) visible() int {
	at := db.head()
	for db.log[at].visible.After(time.Now()) {
		at--
	}
	return at
}

func (db *database) position(at int) change.Position {
	return change.Position{At: fmt.Sprintf("%08d", at), Proof: db.server}
}

// indexOf returns 0 for no position.
func indexOf(p change.Position) int {
	at, _ := strconv.Atoi(p.At)
	return at
}

func (db *database) backlog() int64 {
	if db.slot == 0 {
		return 0
	}
	return db.log[db.head()].bytes - db.log[db.earliest].bytes
}

// transaction is a change to the database that is being made.
type transaction struct {
	entry
	db *database
	at int
	// delay is how long it is in the log before queries see it.
	delay time.Duration
}

// transact commits what f does.
func (db *database) transact(f func(*transaction)) {
	last := db.log[db.head()]
	tx := &transaction{entry: entry{tables: maps.Clone(last.tables), bytes: last.bytes, committed: time.Now()}, db: db, at: len(db.log)}
	f(tx)
	if tx.visible = tx.committed.Add(tx.delay); tx.delay > 0 && tx.visible.Before(last.visible) {
		tx.visible = last.visible
	}
	for _, ev := range tx.events {
		if ev.before == nil && ev.after == nil {
			db.w.upset(ev.table.name, tx.visible)
		}
	}
	tx.bytes += int64(1 + len(tx.events))
	db.log = append(db.log, tx.entry)
	close(db.grown)
	db.grown = make(chan struct{})
}

// edit returns a table that the transaction may change.
func (tx *transaction) edit(name string) *table {
	if t := tx.tables[name]; t == tx.db.tables()[name] {
		own := *t
		own.rows = slices.Clone(t.rows)
		tx.tables[name] = &own
	}
	return tx.tables[name]
}

func (tx *transaction) emit(t *table, before, after []string) {
	if t.published != 0 {
		tx.events = append(tx.events, event{t, before, after})
	}
}

// lock stands for the wait until the transaction that last wrote a row is visible.
func (tx *transaction) lock(r row) {
	if r.written < tx.at && tx.db.log[r.written].visible.After(tx.committed) {
		tx.db.log[r.written].visible = tx.committed
	}
}

func (tx *transaction) insert(name string, page int, cells ...string) {
	t := tx.edit(name)
	for len(cells) < len(t.columns) {
		cells = append(cells, null)
	}
	t.rows = append(t.rows, row{cells, page, tx.at})
	tx.emit(t, nil, cells)
}

// update sets one cell of row i, and moves the row. As with a large value, the log of a keyed table omits an unchanged body.
func (tx *transaction) update(name string, i, page, column int, value string) {
	t := tx.edit(name)
	tx.lock(t.rows[i])
	before, after := t.rows[i].cells, slices.Clone(t.rows[i].cells)
	after[column] = value
	t.rows[i] = row{after, page, tx.at}
	if t.keyed && column != bodyColumn && after[bodyColumn] != null {
		after = slices.Clone(after)
		after[bodyColumn] = unchanged
	}
	tx.emit(t, before, after)
}

func (tx *transaction) remove(name string, i int) {
	t := tx.edit(name)
	tx.lock(t.rows[i])
	tx.emit(t, t.rows[i].cells, nil)
	t.rows = slices.Delete(t.rows, i, i+1)
}

func (tx *transaction) truncate(name string) {
	t := tx.edit(name)
	t.rows = nil
	tx.emit(t, nil, nil)
}

func (tx *transaction) create(name string, keyed bool) {
	integer := change.Type{Kind: change.Int64}
	tx.tables[name] = &table{name: name, id: fmt.Sprint(name, "#", tx.at), keyed: keyed, lastColumn: 3, columns: []change.Column{
		{Name: "id", ID: 1, Type: integer}, {Name: "n", ID: 2, Type: integer}, {Name: "body", ID: 3, Type: change.Type{Kind: change.String}},
	}}
	tx.db.w.cause(name)
}

func (tx *transaction) drop(name string) {
	delete(tx.tables, name)
	tx.db.w.cause(name)
}

// reshape changes every row with no event.
func (t *table) reshape(f func([]string) []string) {
	for i, r := range t.rows {
		t.rows[i].cells = f(slices.Clone(r.cells))
	}
}

// addColumn gives the old rows a value, which counts as a rewrite unless it is null.
func (tx *transaction) addColumn(name, value string) {
	t := tx.edit(name)
	t.lastColumn++
	t.columns = append(slices.Clone(t.columns), change.Column{Name: fmt.Sprint("c", len(t.columns)), ID: t.lastColumn, Type: change.Type{Kind: change.String}})
	t.reshape(func(cells []string) []string { return append(cells, value) })
	if tx.db.w.upset(name, time.Now()); value != null {
		t.rewritten = tx.at
		tx.db.w.cause(name)
	}
}

func (tx *transaction) dropLastColumn(name string) {
	t := tx.edit(name)
	t.columns = t.columns[:len(t.columns)-1]
	t.reshape(func(cells []string) []string { return cells[:len(t.columns)] })
	tx.db.w.cause(name)
}

func (tx *transaction) rewrite(name string) {
	t := tx.edit(name)
	t.reshape(func(cells []string) []string { cells[bodyColumn] += "'"; return cells })
	for i := range t.rows {
		t.rows[i].page = i
	}
	t.rewritten = tx.at
	tx.db.w.cause(name)
}

func (tx *transaction) setReloadOnly(name string, on bool) {
	t := tx.edit(name)
	t.reloadOnly, t.published, t.rewritten = on, 0, tx.at
	tx.db.w.cause(name)
}

// loseLog drops the slot.
func (db *database) loseLog() {
	db.slot = 0
	db.w.cause(everything)
}
