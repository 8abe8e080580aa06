package sqlite

import (
	"fmt"
	"slices"
	"strings"
)

// REPLACE deletes the rows in its way, and fires no trigger for them unless
// recursive_triggers is on. Nor can a trigger see the conflict clause. So a
// BEFORE trigger holds each row that the new one conflicts with, under a tag
// made of the new values, and an AFTER trigger logs those that are gone.
// Rows that survived, as under IGNORE, stay held until the log is trimmed.

// conflict is one way in which NEW can collide with another row.
type conflict struct {
	// match is a condition on a row of rows, which reads these columns.
	match   string
	columns []int
	tag     string
}

func (s script) conflicts() []conflict {
	var conflicts []conflict
	if s.rowid != "" && (!s.aliased || s.loops) {
		tag := fmt.Sprintf("'%d'", s.capture)
		if len(s.Key) > 0 {
			tag += " || ':' || NEW." + s.rowid
		}
		conflicts = append(conflicts, conflict{match: rowidColumn + " = NEW." + s.rowid, tag: tag})
	}
	for i, x := range s.unique {
		// A row that is replaced under its own key needs no entry, unless a cascade can end the update midway.
		if len(s.Key) == 0 || s.loops || x.sql != "" || !slices.Equal(x.terms, s.primary) || !byBytes(x.terms) {
			conflicts = append(conflicts, s.conflictOn(x, i))
		}
	}
	return conflicts
}

func (s script) conflictOn(x index, number int) conflict {
	c := conflict{tag: fmt.Sprintf("'%d.%d'", s.capture, number)}
	texts, where := parseIndex(x.sql)
	var tests []string
	for i, k := range x.terms {
		var own, incoming string
		var columns []int
		if k.column >= 0 {
			own, incoming, columns = quote(s.Columns[k.column].Name), s.incoming(k.column), []int{k.column}
		} else {
			own, columns = s.expression(texts[i])
			names, values := []string{"0"}, []string{"0"}
			for _, column := range columns {
				names, values = append(names, quote(s.Columns[column].Name)), append(values, s.incoming(column))
			}
			// The empty first half lends the values their columns' collations.
			incoming = fmt.Sprintf("(SELECT %s FROM (SELECT %s FROM %s WHERE 0 UNION ALL SELECT %s LIMIT 1))", own, list(names), s.rows(columns), list(values))
		}
		tests = append(tests, own+" = "+incoming+" COLLATE "+quote(k.collation))
		c.columns = append(c.columns, columns...)
		for _, column := range columns {
			c.tag += " || ':' || hex(" + s.incoming(column) + ")"
		}
	}
	if len(where) > 0 {
		condition, columns := s.expression(where)
		tests, c.columns = append(tests, condition), append(c.columns, columns...)
	}
	c.match = strings.Join(tests, " AND ")
	return c
}

// incoming returns the value that NEW will store in a column.
func (s script) incoming(column int) string {
	value := s.newValue(column)
	if d := s.details[column]; d.notNull && d.fallback != "NULL" {
		// REPLACE stores the default in place of a NULL.
		value = "coalesce(" + value + ", " + d.fallback + ")"
	} else if d.generated {
		// Before an UPDATE, SQLite computes it from only those columns that a trigger names.
		value = "CASE 1 WHEN 1 THEN " + value
		for _, c := range s.All() {
			value += " WHEN " + s.newValue(c) + " THEN NULL"
		}
		value += " END"
	}
	return value
}

func (s script) newValue(column int) string {
	name := quote(s.Columns[column].Name)
	return "(SELECT (SELECT NEW." + name + ") FROM (SELECT NULL AS " + name + ") AS NEW)"
}

// expression rewrites a part of an index to apply to a row of rows, and returns the columns that it reads.
func (s script) expression(tokens []string) (sql string, columns []int) {
	var out []string
	for i, token := range tokens {
		next := ""
		if i+1 < len(tokens) {
			next = tokens[i+1]
		}
		switch column := s.column(unquote(token)); {
		case token == ".", next == ".":
			continue
		case next == "(", i > 0 && fold(tokens[i-1]) == "collate":
		case column >= 0:
			if columns = append(columns, column); token[0] == '"' {
				token = quote(unquote(token))
			}
		case slices.Contains(rowidNames, fold(unquote(token))):
			token = rowidColumn
		case token[0] == '"':
			token = literal(unquote(token))
		}
		out = append(out, token)
	}
	slices.Sort(columns)
	return "(" + strings.Join(out, " ") + ")", slices.Compact(columns)
}

// who returns text that stands for a locator.
func (s script) who(locator []string) string {
	text := fmt.Sprintf("'%d'", s.capture)
	for _, value := range locator {
		// quote stops at a NUL, and hex rounds a real.
		text += " || ':' || quote(" + value + ") || hex(" + value + ")"
	}
	return text
}

func (s script) tagged(conflicts []conflict) string {
	var tags []string
	for _, c := range conflicts {
		tags = append(tags, c.tag)
	}
	return quote(s.held) + " AS h WHERE h.tag IN (" + list(tags) + ")"
}

// watch returns the trigger that holds the rows in the way of NEW.
func (s script) watch(conflicts []conflict, event string) string {
	var when, body []string
	identity, who, rowid, cause := s.Identity(), s.who(s.locator("")), "NULL", "NULL"
	if s.byRowid() {
		rowid = rowidColumn
	}
	if event == "UPDATE" {
		cause = s.who(s.locator("OLD"))
	}
	if len(s.Key) == 0 {
		// VACUUM may have given what is still held another rowid.
		when = append(when, "EXISTS (SELECT 1 FROM "+s.tagged(conflicts)+")")
		body = append(body, "DELETE FROM "+quote(s.held)+" WHERE rowid IN (SELECT h.rowid FROM "+s.tagged(conflicts)+")")
	}
	var values []string
	for _, c := range identity {
		values = append(values, quote(s.Columns[c].Name))
	}
	for _, c := range conflicts {
		match := c.match
		if event == "UPDATE" {
			match += " AND NOT (" + s.same(s.locator(""), s.locator("OLD")) + ")"
		}
		columns := slices.Compact(slices.Sorted(slices.Values(slices.Concat(identity, c.columns))))
		from := s.rows(columns) + " WHERE " + match
		when = append(when, "EXISTS (SELECT 1 FROM "+from+")")
		body = append(body, fmt.Sprintf("INSERT INTO %[1]s(tag, who, place, cause, %[2]s) SELECT %[3]s, %[4]s, %[5]s, %[6]s, %[7]s FROM %[8]s"+
			" AND %[4]s NOT IN (SELECT h.who FROM %[1]s AS h WHERE h.tag = %[3]s AND +h.cause IS %[6]s)",
			quote(s.held), list(slots(identity)), c.tag, who, rowid, cause, list(values), from))
	}
	return s.trigger("watch_"+event, "BEFORE "+event, strings.Join(when, " OR "), body...)
}

// caused selects the rows that were held for an update of OLD. Deleting one of
// them can cascade to OLD itself, and the update then never finishes.
func (s script) caused() string {
	return quote(s.held) + " AS h WHERE h.cause = " + s.who(s.locator("OLD"))
}

// sweep returns the trigger that logs those of some held rows that are gone.
func (s script) sweep(held, event string) string {
	locator := []string{"h.place"}
	if !s.byRowid() {
		locator = nil
		for _, k := range s.primary {
			locator = append(locator, fmt.Sprint("h.v", k.column))
		}
	}
	survives := s.at(locator)
	if len(s.Key) == 0 {
		survives += " AND NOT (" + s.same(s.locator(""), s.locator("NEW")) + ")"
	}
	gone := "FROM " + held + " AND NOT " + s.existsWhere(survives)
	return s.trigger("sweep_"+event, "AFTER "+event, "EXISTS (SELECT 1 FROM "+held+")",
		s.logFrom("'D'", s.Identity(), slots(s.Identity()), gone+" GROUP BY h.who"),
		"DELETE FROM "+quote(s.held)+" WHERE who IN (SELECT h.who "+gone+")")
}

// release returns a statement that lets go of OLD, whose end has been logged.
func (s script) release(update bool) string {
	sql := "DELETE FROM " + quote(s.held) + " WHERE who = " + s.who(s.locator("OLD"))
	if update && len(s.Key) > 0 {
		sql += " AND NOT (" + s.same(s.locator("OLD"), s.locator("NEW")) + ")"
	}
	return sql
}
