package sqlite

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector/sourcetest"
)

const (
	createT = "CREATE TABLE t (id INTEGER PRIMARY KEY, code TEXT, n INT)"
	fillT   = "INSERT INTO t VALUES (1, 'a', 1), (2, 'b', 2), (3, 'c', 3)"
)

// text returns the result of a query with one value.
func (a *app) text(sql string) (text string) {
	a.Helper()
	must(a, a.db.QueryRow(sql).Scan(&text))
	return text
}

func TestSchemaChanges(t *testing.T) {
	n := namesFor("test")
	for name, c := range map[string]struct{ script, why string }{
		"vacuum":               {"UPDATE t SET n = 9 WHERE id = 1; VACUUM; VACUUM", ""},
		"other tables":         {"CREATE TABLE u (n); CREATE INDEX i ON t (n); CREATE TABLE w (n); UPDATE t SET n = NULL", ""},
		"empty columns":        {"ALTER TABLE t ADD x INT; ALTER TABLE t ADD y TEXT; UPDATE t SET n = 5", ""},
		"unused unique index":  {"CREATE UNIQUE INDEX u ON t (code)", ""},
		"trigger":              {"CREATE TRIGGER x AFTER INSERT ON t BEGIN UPDATE t SET n = 0; END; INSERT INTO t VALUES (4, 'd', 4)", ""},
		"written column":       {"ALTER TABLE t ADD x INT; UPDATE t SET x = 1", `"x" may hold`},
		"default":              {"ALTER TABLE t ADD x INT DEFAULT 3", `"x" may hold`},
		"generated column":     {"ALTER TABLE t ADD x INT AS (n + 1)", `"x" may hold`},
		"unique index":         {"CREATE UNIQUE INDEX u ON t (code); REPLACE INTO t VALUES (4, 'a', 4)", "unique index"},
		"drop and add":         {"ALTER TABLE t DROP n; ALTER TABLE t ADD n INT; UPDATE t SET n = 1 WHERE id = 1", "added again"},
		"drop and add two":     {"ALTER TABLE t DROP n; ALTER TABLE t ADD n INT; ALTER TABLE t ADD x INT; CREATE TABLE u (n)", "added again"},
		"rename and back":      {"ALTER TABLE t RENAME code TO x; UPDATE t SET x = 'z' WHERE id = 1; ALTER TABLE t RENAME x TO code", "dropped or renamed"},
		"recreate":             {"DROP TABLE t;" + createT, "replaced"},
		"swap":                 {strings.Replace(createT, " t ", " x ", 1) + "; INSERT INTO x SELECT id, code, 0 FROM t; DROP TABLE t; ALTER TABLE x RENAME TO t", "replaced"},
		"rename away":          {"ALTER TABLE t RENAME TO x;" + createT + "; UPDATE x SET n = 0", "replaced"},
		"dropped trigger":      {"DROP TRIGGER " + n.prefix + "1_update; UPDATE t SET n = 0", "triggers were dropped"},
		"restored triggers":    {"DROP TABLE t;" + createT + "; INSERT INTO t VALUES (7, 'x', 7); TRIGGERS", "replaced"},
		"trigger that ignores": {"CREATE TRIGGER x AFTER DELETE ON t BEGIN SELECT RAISE(IGNORE); END; DELETE FROM t WHERE id = 1", "hidden"},
		"dropped log":          {"DROP TABLE " + n.log, "gap"},
		"emptied log":          {"UPDATE t SET n = 0; DELETE FROM " + n.log + "; DELETE FROM t WHERE id = 1", "gap"},
	} {
		t.Run(name, func(t *testing.T) {
			a := newApp(t, "wal", createT, fillT)
			m := a.mirror()
			a.exec(strings.Replace(c.script, "TRIGGERS", a.text("SELECT group_concat(sql, ';') FROM sqlite_master WHERE type = 'trigger' AND tbl_name = 't'"), 1))
			if now := sourcetest.Discover(t, a.src, "t")[0]; now.Stamp == m.Schema.Stamp {
				t.Fatal("the stamp has not changed")
			}
			before := m.at
			if why := m.sync(); (why == "") != (c.why == "") || !strings.Contains(why, c.why) {
				t.Fatalf("reloaded because %q, want %q", why, c.why)
			}
			a.src = a.open("test")
			must(t, a.src.Recognise(t.Context(), before))
			a.exec("REPLACE INTO t(id, code, n) VALUES (8, 'b', 8)")
			if why := m.sync(); why != "" {
				t.Fatalf("reloaded again because %q", why)
			}
		})
	}
}

func TestSchemaChangeJustAfterRetain(t *testing.T) {
	a := newApp(t, "wal", createT, fillT)
	m := a.mirror()
	for _, c := range []struct {
		script string
		reload bool
	}{{"CREATE TABLE u (n)", false}, {"CREATE UNIQUE INDEX i ON t (code); REPLACE INTO t VALUES (4, 'a', 4)", true}} {
		a.exec(c.script)
		now := sourcetest.Discover(t, a.src, "t")[0].Schema
		if sourcetest.Discover(t, a.src, "t")[0].Equal(now) {
			t.Fatal("an unsettled stamp repeats, so the engine may never call Retain")
		}
		if why, err := a.src.Unlogged(t.Context(), m.Schema, now); err != nil || (why != "") != c.reload {
			t.Fatalf("%s: Unlogged returned %q, %v", c.script, why, err)
		}
	}
}

func TestKeyThatStopsBeingOne(t *testing.T) {
	for _, values := range []string{"(NULL, 1), (NULL, 1)", "(x'61', 1), ('X''61''', 1)"} {
		a := newApp(t, "wal", "CREATE TABLE t (k TEXT PRIMARY KEY, n INT); INSERT INTO t VALUES ('b', 1)")
		m := a.mirror()
		a.exec("INSERT INTO t VALUES " + values)
		sourcetest.CatchUp(t, a.src, m.at, m.Model)
		expectClass(t, m.Fault, change.Reload, "without a key")
		if m = a.mirror(); len(m.Schema.Key) > 0 || len(m.Rows()) != 3 {
			t.Fatalf("the rows are %q", m.Rows())
		}
		a.src = a.open("test")
		a.exec("DELETE FROM t WHERE rowid > 1")
		if why := m.sync(); why != "" {
			t.Fatalf("reloaded because %q", why)
		}
	}
}

func TestReplacedFile(t *testing.T) {
	for _, name := range []string{"plain file", "another's log", "backup", "backup written past"} {
		for _, inPlace := range []bool{false, true} {
			a := newApp(t, "delete", createT, fillT)
			m := a.mirror()
			other := newApp(t, "delete", createT)
			if name == "another's log" {
				other.mirror()
			} else if name != "plain file" {
				must(t, errors.Join(other.db.Close(), os.Remove(other.path)))
				a.exec("VACUUM INTO " + literal(other.path))
				if other.connect(); name != "backup" {
					other.exec("UPDATE t SET n = 7", "UPDATE t SET n = 8")
				}
			}
			a.exec("UPDATE t SET n = 0")
			sink := sourcetest.NewSink(m.Model)
			sink.OnCommit = func() {
				if inPlace {
					data, err := os.ReadFile(other.path)
					must(t, errors.Join(err, os.WriteFile(a.path, data, 0o600)))
				} else {
					must(t, os.Rename(other.path, a.path))
				}
			}
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			streamed := a.src.Stream(ctx, m.at, false, sink)
			cancel()
			_, retained := a.src.Retain(t.Context(), nil)
			for _, err := range []error{streamed, retained, a.open("test").Recognise(t.Context(), sink.Position)} {
				if change.ClassOf(err) != change.StopJob || change.FixOf(err) != fixStartOver {
					t.Fatalf("%s, in place %t: got %v", name, inPlace, err)
				}
			}
		}
	}
}

func TestHoleInTheLog(t *testing.T) {
	a := newApp(t, "wal", createT, fillT)
	m := a.mirror()
	a.exec("UPDATE t SET n = 0", "DELETE FROM "+namesFor("test").log+" WHERE seq = 3")
	expectClass(t, a.src.Stream(t.Context(), m.at, false, sourcetest.NewSink(m.Model)), change.Passing, "missing")
	if why := m.sync(); why != "gap" {
		t.Fatalf("reloaded because %q", why)
	}
}

// Each change has its own position, so a copy that stands between two commits takes only what it lacks.
func TestCopiesAtDifferentPositions(t *testing.T) {
	a := newApp(t, "wal", createT, fillT)
	var at []change.Position
	for range 3 {
		at = append(at, a.mirror().at)
		a.exec("INSERT INTO t(id) SELECT max(id) + 1 FROM t")
	}
	sink := &beginnings{Sink: sourcetest.NewSink()}
	if err := a.src.Stream(t.Context(), at[0], false, sink); !errors.Is(err, io.EOF) {
		t.Fatal(err)
	}
	for i, p := range at {
		if lacks := slices.DeleteFunc(slices.Clone(sink.at), func(q change.Position) bool { return !p.Before(q) }); len(lacks) != 3-i {
			t.Errorf("a copy at %v lacks the changes at %v, want %d", p, lacks, 3-i)
		}
	}
}

// beginnings notes where transactions begin, up to the first commit.
type beginnings struct {
	*sourcetest.Sink
	at []change.Position
}

func (b *beginnings) Begin(txn change.Txn) error {
	b.at = append(b.at, txn.At)
	return b.Sink.Begin(txn)
}

func (*beginnings) Commit(change.Position) error { return io.EOF }

func TestAcknowledgeTrims(t *testing.T) {
	a := newApp(t, "delete", createT)
	m := a.mirror()
	a.exec("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 45000) INSERT INTO t SELECT i, 'secret', i FROM n")
	// The application writes while the sink works, which it could not if the stream held its lock.
	sink := sourcetest.NewSink(m.Model)
	sink.OnCommit = func() { a.exec("PRAGMA user_version = 1") }
	at := sourcetest.Follow(t, a.src, m.at, false, sink)()
	if m.Expect(t, a.rows(m.Schema)...); len(sink.Txns) != 1 {
		t.Fatalf("one statement arrived as %d transactions", len(sink.Txns))
	}
	must(t, a.src.Acknowledge(t.Context(), at))
	if left := a.text("SELECT count(*) || ' ' || count(v1) FROM " + namesFor("test").log); left != "1 0" {
		t.Fatalf("the log has these counts of entries and values: %s", left)
	}
	version := a.text("PRAGMA data_version")
	must(t, a.src.Acknowledge(t.Context(), at))
	head, err := a.src.Head(t.Context())
	if must(t, err); head != at || sourcetest.Retain(t, a.src, "t") != at || a.text("PRAGMA data_version") != version {
		t.Fatal("an idle database was written to, or its head moved")
	}
}

func TestPipelinesShareNothing(t *testing.T) {
	a := newApp(t, "wal", createT, fillT, "CREATE UNIQUE INDEX u ON t (code)")
	const schema = "SELECT group_concat(sql) FROM sqlite_master"
	before := a.text(schema)
	var mirrors []*mirror
	for _, pipeline := range []string{"a", "A", "a-1", "a_1"} {
		own := *a
		own.src = a.open(pipeline)
		mirrors = append(mirrors, own.mirror())
	}
	for i, m := range mirrors {
		a.exec(fmt.Sprintf("REPLACE INTO t VALUES (%d, 'a', 1)", 10+i))
		if why := m.sync(); why != "" && i == 0 {
			t.Fatalf("reloaded because %q", why)
		}
		must(t, m.src.Acknowledge(t.Context(), m.at))
		_, err := m.src.Remove(t.Context())
		must(t, err)
	}
	if after := a.text(schema); after != before {
		t.Fatalf("the schema was\n%s\nand is now\n%s", before, after)
	}
}
