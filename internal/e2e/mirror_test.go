package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tailrace/tailrace/internal/lab"
)

// mirror is a pipeline from a PostgreSQL database to the Delta tables in the folder lake.
type mirror struct {
	*pipeline
	// source is the superuser's URL, which need not be the pipeline's.
	source string
}

// newMirror runs setup in a new database, and defines a pipeline with the default settings.
func newMirror(t *testing.T, pg *lab.Postgres, setup string) *mirror {
	source := pg.NewDatabase(t)
	lab.Exec(t, source, setup)
	return &mirror{newPipeline(t, source, "delta:lake"), source}
}

// newest is the shared server for tests that do not depend on the version. A test that
// holds a transaction open needs its own, since that keeps every load on a server waiting.
func newest(t *testing.T) *lab.Postgres { return lab.SharedPostgres(t, newestVersion) }

var newestVersion = lab.Versions[len(lab.Versions)-1]

// twoTables is the setup that most tests start from.
const twoTables = `
CREATE TABLE a (id int PRIMARY KEY, v text);
CREATE TABLE b (id int PRIMARY KEY, v text);
INSERT INTO a SELECT i, 'first' FROM generate_series(1, 10) i;
INSERT INTO b TABLE a;`

// largeTable adds a table that loads in several chunks.
const largeTable = `
CREATE TABLE large (id int PRIMARY KEY, v text);
INSERT INTO large SELECT i, repeat(md5(i::text), 12) FROM generate_series(1, 20000) i;
ANALYZE;`

func eachVersion(t *testing.T, test func(t *testing.T, version int)) {
	t.Parallel()
	for _, version := range lab.Versions {
		t.Run(fmt.Sprint(version), func(t *testing.T) {
			t.Parallel()
			test(t, version)
		})
	}
}

// useFile swaps the URLs for a pipeline file, in which %s is the source's URL.
func (m *mirror) useFile(format string) {
	m.define(format, m.source)
	m.args = []string{"pipeline.yaml"}
}

// throughProxy puts a proxy between the pipeline and its source.
func (m *mirror) throughProxy() *proxy {
	network := startProxy(m.t, m.args[0])
	m.args[0] = network.url
	return network
}

func (m *mirror) sql(statements string) []string {
	m.t.Helper()
	return lab.Query(m.t, m.source, statements)
}

// holds reports whether a condition in SQL is true.
func (m *mirror) holds(condition string) bool {
	m.t.Helper()
	rows := m.sql("SELECT " + condition)
	return len(rows) == 1 && rows[0] == "t"
}

// ourSlot is the pipeline's slot, as a FROM clause.
const ourSlot = " FROM pg_replication_slots WHERE database = current_database() AND NOT temporary"

func (m *mirror) awaitFreeSlot() {
	m.t.Helper()
	eventually(m.t, "the slot to be free", func() bool { return m.holds("NOT bool_or(active)" + ourSlot) })
}

// copies pairs tables of the schema public with their folders in a lake.
func (m *mirror) copies(lake string, tables ...string) (all []lab.Mirror) {
	for _, table := range tables {
		all = append(all, lab.Mirror{Relation: table, DeltaDir: m.path(lake + "/public/" + table)})
	}
	return all
}

func (m *mirror) compare(wait time.Duration, copies []lab.Mirror) {
	m.t.Helper()
	if diff := lab.MirrorDiffs(m.t, m.source, wait, copies...); diff != "" {
		m.t.Fatal(diff)
	}
}

// requireExact fails the test unless deltalake reads just the source's rows.
func (m *mirror) requireExact(tables ...string) {
	m.t.Helper()
	m.compare(0, m.copies("lake", tables...))
}

// awaitExact gives a run time to get there.
func (m *mirror) awaitExact(tables ...string) {
	m.t.Helper()
	m.compare(patience, m.copies("lake", tables...))
}

// commits counts the entries in the log of a Delta table such as lake/public/a.
func (p *pipeline) commits(table string) int {
	entries, err := filepath.Glob(p.path(table + "/_delta_log/*.json"))
	must(p.t, err)
	return len(entries)
}

func (p *pipeline) requireNoReload() {
	p.t.Helper()
	if strings.Contains(p.logs(), ": reloading") {
		p.t.Fatal("a table was reloaded, which hides what the log should have brought")
	}
}

// backUp copies a folder, and returns a function that puts the copy in its place.
func backUp(t *testing.T, dir string) (restore func()) {
	saved := t.TempDir()
	must(t, os.CopyFS(saved, os.DirFS(dir)))
	return func() {
		must(t, os.Rename(dir, filepath.Join(t.TempDir(), "replaced")))
		must(t, os.Rename(saved, dir))
	}
}
