package postgres

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/sourcetest"
	"github.com/tailrace/tailrace/internal/lab"
)

func TestMain(m *testing.M) { os.Exit(lab.Main(m)) }

func TestSourceContract(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		sourcetest.Run(t, func(t *testing.T) sourcetest.System {
			url := lab.SharedPostgres(t, version).NewDatabase(t)
			return sourcetest.System{
				Open: func() (connector.Source, error) {
					return Kind.OpenSource(t.Context(), connector.Config{URL: url, Pipeline: "test"})
				},
				Exec: func(sql string) error {
					conn, err := pgconn.Connect(t.Context(), url)
					if err != nil {
						return err
					}
					return errors.Join(conn.Exec(t.Context(), sql).Close(), conn.Close(t.Context()))
				},
				Schema:  "public",
				Keyless: "ALTER TABLE %s REPLICA IDENTITY FULL",
			}
		})
	})
}

func eachVersion(t *testing.T, test func(t *testing.T, version int)) {
	for _, version := range lab.Versions {
		t.Run(fmt.Sprint("pg", version), func(t *testing.T) {
			t.Parallel()
			test(t, version)
		})
	}
}

// fixture is a database and a source for it.
type fixture struct {
	*testing.T
	version int
	admin   string // the superuser's URL
	src     *source
	logged  *logText
}

// eachServer runs a test in a fresh database of each version, after the statements.
func eachServer(t *testing.T, statements string, test func(f *fixture)) {
	eachVersion(t, func(t *testing.T, version int) {
		test(newFixture(t, version, lab.SharedPostgres(t, version).NewDatabase(t), statements))
	})
}

func newFixture(t *testing.T, version int, url, statements string) *fixture {
	f := &fixture{T: t, version: version, admin: url, logged: new(logText)}
	f.exec(statements)
	f.open(url, nil)
	return f
}

// open replaces the source, as a new run would.
func (f *fixture) open(url string, settings map[string]string) {
	f.Helper()
	log := slog.New(slog.NewTextHandler(f.logged, &slog.HandlerOptions{Level: slog.LevelDebug}))
	src, err := Kind.OpenSource(f.Context(), connector.Config{URL: url, Settings: settings, Pipeline: "test", Log: log})
	f.must(err)
	f.src = src.(*source)
	f.Cleanup(func() { f.must(src.Close()) })
}

// role makes a role of its own for the database, and returns its name and URL.
func (f *fixture) role(options string) (name, address string) {
	u, err := url.Parse(f.admin)
	f.must(err)
	name = "reader_" + u.Path[1:]
	f.exec("CREATE ROLE " + name + " LOGIN " + options)
	u.User = url.User(name)
	return name, u.String()
}

func withQuery(address, parameters string) string {
	if strings.Contains(address, "?") {
		return address + "&" + parameters
	}
	return address + "?" + parameters
}

func (f *fixture) must(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

// exec runs each argument as a transaction of the superuser.
func (f *fixture) exec(statements ...string) {
	f.Helper()
	for _, sql := range statements {
		lab.Exec(f, f.admin, sql)
	}
}

// fix runs a printed fix, a line at a time.
func (f *fixture) fix(fix string) {
	f.Helper()
	if fix == "" {
		f.Fatal("there is no fix")
	}
	f.exec(strings.Split(fix, "\n")...)
}

// session runs statements on a connection that stays open, and returns it.
func (f *fixture) session(sql string) *pgconn.PgConn {
	f.Helper()
	conn, err := pgconn.Connect(f.Context(), f.admin)
	f.must(err)
	f.Cleanup(func() { _ = conn.Close(context.Background()) })
	f.must(conn.Exec(f.Context(), sql).Close())
	return conn
}

func (f *fixture) expect(got []string, want ...string) {
	f.Helper()
	if !slices.Equal(got, want) {
		f.Fatalf("got  %.200q\nwant %.200q", got, want)
	}
}

func (f *fixture) expectQuery(sql string, want ...string) {
	f.Helper()
	f.expect(lab.Query(f, f.admin, sql), want...)
}

// expectFault checks an error's class, and that its text or fix has each phrase.
func (f *fixture) expectFault(err error, class change.Class, phrases ...string) {
	f.Helper()
	if err == nil || change.ClassOf(err) != class {
		f.Fatalf("got %v of class %d, want class %d", err, change.ClassOf(err), class)
	}
	for _, phrase := range phrases {
		if text := err.Error() + "\n" + change.FixOf(err); !strings.Contains(text, phrase) {
			f.Fatalf("%q lacks %q", text, phrase)
		}
	}
}

func (f *fixture) eventually(what string, holds func() bool) {
	f.Helper()
	for start := time.Now(); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Since(start) > time.Minute {
			f.Fatalf("gave up waiting until %s", what)
		}
	}
}

// await waits until a query returns true.
func (f *fixture) await(sql string) {
	f.Helper()
	f.eventually(sql, func() bool {
		return slices.Equal(lab.Query(f, f.admin, "SELECT (("+sql+") IS TRUE)::int"), []string{"1"})
	})
}

func (f *fixture) table(name string) connector.Table {
	f.Helper()
	return sourcetest.Discover(f, f.src, name)[0]
}

func (f *fixture) load(name string) (*sourcetest.Model, change.Position) {
	f.Helper()
	models, cut := sourcetest.Load(f, f.src, name)
	return models[0], cut
}

func (f *fixture) catchUp(from change.Position, models ...*sourcetest.Model) *sourcetest.Sink {
	f.Helper()
	return sourcetest.CatchUp(f, f.src, from, models...)
}

// expectExact compares a streamed copy with a fresh load.
func (f *fixture) expectExact(m *sourcetest.Model) {
	f.Helper()
	snap, schemas := sourcetest.Snapshot(f, f.src, false, m.Schema.Name.Table)
	defer snap.Close()
	fresh, err := sourcetest.Copy(f.Context(), snap, schemas[0])
	f.must(err)
	m.Expect(f, fresh.Rows()...)
}

// logText collects what a source logs.
type logText struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *logText) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logText) has(phrase string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Contains(l.text.String(), phrase)
}
