package sqlite

import (
	"bytes"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/change"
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

// rows reads a table through database/sql, and prints it as a Model does. It
// serves tables of integers and text.
func (a *app) rows(s *change.Schema) []string {
	a.Helper()
	result, err := a.db.Query("SELECT * FROM " + quote(s.Name.Table))
	must(a, err)
	defer result.Close()
	var rows []string
	for result.Next() {
		values, into := make([]sql.NullString, len(s.Columns)), make([]any, len(s.Columns))
		for i := range into {
			into[i] = &values[i]
		}
		must(a, result.Scan(into...))
		cells := make([]string, len(values))
		for i, v := range values {
			if cells[i] = v.String; !v.Valid {
				cells[i] = "NULL"
			} else if s.Columns[i].Type.IsText() {
				cells[i] = strconv.Quote(v.String)
			}
		}
		rows = append(rows, strings.Join(cells, "|"))
	}
	must(a, result.Err())
	return rows
}

// mirror follows the table t as the engine would.
type mirror struct {
	*app
	*sourcetest.Model
	at change.Position
}

func (a *app) mirror() *mirror {
	a.Helper()
	models, cut := sourcetest.Load(a, a.src, "t")
	return &mirror{a, models[0], cut}
}

// sync catches up, checks the copy, and returns why it had to reload, if it had to.
func (m *mirror) sync() (why string) {
	m.Helper()
	must(m, m.src.Recognise(m.Context(), m.at))
	earliest := sourcetest.Retain(m, m.src, "t")
	switch now := sourcetest.Discover(m, m.src, "t")[0].Schema; {
	case m.at.Before(earliest):
		why = "gap"
	case !now.Extends(m.Schema):
		why = "shape"
	case !now.Equal(m.Schema):
		var err error
		why, err = m.src.Unlogged(m.Context(), m.Schema, now)
		must(m, err)
		m.Schema = now
	}
	if why == "" {
		m.at = sourcetest.CatchUp(m, m.src, m.at, m.Model).Position
		if change.ClassOf(m.Fault) == change.Reload {
			why = m.Fault.Error()
		}
	}
	if why != "" {
		*m = *m.mirror()
	}
	m.Expect(m, m.rows(m.Schema)...)
	return why
}

func expectClass(t testing.TB, err error, class change.Class, text string) {
	t.Helper()
	if err == nil || change.ClassOf(err) != class || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v of class %d, want %q of class %d", err, change.ClassOf(err), text, class)
	}
}

func TestOpen(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	for _, url := range []string{"sqlite:a b?.db", "sqlite:./a b?.db", "sqlite://" + dir + "/a b?.db"} {
		if address, err := Kind.Address(url); err != nil || address != "sqlite:"+filepath.Join(dir, "a b?.db") {
			t.Errorf("the address of %s is %q, %v", url, address, err)
		}
	}
	for url, text := range map[string]string{"sqlite:": "no file", "sqlite:absent.db": "no such file", "sqlite::memory:": "no such file", "sqlite:.": "not a file"} {
		_, err := Kind.OpenSource(t.Context(), connector.Config{URL: url})
		expectClass(t, err, change.Usage, text)
	}
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Fatalf("opening created %v", left)
	}
	must(t, os.WriteFile("notes.txt", []byte(strings.Repeat("not a database\n", 100)), 0o600))
	src, err := Kind.OpenSource(t.Context(), connector.Config{URL: "sqlite:notes.txt"})
	must(t, err)
	_, err = src.Discover(t.Context(), func(change.Name) bool { return true })
	expectClass(t, err, change.StopJob, "not a database")
}

func TestDiscoverCapture(t *testing.T) {
	a := newApp(t, "wal", `CREATE TABLE plain (id INTEGER PRIMARY KEY AUTOINCREMENT, twice INT AS (id * 2));
		CREATE VIEW seen AS SELECT id, id + 1 AS next FROM plain;
		CREATE VIEW broken AS SELECT * FROM absent;
		CREATE VIRTUAL TABLE search USING fts5(body);
		CREATE TABLE early (n INT); CREATE TRIGGER early BEFORE UPDATE ON early BEGIN UPDATE early SET n = 1; END;
		CREATE TABLE loop (n INT UNIQUE, up INT REFERENCES LOOP(n) ON UPDATE CASCADE);
		CREATE TABLE truth (id INTEGER PRIMARY KEY, "true" INT);
		INSERT INTO plain DEFAULT VALUES; INSERT INTO search VALUES ('hello')`)
	tables, err := a.src.Discover(t.Context(), func(change.Name) bool { return true })
	must(t, err)
	var got []string
	for _, table := range tables {
		got = append(got, fmt.Sprint(table.Name.Table, " ", table.Capture, " ", table.Fault != nil))
	}
	want := "broken reload true, early reload false, loop reload false, plain trigger false, search reload false, seen reload false, truth reload false"
	if list(got) != want {
		t.Fatalf("got  %s\nwant %s", list(got), want)
	}
	snap, schemas := sourcetest.Snapshot(t, a.src, false, "plain", "seen", "search")
	defer snap.Close()
	for i, row := range []string{`1|2`, `1|"2"`, `"hello"`} {
		m, err := sourcetest.Copy(t.Context(), snap, schemas[i])
		must(t, err)
		m.Expect(t, row)
	}
}

func TestLoadLeavesTheFileAlone(t *testing.T) {
	for _, journal := range []string{"wal", "delete"} {
		a := newApp(t, journal, "CREATE TABLE t (id INTEGER PRIMARY KEY); INSERT INTO t VALUES (1)")
		must(t, a.db.Close())
		before, err := os.ReadFile(a.path)
		must(t, err)
		snap, schemas := sourcetest.Snapshot(t, a.src, false, "t")
		m, err := sourcetest.Copy(t.Context(), snap, schemas[0])
		must(t, errors.Join(err, snap.Close()))
		m.Expect(t, "1")
		after, err := os.ReadFile(a.path)
		must(t, err)
		beside, _ := filepath.Glob(a.path + "-*")
		cached, _ := filepath.Glob(filepath.Join(filepath.Dir(a.path), "cache", "*"))
		if !bytes.Equal(before, after) || len(beside)+len(cached) > 0 {
			t.Fatalf("%s: a load changed the file, or left %q and %q", journal, beside, cached)
		}
	}
}

func TestChunksAfterVacuum(t *testing.T) {
	a := newApp(t, "wal", `CREATE TABLE t (k TEXT PRIMARY KEY); CREATE TABLE w (k INT PRIMARY KEY) WITHOUT ROWID;
		WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 100000) INSERT INTO t SELECT i FROM n;
		INSERT INTO w SELECT k FROM t; INSERT INTO w VALUES (-9223372036854775808), (9223372036854775807)`)
	first, schemas := sourcetest.Snapshot(t, a.src, false, "t", "w")
	defer first.Close()
	var chunks []connector.Chunk
	for _, s := range []*change.Schema{schemas[1], schemas[0]} {
		var err error
		if chunks, err = first.Split(t.Context(), s, 2); err != nil || len(chunks) != 2 {
			t.Fatalf("the chunks of %s are %q, %v", s.Name, chunks, err)
		}
		m, err := sourcetest.Copy(t.Context(), first, s)
		must(t, err)
		m.Expect(t, a.rows(s)...)
	}
	a.exec("VACUUM")
	second, _ := sourcetest.Snapshot(t, a.src, false, "t")
	defer second.Close()
	expectClass(t, second.Copy(t.Context(), schemas[0], chunks[0], nil), change.Reload, "renumbered")
}

func BenchmarkRead(b *testing.B) {
	const rows = 200_000
	a := newApp(b, "wal", "CREATE TABLE t (id INTEGER PRIMARY KEY, n INT, price DECIMAL(10,2), weight REAL, name TEXT, at DATETIME)")
	m := a.mirror()
	a.exec(fmt.Sprintf(`WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < %d)
		INSERT INTO t SELECT i, i * 7, i / 100.0, i / 3.0, 'customer ' || i, datetime(i, 'unixepoch') FROM n`, rows))
	snap, _ := sourcetest.Snapshot(b, a.src, true, "t")
	defer snap.Close()
	for name, read := range map[string]func() error{
		"Load": func() error { return snap.Copy(b.Context(), m.Schema, "{}", func(*change.Batch) error { return nil }) },
		"Stream": func() error {
			return a.src.Stream(b.Context(), m.at, true, &drain{batches: []*change.Batch{change.NewBatch(m.Schema)}})
		},
	} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if err := read(); !errors.Is(err, io.EOF) {
					must(b, err)
				}
			}
			b.ReportMetric(rows*float64(b.N)/b.Elapsed().Seconds(), "rows/s")
		})
	}
}

// drain is a sink that discards one transaction.
type drain struct {
	connector.Sink
	batches []*change.Batch
}

func (*drain) Begin(change.Txn) error       { return nil }
func (*drain) Commit(change.Position) error { return io.EOF }

func (d *drain) Batches(string) ([]*change.Batch, error) {
	if d.batches[0].Len() == 4096 {
		d.batches[0].Truncate(0)
	}
	return d.batches, nil
}
