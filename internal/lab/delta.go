package lab

import (
	_ "embed"
	"encoding/json"
	"fmt"
	"slices"
	"testing"
	"time"
)

//go:embed read_delta.py
var readDelta string

// RequireMirror fails the test unless MirrorDiff finds nothing.
func RequireMirror(t testing.TB, pgURL, relation, deltaDir string) {
	t.Helper()
	if diff := MirrorDiff(t, pgURL, relation, deltaDir); diff != "" {
		t.Fatal(diff)
	}
}

// MirrorDiff compares a Delta table with a PostgreSQL relation as multisets of
// rows, and describes the first few differences; it returns "" if there are
// none. The relation is SQL: public.orders, or (SELECT id FROM orders) o.
//
// Columns are matched by position, and their names and types are not checked.
// A string column must hold PostgreSQL's text for the value, and an infinite
// date or timestamp the last or first moment of the years 1 to 9999.
func MirrorDiff(t testing.TB, pgURL, relation, deltaDir string) string {
	t.Helper()
	return MirrorDiffs(t, pgURL, 0, Mirror{relation, deltaDir})
}

// Mirror is a relation and its copy.
type Mirror struct{ Relation, DeltaDir string }

// MirrorDiffs is MirrorDiff for many tables, at the cost of one start of Python.
// Until the wait is over, it compares a table that differs again.
func MirrorDiffs(t testing.TB, pgURL string, wait time.Duration, mirrors ...Mirror) string {
	t.Helper()
	var paths []string
	for _, version := range Versions {
		paths = append(paths, postgresPaths(version, "psql")...)
	}
	psql := firstInstalled(t, postgresEnv(Versions[0]), paths...)
	args := []string{"diff", psql, pgURL, fmt.Sprint(wait.Seconds())}
	for _, m := range mirrors {
		args = append(args, m.Relation, m.DeltaDir)
	}
	return string(Python(t, readDelta, args...))
}

// DeltaRows runs a query in deltalake, which sees the table as t. It returns
// the rows sorted, each as its values' text joined by "|", with NULL as NULL.
//
// Avoid count(*) and LIMIT: deltalake can get the first wrong on a table of
// several files, and counts deleted rows towards the second.
func DeltaRows(t testing.TB, deltaDir, sql string) []string {
	t.Helper()
	var rows []string
	must(t, json.Unmarshal(Python(t, readDelta, "rows", deltaDir, sql), &rows))
	slices.Sort(rows)
	return rows
}
