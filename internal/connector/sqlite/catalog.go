package sqlite

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	lib "modernc.org/sqlite/lib"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/relational"
)

const (
	mainSchema = "main"
	// ours starts the name of all that any pipeline installs.
	ours = "_tailrace"
	// maxColumns is the most for which triggers fit in SQLite's default limit of
	// 2,000 result columns, with room for the table to grow.
	maxColumns = 900
)

// object is a row of sqlite_master that has SQL.
type object struct {
	// order rises as objects are created. VACUUM keeps it so among triggers.
	order           int64
	kind, name, sql string
}

// catalog is the schema as one transaction sees it.
type catalog struct {
	*conn
	version int64
	objects []object
	// owned holds, by folded name, a table with its indexes and triggers.
	owned map[string][]object
}

func readCatalog(ctx context.Context, c *conn) (*catalog, error) {
	cat := &catalog{conn: c, owned: map[string][]object{}}
	err := c.Query(ctx, "SELECT rowid, type, name, sql, tbl_name FROM sqlite_master WHERE sql IS NOT NULL ORDER BY rowid", nil, func(row []relational.Value) error {
		o, owner := object{row[0].Int, string(row[1].Bytes), string(row[2].Bytes), string(row[3].Bytes)}, fold(string(row[4].Bytes))
		if !strings.HasPrefix(o.name, "sqlite_") {
			cat.objects, cat.owned[owner] = append(cat.objects, o), append(cat.owned[owner], o)
		}
		return nil
	})
	if err == nil {
		cat.version, err = c.number(ctx, "PRAGMA schema_version")
	}
	return cat, err
}

// find returns the object of a table that has this name, or one with no kind.
func (cat *catalog) find(table, name string) object {
	for _, o := range cat.owned[fold(table)] {
		if o.name == name && (o.kind != "trigger" || name != table) {
			return o
		}
	}
	return object{}
}

// table is a table or view of the application.
type table struct {
	connector.Table
	sql     string
	details []detail
	// primary is the primary key, whether or not it serves as Key.
	primary []term
	// rowid is a name by which the rowid can be read, or "".
	rowid string
	// aliased is set if the primary key is the rowid.
	aliased, withoutRowid bool
	unique                []index
	// loops is set if a change to the table can cascade back to it.
	loops bool
	// triggers are the application's own.
	triggers []object
}

// detail is what a change.Column does not say.
type detail struct {
	notNull, generated bool
	// fallback is the DEFAULT, as an expression.
	fallback string
}

// index is a unique index. Those of constraints have no sql.
type index struct {
	name, sql string
	terms     []term
}

// term is a part of an index. column is negative for an expression.
type term struct {
	column    int
	collation string
}

// oldSearchTable matches the tables behind FTS3 and FTS4, which this build of SQLite does not know.
var oldSearchTable = regexp.MustCompile(`^(.*)_(content|segments|segdir|docsize|stat)$`)

// tables describes those of the application's tables and views that want accepts.
func (cat *catalog) tables(ctx context.Context, want func(change.Name) bool) ([]*table, error) {
	var tables []*table
	err := cat.Query(ctx, "SELECT name, type, wr FROM pragma_table_list WHERE schema = 'main' AND type <> 'shadow' ORDER BY name", nil, func(row []relational.Value) error {
		name := change.Name{Schema: mainSchema, Table: string(row[0].Bytes)}
		sql := cat.find(name.Table, name.Table).sql
		if m := oldSearchTable.FindStringSubmatch(name.Table); m != nil {
			if text := strings.Join(tokenize(fold(cat.find(m[1], m[1]).sql)), " "); strings.Contains(text, " using fts3") || strings.Contains(text, " using fts4") {
				return nil
			}
		}
		if sql == "" || strings.HasPrefix(name.Table, ours) || !want(name) {
			return nil
		}
		t := &table{sql: sql, withoutRowid: row[2].Int != 0}
		t.Schema, t.Capture = &change.Schema{Name: name, ID: name.Table, Positional: true, System: system}, connector.ByTrigger
		switch string(row[1].Bytes) {
		case "view":
			t.reloadBecause("it is a view", "")
		case "virtual":
			t.reloadBecause("it is a virtual table, which cannot have triggers", "")
		}
		tables = append(tables, t)
		return nil
	})
	if err != nil {
		return nil, err
	}
	for _, t := range tables {
		if err := cat.describe(ctx, t); hasCode(err, lib.SQLITE_ERROR) {
			t.Fault = unreadable(t, err)
		} else if err != nil {
			return nil, err
		}
	}
	return tables, nil
}

func unreadable(t *table, cause error) error {
	return change.Faultf(change.StopTable, "%s cannot be read: %w", t.Name, cause).
		WithFix("correct its definition, or exclude it if it needs a function, collation or module of its application")
}

func (t *table) reloadBecause(why, fix string) {
	t.Capture, t.Why, t.Fix = connector.ByReload, why, fix
}

func (t *table) quoted() string { return quote(t.Name.Table) }

// column returns the position of a column, or -1.
func (t *table) column(name string) int {
	return slices.IndexFunc(t.Columns, func(c change.Column) bool { return fold(c.Name) == fold(name) })
}

var rowidNames = []string{"_rowid_", "rowid", "oid"}

func (cat *catalog) describe(ctx context.Context, t *table) error {
	name := []relational.Value{relational.String(t.Name.Table)}
	places := map[int]int{}
	err := cat.Query(ctx, "SELECT name, type, `notnull`, dflt_value, pk, hidden FROM pragma_table_xinfo(?) WHERE hidden <> 1", name, func(row []relational.Value) error {
		if row[4].Int > 0 {
			places[int(row[4].Int)-1] = len(t.Columns)
		}
		native := string(row[1].Bytes)
		t.Columns = append(t.Columns, change.Column{Name: string(row[0].Bytes), ID: len(t.Columns) + 1, Type: typeOf(native), Native: native})
		t.details = append(t.details, detail{notNull: row[2].Int != 0, generated: row[5].Int != 0, fallback: defaultValue(string(row[3].Bytes))})
		return nil
	})
	if err == nil {
		err = cat.exec(ctx, "SELECT * FROM "+t.quoted()+" LIMIT 0")
	}
	if err != nil || t.Capture == connector.ByReload {
		return err
	}
	for i := range len(places) {
		t.Key = append(t.Key, places[i])
	}
	if i := slices.IndexFunc(rowidNames, func(name string) bool { return t.column(name) < 0 }); i >= 0 && !t.withoutRowid {
		t.rowid = rowidNames[i]
	}
	for _, o := range cat.owned[fold(t.Name.Table)] {
		if o.kind == "trigger" && !strings.HasPrefix(o.name, ours) {
			t.triggers = append(t.triggers, o)
		}
	}
	err = cat.Query(ctx, `WITH RECURSIVE parent(name, reached) AS (SELECT ?1, 0 UNION
		SELECT k."table", 1 FROM parent, pragma_foreign_key_list(parent.name) k
		WHERE k.on_delete NOT IN ('NO ACTION', 'RESTRICT') OR k.on_update NOT IN ('NO ACTION', 'RESTRICT'))
		SELECT 1 FROM parent WHERE reached AND name = ?1 COLLATE NOCASE`, name, func([]relational.Value) error {
		t.loops = true
		return nil
	})
	if err != nil {
		return err
	}
	err = cat.Query(ctx, "SELECT l.name, l.origin = 'pk', x.seqno, x.cid, x.coll FROM pragma_index_list(?) l, pragma_index_xinfo(l.name) x"+
		" WHERE l.`unique` AND x.key ORDER BY 1, 3", name, func(row []relational.Value) error {
		if name := string(row[0].Bytes); row[2].Int == 0 {
			t.unique = append(t.unique, index{name: name, sql: cat.find(t.Name.Table, name).sql})
		}
		last := &t.unique[len(t.unique)-1]
		last.terms = append(last.terms, term{int(row[3].Int), string(row[4].Bytes)})
		if row[1].Int != 0 {
			t.primary = last.terms
		}
		return nil
	})
	if t.aliased = len(t.Key) == 1 && t.primary == nil; t.aliased {
		t.primary, t.rowid = []term{{t.Key[0], "BINARY"}}, quote(t.Columns[t.Key[0]].Name)
	}
	return err
}

// keyLooksSound looks at a table's first rows for values that a key may not
// hold. The decoders find those in the rest.
func (cat *catalog) keyLooksSound(ctx context.Context, t *table) (bool, error) {
	var names, tests []string
	for _, k := range t.Key {
		var classes []string
		for _, class := range keyClasses(affinityOf(t.Columns[k].Native)) {
			classes = append(classes, literal(classNames[class]))
		}
		names = append(names, "typeof("+quote(t.Columns[k].Name)+") AS k"+fmt.Sprint(k))
		tests = append(tests, fmt.Sprintf("k%d NOT IN (%s)", k, list(classes)))
	}
	odd, err := cat.number(ctx, fmt.Sprintf("SELECT 1 FROM (SELECT %s FROM %s LIMIT 10000) WHERE %s LIMIT 1", list(names), t.quoted(), strings.Join(tests, " OR ")))
	return odd == 0, err
}

// chooseCapture turns to reloads where triggers could miss a change. The key is settled by now.
func (t *table) chooseCapture() {
	const addKey = "give the table a primary key whose columns are NOT NULL and have a type"
	switch {
	case len(t.Columns) > maxColumns:
		t.reloadBecause(fmt.Sprintf("it has more than %d columns", maxColumns), "")
	case t.column("true") >= 0 || t.column("false") >= 0:
		t.reloadBecause("SQLite cannot select a column named true or false through a subquery", "rename the column")
	case len(t.Key) > 0:
	case t.rowid == "" && !t.withoutRowid:
		t.reloadBecause("it has no key, and its columns hide its rowid", addKey)
	case slices.ContainsFunc(t.triggers, func(o object) bool { return writesEarly(o.sql) }):
		t.reloadBecause("it has no key, and a BEFORE trigger that writes", addKey)
	case t.loops:
		t.reloadBecause("it has no key, and foreign keys that cascade back to it", addKey)
	}
}

// estimate counts rows by the span of their rowids, unless the file is too small for that many.
func (cat *catalog) estimate(ctx context.Context, t *table) (err error) {
	const leastRowBytes = 8
	if t.rowid != "" {
		t.Rows, err = cat.number(ctx, fmt.Sprintf(`SELECT n FROM (SELECT (SELECT max(%[1]s) FROM %[2]s) - (SELECT min(%[1]s) FROM %[2]s) + 1 AS n),
			pragma_page_count, pragma_page_size WHERE n < page_count * page_size / %[3]d`, t.rowid, t.quoted(), leastRowBytes))
	}
	return err
}

func list(items []string) string { return strings.Join(items, ", ") }
