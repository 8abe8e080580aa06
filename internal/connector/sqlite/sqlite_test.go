package sqlite

import (
	"database/sql"
	"path/filepath"
	"testing"

	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/sourcetest"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// app is an application with its database, and a source that reads it.
type app struct {
	testing.TB
	path string
	db   *sql.DB
	src  connector.Source
}

func newApp(t testing.TB, journal string, scripts ...string) *app {
	a := &app{TB: t, path: filepath.Join(t.TempDir(), "app.db")}
	a.connect()
	a.exec("PRAGMA journal_mode = "+journal, "VACUUM")
	a.exec(scripts...)
	a.src = a.open("test")
	return a
}

func (a *app) connect() {
	db, err := sql.Open("sqlite", a.path+"?_pragma=busy_timeout(10000)&_pragma=synchronous(off)&_pragma=trusted_schema(off)&_pragma=foreign_keys(on)")
	must(a, err)
	db.SetMaxOpenConns(1)
	a.Cleanup(func() { must(a, db.Close()) })
	a.db = db
}

func (a *app) open(pipeline string) connector.Source {
	src, err := Kind.OpenSource(a.Context(), connector.Config{URL: "sqlite:" + a.path, Pipeline: pipeline, Cache: filepath.Join(filepath.Dir(a.path), "cache")})
	must(a, err)
	return src
}

func (a *app) exec(scripts ...string) {
	a.Helper()
	for _, script := range scripts {
		if _, err := a.db.Exec(script); err != nil {
			a.Fatalf("%.200s: %v", script, err)
		}
	}
}

func TestContract(t *testing.T) {
	for _, journal := range []string{"wal", "delete"} {
		t.Run(journal, func(t *testing.T) {
			sourcetest.Run(t, func(t *testing.T) sourcetest.System {
				a := newApp(t, journal)
				return sourcetest.System{
					Open:   func() (connector.Source, error) { return a.open("test"), nil },
					Exec:   func(script string) error { _, err := a.db.Exec(script); return err },
					Schema: "main",
					Merges: true,
				}
			})
		})
	}
}
