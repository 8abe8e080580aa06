package sqlite

import (
	"context"
	"crypto/rand"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/relational"
)

// system is the change.Schema.System of our tables.
const system = "sqlite"

// ColumnType returns the declared type that a SQLite target gives a type from another system.
// Exact numbers and times are TEXT, since any other affinity may round them.
func ColumnType(t change.Type) string {
	switch t.Kind {
	case change.Bool:
		return "BOOLEAN"
	case change.Int16, change.Int32, change.Int64:
		return "INTEGER"
	case change.Float32, change.Float64:
		return "REAL"
	case change.Bytes:
		return "BLOB"
	}
	return "TEXT"
}

// native reports whether a column keeps the declared type that it has in a SQLite source.
func native(s *change.Schema, column int) bool {
	c := s.Columns[column]
	return s.System == system && c.ID > 0 && typeOf(c.Native).Equal(c.Type)
}

var plainType = regexp.MustCompile(`^(?i:[a-z_][a-z0-9_ ]*(\([-+0-9, ]+\))?)?$`)

// spell returns a declared type as SQL. Outside a STRICT table, ANY would convert text to numbers.
func spell(declared string) string {
	if fold(declared) == "any" {
		return ""
	} else if !plainType.MatchString(declared) {
		return quote(declared)
	}
	return declared
}

func (*database) Column(s *change.Schema, column int) relational.Column {
	c := s.Columns[column]
	if native(s, column) {
		return relational.Column{Type: spell(c.Native), Holds: c.Type}
	}
	return relational.Column{Type: ColumnType(c.Type), Holds: c.Type}
}

// markPrefix starts the name of an empty index, which goes when its table is dropped.
const markPrefix = "_tailrace_mark_"

// tableFacts holds a table's name, and that of its relational.IndexPrefix index.
type tableFacts struct{ name, index string }

func (d *database) Describe(ctx context.Context, s relational.Session, p relational.Place) (*relational.Table, error) {
	facts := &tableFacts{name: p.Table}
	t, name := &relational.Table{Facts: facts}, []relational.Value{relational.String(p.Table)}
	var key []string
	err := s.Query(ctx, "SELECT name, type, `notnull`, dflt_value IS NOT NULL, pk, hidden FROM pragma_table_xinfo(?)", name, func(row []relational.Value) error {
		c := relational.Column{Name: string(row[0].Bytes), Type: spell(string(row[1].Bytes)), NotNull: row[2].Int != 0, Optional: row[3].Int != 0, Generated: row[5].Int != 0}
		if row[4].Int > 0 {
			key, c.Optional = append(key, c.Name), c.Optional || fold(c.Type) == "integer"
		}
		t.Columns = append(t.Columns, c)
		return nil
	})
	if err != nil || t.Columns == nil {
		return nil, err
	}
	t.Unique = [][]string{key}
	err = s.Query(ctx, "SELECT l.name, l.`unique` AND NOT l.partial, x.seqno, x.name FROM pragma_index_list(?) l, pragma_index_info(l.name) x ORDER BY 1, 3", name, func(row []relational.Value) error {
		switch index := string(row[0].Bytes); {
		case strings.HasPrefix(index, markPrefix):
			t.Identity = index
		case strings.HasPrefix(index, relational.IndexPrefix):
			t.Indexed, facts.index = true, index
		case row[1].Int != 0 && row[2].Int == 0:
			t.Unique = append(t.Unique, []string{string(row[3].Bytes)})
		case row[1].Int != 0:
			t.Unique[len(t.Unique)-1] = append(t.Unique[len(t.Unique)-1], string(row[3].Bytes))
		}
		return nil
	})
	return t, err
}

func (d *database) IsSource(s *change.Schema, t *relational.Table) bool {
	if s.System != system || fold(s.ID) != fold(t.Facts.(*tableFacts).name) {
		return false
	}
	source, _ := os.Stat(s.Origin)
	target, _ := os.Stat(d.path)
	return os.SameFile(source, target)
}

func (*database) Create(l *relational.Layout) []string { return []string{create(l, "")} }

func create(l *relational.Layout, more string) string {
	if l.Unique() {
		more += ", PRIMARY KEY (" + relational.Names("", l.Key) + ")"
	}
	return "CREATE TABLE " + l.Quoted + " (" + l.Definitions() + more + ")"
}

func (*database) Index(l *relational.Layout) []string {
	const maxColumns = 16
	fields, kind := l.Key, "INDEX "+l.IndexName()
	if l.Unique() {
		kind = "UNIQUE INDEX _tailrace_key_" + rand.Text()
	} else if len(fields) == 0 {
		fields = l.Fields[:min(len(l.Fields), maxColumns)]
	}
	return []string{"CREATE " + kind + " ON " + l.Quoted + " (" + relational.Names("", fields) + ")"}
}

func (*database) Mark(l *relational.Layout) []string {
	return []string{"CREATE INDEX " + markPrefix + rand.Text() + " ON " + l.Quoted + " (0 + 0) WHERE 0"}
}

func (d *database) Alter(ctx context.Context, s relational.Session, l *relational.Layout, a relational.Alteration) error {
	c, alter := s.(*session), "ALTER TABLE "+l.Quoted
	var statements []string
	if index := l.Found.Facts.(*tableFacts).index; a.Rekey && index != "" {
		statements = append(statements, "DROP INDEX "+quote(index))
	}
	for _, name := range a.Drop {
		if a.Rekey { // It may be in the key, and goes with the table.
			statements = append(statements, alter+" RENAME "+quote(name)+" TO _tailrace_gone_"+rand.Text())
		} else {
			statements = append(statements, alter+" DROP "+quote(name))
		}
	}
	for _, names := range a.Rename {
		statements = append(statements, alter+" RENAME "+quote(names[0])+" TO "+quote(names[1]))
	}
	for _, f := range a.Add {
		statements = append(statements, alter+" ADD "+f.Quoted+" "+f.Type)
	}
	if err := c.exec(ctx, statements...); err != nil || !a.Rekey && a.Retype == nil {
		return err
	}
	return d.rebuild(ctx, c, l, !a.Rekey)
}

// rebuild makes a table anew, which is the only way to another key or type. Views and
// foreign keys know it by name, and it keeps its indexes, its triggers and the user's columns.
func (*database) rebuild(ctx context.Context, c *session, l *relational.Layout, keepRows bool) error {
	name := []relational.Value{relational.String(l.Table)}
	var extra string
	var kept, after []string
	err := c.Query(ctx, "SELECT name, type, dflt_value FROM pragma_table_info(?) WHERE name NOT GLOB '_tailrace_gone_*'", name, func(row []relational.Value) error {
		column := string(row[0].Bytes)
		if kept = append(kept, quote(column)); !slices.ContainsFunc(l.Fields, func(f *relational.Field) bool { return fold(f.Name) == fold(column) }) {
			if extra += ", " + quote(column) + " " + spell(string(row[1].Bytes)); row[2].Class != relational.Null {
				extra += " DEFAULT (" + string(row[2].Bytes) + ")"
			}
		}
		return nil
	})
	if err == nil {
		err = c.Query(ctx, "SELECT sql FROM sqlite_schema WHERE tbl_name = ? COLLATE NOCASE AND type IN ('index', 'trigger') AND sql NOT NULL AND name NOT GLOB '_tailrace_key_*'", name, func(row []relational.Value) error {
			after = append(after, string(row[0].Bytes))
			return nil
		})
	}
	if err != nil {
		return err
	}
	list, rows := strings.Join(kept, ", "), " WHERE "+strconv.FormatBool(keepRows)
	return c.exec(ctx, append([]string{
		"CREATE TABLE " + scratch + " AS SELECT " + list + " FROM " + l.Quoted + rows, "DROP TABLE " + l.Quoted, create(l, extra),
		"INSERT INTO " + l.Quoted + " (" + list + ") SELECT * FROM " + scratch, "DROP TABLE " + scratch,
	}, after...)...)
}

// Promote has nothing to offer: a table gets its primary key when it is made.
func (*database) Promote(_, _ *relational.Layout) []string { return nil }

func (*database) Scratch(query string, key []string) []string {
	statements := []string{"CREATE TABLE " + scratch + " AS " + query}
	if key != nil {
		statements = append(statements, "CREATE INDEX "+scratch+"_key ON _tailrace_scratch ("+strings.Join(key, ", ")+")")
	}
	return statements
}

func (*database) Refresh(table, stage string, key, fields []*relational.Field) string {
	exactly := func(alias string) string {
		return relational.Join(fields, ", ", func(_ int, f *relational.Field) string {
			return alias + f.Quoted + " COLLATE BINARY, typeof(" + alias + f.Quoted + ")"
		})
	}
	return "UPDATE " + table + " AS t SET (" + relational.Names("", fields) + ") = (" + relational.Names("s.", fields) + ") FROM " + stage +
		" s WHERE " + relational.SameKey("s", "t", key) + " AND (" + exactly("t.") + ") IS NOT (" + exactly("s.") + ")"
}
