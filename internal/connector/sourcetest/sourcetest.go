// Package sourcetest checks that a connector.Source keeps its contract. Its
// Sink, Model and driving functions also serve a connector's own tests.
package sourcetest

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// System is one fresh, empty database. The cases use standard SQL with quoted
// names, and the types BIGINT, TEXT, BOOLEAN, DOUBLE PRECISION and DECIMAL.
type System struct {
	// Open returns a new source for the database, always for the same
	// pipeline. The suite closes it.
	Open func() (connector.Source, error)
	// Exec runs statements, separated by semicolons, on one connection. They
	// may hold BEGIN, SAVEPOINT, COMMIT and ROLLBACK.
	Exec func(sql string) error
	// Schema is where a table with an unqualified name is created.
	Schema string
	// Keyless is the statement that lets the table %s stream although it has
	// no key, or "" if none is needed.
	Keyless string
	// Merges is set if the source may deliver several transactions as one.
	Merges bool
}

// Run runs every case, each on a system of its own.
func Run(t *testing.T, fresh func(t *testing.T) System) {
	for _, c := range []struct {
		name string
		run  func(*fixture)
	}{
		{"Discover", discover},
		{"OddNames", oddNames},
		{"SnapshotIsOnePointInTime", onePointInTime},
		{"ChunksServeALaterSnapshot", laterSnapshot},
		{"Lookup", lookup},
		{"OtherTypes", otherTypes},
		{"HandOverUnderWrites", handOver},
		{"WholeTransactionsInOrder", wholeTransactions},
		{"Rollbacks", rollbacks},
		{"KeyChanges", keyChanges},
		{"Keyless", keyless},
		{"NewColumn", newColumn},
		{"NewColumnWrittenAtOnce", newColumnWritten},
		{"NewColumnWithDefault", newColumnDefault},
		{"Drift", drift},
		{"IdleAndCancel", idle},
		{"SideStream", sideStream},
		{"Acknowledge", acknowledge},
		{"RetainExactly", retainExactly},
		{"Recognise", recognise},
		{"Remove", remove},
	} {
		t.Run(c.name, func(t *testing.T) { c.run(newFixture(t, fresh)) })
	}
}

type fixture struct {
	*testing.T
	sys   System
	fresh func(*testing.T) System
	src   connector.Source
}

func newFixture(t *testing.T, fresh func(*testing.T) System) *fixture {
	f := &fixture{T: t, sys: fresh(t), fresh: fresh}
	var err error
	f.src, err = f.sys.Open()
	must(t, err)
	t.Cleanup(func() { must(t, f.src.Close()) })
	return f
}

// restart replaces the source, as a new run would.
func (f *fixture) restart() {
	f.Helper()
	src, err := f.sys.Open()
	must(f, err)
	must(f, f.src.Close())
	f.src = src
}

// exec runs each of its arguments by itself.
func (f *fixture) exec(scripts ...string) {
	f.Helper()
	for _, sql := range scripts {
		if err := f.sys.Exec(sql); err != nil {
			f.Fatalf("%.200s: %v", sql, err)
		}
	}
}

const createPets = `CREATE TABLE pets (id BIGINT PRIMARY KEY, name TEXT); INSERT INTO pets VALUES (1, 'Rex'), (2, 'Tom')`

// pets creates and loads a table of two rows.
func (f *fixture) pets() (*Model, change.Position) {
	f.Helper()
	f.exec(createPets)
	models, cut := Load(f, f.src, "pets")
	return models[0], cut
}

func (f *fixture) createKeyless(name, columns string) {
	f.Helper()
	f.exec(fmt.Sprintf("CREATE TABLE %s (%s)", name, columns))
	if f.sys.Keyless != "" {
		f.exec(fmt.Sprintf(f.sys.Keyless, name))
	}
}

// fill inserts the rows (i, 'xx…') for i from first to last, and returns them as a Model prints them.
func (f *fixture) fill(table string, first, last int) []string {
	f.Helper()
	pad := strings.Repeat("x", 100)
	f.exec(fmt.Sprintf(`WITH RECURSIVE n(i) AS (SELECT %d UNION ALL SELECT i + 1 FROM n WHERE i < %d)
		INSERT INTO %s SELECT i, '%s' FROM n`, first, last, table, pad))
	var rows []string
	for i := first; i <= last; i++ {
		rows = append(rows, fmt.Sprintf("%d|%q", i, pad))
	}
	return rows
}

func (f *fixture) expectLines(got []string, want ...string) {
	f.Helper()
	if !slices.Equal(got, want) {
		f.Fatalf("got  %q\nwant %q", got, want)
	}
}

func (f *fixture) expectClass(err error, class change.Class) {
	f.Helper()
	if err == nil || change.ClassOf(err) != class {
		f.Fatalf("got %v of class %d, want a fault of class %d", err, change.ClassOf(err), class)
	}
}
