package postgres

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/postgres/codec"
)

// table decides how a relation is captured, and with which columns and key.
func (e *environment) table(r *relation, types *codec.Types, definitions map[uint32]string) connector.Table {
	t := connector.Table{
		Schema:  &change.Schema{Name: r.name(), ID: tableID(r.OID), System: system, Origin: e.Origin},
		Capture: connector.ByReload,
		Fault:   e.unreadable(r),
	}
	for _, leaf := range r.leaves() {
		t.Rows += leaf.Rows
	}
	key, why, fix := e.streamKey(r)
	if why == "" {
		why, fix = e.unpublished(r)
	}
	if t.Why, t.Fix = why, fix; why == "" {
		t.Capture = connector.ByLog
		t.WholeOld = !slices.ContainsFunc(r.leaves(), func(leaf *relation) bool { return leaf.Identity != "f" })
	} else {
		key = r.Key
	}

	var columns []attribute
	for _, a := range r.Columns {
		if t.Capture == connector.ByLog && e.omits(r, a.Name) {
			t.Notices = append(t.Notices, fmt.Sprintf("the generated column %q is left out, because the server does not publish it", a.Name))
			continue
		}
		columns = append(columns, a)
		t.Columns = append(t.Columns, change.Column{Name: a.Name, ID: a.Number, Type: types.Natural(a.Type, a.Typmod, a.Dims), Native: a.Native})
		define(&t.Columns[len(t.Columns)-1], definitions[a.Type])
	}
	for _, name := range key {
		t.Key = append(t.Key, slices.IndexFunc(columns, func(a attribute) bool { return a.Name == name }))
	}
	t.Stamp = e.stamp(t, r, columns, types).String()
	return t
}

func tableID(oid uint32) string { return strconv.FormatUint(uint64(oid), 10) }

// oidOf undoes tableID. No relation has the OID that it returns for other text.
func oidOf(s *change.Schema) uint32 {
	oid, _ := strconv.ParseUint(s.ID, 10, 32)
	return uint32(oid)
}

// unreadable returns the fault of a relation whose rows the role cannot all read.
func (e *environment) unreadable(r *relation) error {
	var whys, fixes []string
	add := func(applies bool, why, fix string) {
		if applies {
			whys, fixes = append(whys, why), append(fixes, fix)
		}
	}
	role := quote(e.Role)
	add(!r.MayUse, "the role lacks USAGE on its schema", "GRANT USAGE ON SCHEMA "+quote(r.Schema)+" TO "+role+";")
	add(!r.MaySelect, "the role lacks SELECT on it", "GRANT SELECT ON "+r.quoted()+" TO "+role+";")
	add(r.Filtered, "row-level security would hide rows from the role", "ALTER ROLE "+role+" BYPASSRLS;")
	add(!r.Populated, "it has not been populated", "REFRESH MATERIALIZED VIEW "+r.quoted()+";")
	if whys == nil {
		return nil
	}
	return change.Faultf(change.StopTable, "%s cannot be read: %s", r.name(), strings.Join(whys, ", and ")).WithFix("%s", strings.Join(fixes, "\n"))
}

// omits reports whether a column is missing from the log.
func (e *environment) omits(r *relation, column string) bool {
	return slices.Contains(r.Virtual, column) || !e.publishesStored() && slices.Contains(r.Stored, column)
}

func (e *environment) omitsAny(r *relation, columns []string) bool {
	return slices.ContainsFunc(columns, func(c string) bool { return e.omits(r, c) })
}

var notTables = map[string]string{"v": "a view", "m": "a materialized view", "f": "a foreign table"}

// streamKey returns the key by which the log names r's rows, which is nil where
// it has them whole. Otherwise it says why the log cannot serve r, or why
// publishing r would make the server refuse updates.
func (e *environment) streamKey(r *relation) (key []string, why, fix string) {
	if !e.omitsAny(r, r.Key) {
		key = r.Key
	}
	var fixes []string
	for _, leaf := range r.leaves() {
		problem, statement := e.unfit(leaf, key)
		if problem == "" {
			continue
		}
		if why = "it " + problem; leaf != r {
			why = fmt.Sprintf("its partition %s %s", leaf.name(), problem)
		}
		if statement == "" {
			return nil, why, ""
		}
		fixes = append(fixes, statement)
	}
	return key, why, strings.Join(fixes, "\n")
}

// unfit says what keeps a relation that holds rows from logging its changes under key.
func (e *environment) unfit(r *relation, key []string) (problem, fix string) {
	alter := "ALTER TABLE " + r.quoted()
	// From version 18 the server refuses updates unless the whole identity is published.
	fullBreaks := e.Version >= 180000 && (len(r.Virtual) > 0 || e.omitsAny(r, r.Stored))
	fix = alter + " REPLICA IDENTITY FULL;"
	switch {
	case r.Identity != "i" && len(key) > 0 && containsAll(r.Key, key):
		fix = alter + " REPLICA IDENTITY DEFAULT;"
	case e.Version >= 180000 && len(r.Virtual) == 0 && e.omitsAny(r, r.Stored):
		fix = e.setOptions() + "\n" + fix
	case fullBreaks:
		fix = "give the table a primary key that is not deferrable, and REPLICA IDENTITY DEFAULT"
	}
	switch {
	case notTables[r.Kind] != "":
		return "is " + notTables[r.Kind], ""
	case !r.Logged:
		return "is unlogged", alter + " SET LOGGED;"
	case r.Identity == "f" && fullBreaks:
		return "has REPLICA IDENTITY FULL and a generated column that the server does not publish", fix
	case r.Identity == "f":
		return "", ""
	case r.Identity == "n":
		return "has REPLICA IDENTITY NOTHING", fix
	case len(r.Key) == 0:
		return "has no replica identity: no primary key, or only a deferrable one", fix
	case e.omitsAny(r, r.Key):
		return "has a generated column in its key, which the server does not publish", fix
	case len(key) == 0 || !containsAll(r.Key, key):
		return "has a replica identity that is not a key of the whole table", fix
	}
	return "", ""
}

func containsAll(set, members []string) bool {
	return !slices.ContainsFunc(members, func(m string) bool { return !slices.Contains(set, m) })
}
