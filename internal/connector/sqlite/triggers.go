package sqlite

import (
	"fmt"
	"slices"
	"strings"

	"github.com/tailrace/tailrace/internal/change"
)

// Triggers run inside the application, in whatever SQLite it has. So they use
// old, plain SQL and built-in functions, and no statement of theirs can break
// a constraint: the application's conflict clause would apply to it.
//
// In a table with a key, a trigger logs the row as it then is, not as NEW has
// it. The last entry for a key is thus right even if other triggers and
// foreign keys changed the row first. A table with no key needs OLD and NEW.
//
// SQLite refuses to drop a column if a trigger would then name an unknown one.
// So each name, outside the primary key, has a second meaning to fall back on.

// rowidColumn is the rowid's name in the result of rows.
const rowidColumn = "_tailrace_rowid"

// The operations, as the log stores them.
var ops = map[string]change.Op{"I": change.Insert, "U": change.Update, "D": change.Delete, "B": change.Before}

var vanishedSQL = fmt.Sprintf("x'%x'", vanished)

// script writes the triggers of one capture.
type script struct {
	*table
	names
	capture int64
}

// triggers returns the statements that create the triggers. The last one fires first.
func (s script) triggers() []string {
	var insert, update, remove []string
	if len(s.Key) > 0 {
		insert, update, remove = s.keyed()
	} else {
		insert = []string{s.logImage("'I'", "NEW")}
		update = []string{s.logImage("'B'", "OLD"), s.logImage("'U'", "NEW")}
		remove = []string{s.logImage("'D'", "OLD")}
	}
	conflicts := s.conflicts()
	if len(conflicts) > 0 {
		update, remove = append(update, s.release(true)), append(remove, s.release(false))
	}
	triggers := []string{
		s.trigger("insert", "AFTER INSERT", "", insert...),
		s.trigger("update", "AFTER UPDATE", "", update...),
		s.trigger("delete", "AFTER DELETE", "", remove...),
	}
	if len(conflicts) > 0 {
		held := s.tagged(conflicts)
		triggers = append(triggers, s.watch(conflicts, "INSERT"), s.watch(conflicts, "UPDATE"), s.sweep(held, "INSERT"), s.sweep(held, "UPDATE"))
		if len(s.Key) > 0 {
			triggers = append(triggers, s.sweep(s.caused(), "DELETE"))
		}
	}
	return triggers
}

func (s script) trigger(role, event, when string, body ...string) string {
	if when != "" {
		when = "\nWHEN " + when
	}
	return fmt.Sprintf("CREATE TRIGGER %s %s ON %s%s\nBEGIN\n  %s;\nEND",
		quote(s.triggerPrefix(s.capture)+fold(role)), event, s.quoted(), when, strings.Join(body, ";\n  "))
}

func (s script) keyed() (insert, update, remove []string) {
	oldKey, newKey := s.locator("OLD"), s.locator("NEW")
	var slots []int
	for _, k := range s.primary {
		slots = append(slots, k.column)
	}
	// A changed key is logged as a move, unless a nested change has taken the old key or removed the new.
	vacated := "NOT " + s.exists(oldKey)
	moved := "NOT (" + s.same(oldKey, newKey) + ") AND " + vacated
	row := func(op string) string {
		return s.logFrom(op, s.All(), s.columnNames(), "FROM "+s.rows(s.All())+" WHERE "+s.at(newKey))
	}
	return []string{row("'I'")},
		[]string{s.logFrom("CASE WHEN "+s.exists(newKey)+" THEN 'B' ELSE 'D' END", slots, oldKey, "WHERE "+moved), row("'U'")},
		[]string{s.logFrom("'D'", slots, oldKey, "WHERE "+vacated)}
}

// logFrom returns a statement that logs values in the places of the given columns.
func (s script) logFrom(op string, columns []int, values []string, from string) string {
	return fmt.Sprintf("INSERT INTO %s(mark, at, capture, op, %s) SELECT random(), julianday('now'), %d, %s, %s %s",
		quote(s.log), list(slots(columns)), s.capture, op, list(values), from)
}

// logImage returns a statement that logs the OLD or the NEW row.
func (s script) logImage(op, image string) string {
	var values, fallbacks []string
	for _, name := range s.columnNames() {
		values, fallbacks = append(values, "(SELECT "+image+"."+name+")"), append(fallbacks, vanishedSQL+" AS "+name)
	}
	return s.logFrom(op, s.All(), values, "FROM (SELECT "+list(fallbacks)+") AS "+image)
}

// rows returns the table as a subquery in which the given columns outlive a
// drop or a rename: of two result columns with one name, the first has it.
func (s script) rows(columns []int) string {
	results := []string{"*"}
	if s.rowid != "" {
		results = append(results, s.rowid+" AS "+rowidColumn)
	}
	for _, c := range columns {
		results = append(results, vanishedSQL+" AS "+quote(s.Columns[c].Name))
	}
	return "(SELECT " + list(results) + " FROM " + s.quoted() + ")"
}

func (s script) columnNames() []string {
	names := make([]string, len(s.Columns))
	for i, c := range s.Columns {
		names[i] = quote(c.Name)
	}
	return names
}

// slots returns the log's columns for those of a table.
func slots(columns []int) []string {
	names := make([]string, len(columns))
	for i, c := range columns {
		names[i] = fmt.Sprint("v", c)
	}
	return names
}

// byRowid reports whether rows are located by their rowid, and not by their primary key.
func (t *table) byRowid() bool { return len(t.Key) == 0 && !t.withoutRowid }

// locator returns the values that find a row: those of OLD or NEW, or with "" those of a row of rows.
func (s script) locator(image string) []string {
	if image != "" {
		image += "."
	}
	if s.byRowid() && image == "" {
		return []string{rowidColumn}
	} else if s.byRowid() {
		return []string{image + s.rowid}
	}
	var values []string
	for _, k := range s.primary {
		values = append(values, image+quote(s.Columns[k.column].Name))
	}
	return values
}

// same returns a condition that holds if two lists of values are equal to the byte.
func (script) same(a, b []string) string {
	tests := make([]string, len(a))
	for i := range a {
		tests[i] = a[i] + " IS " + b[i] + " COLLATE BINARY"
	}
	return strings.Join(tests, " AND ")
}

// at returns a condition for the row of rows that has a locator.
func (s script) at(locator []string) string {
	own := s.locator("")
	test := s.same(own, locator)
	if !s.byRowid() && !byBytes(s.primary) {
		// The index serves only a comparison in its own collation.
		for i, k := range s.primary {
			test += " AND " + own[i] + " IS " + locator[i] + " COLLATE " + quote(k.collation)
		}
	}
	return test
}

func byBytes(terms []term) bool {
	return !slices.ContainsFunc(terms, func(k term) bool { return fold(k.collation) != "binary" })
}

func (s script) exists(locator []string) string { return s.existsWhere(s.at(locator)) }

func (s script) existsWhere(condition string) string {
	var columns []int
	for _, k := range s.primary {
		columns = append(columns, k.column)
	}
	return "EXISTS (SELECT 1 FROM " + s.rows(columns) + " WHERE " + condition + ")"
}
