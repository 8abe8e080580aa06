package sqlite

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	lib "modernc.org/sqlite/lib"

	"github.com/tailrace/tailrace/internal/connector/sourcetest"
	"github.com/tailrace/tailrace/internal/lab"
	"github.com/tailrace/tailrace/internal/relational"
)

// shapes define a table t with the columns a, b, c and d. What follows "--" is created after our triggers.
var shapes = map[string]string{
	"integer key":   `CREATE TABLE t (a INTEGER PRIMARY KEY, b TEXT UNIQUE, c INT, d TEXT)`,
	"text key":      `CREATE TABLE t (a INT UNIQUE ON CONFLICT REPLACE, b TEXT NOT NULL PRIMARY KEY, c INT, d TEXT)`,
	"nocase key":    `CREATE TABLE t (a INT, b TEXT NOT NULL COLLATE NOCASE PRIMARY KEY, c INT, d TEXT)`,
	"without rowid": `CREATE TABLE t (a INT, b TEXT, c INT UNIQUE, d TEXT, PRIMARY KEY (b COLLATE NOCASE DESC, a)) WITHOUT ROWID`,
	"strict":        `CREATE TABLE t (a INT, b TEXT, c INT, d ANY, PRIMARY KEY (c, a), UNIQUE (b COLLATE RTRIM, d)) STRICT`,
	"untyped key":   `CREATE TABLE t (a PRIMARY KEY, b TEXT UNIQUE, c INT, d TEXT) WITHOUT ROWID; INSERT INTO t(a) VALUES (1)`,
	"null key":      `CREATE TABLE t (a INT, b TEXT PRIMARY KEY, c INT, d TEXT); INSERT INTO t(a) VALUES (1), (1)`,
	"no key":        `CREATE TABLE t (a INT, b TEXT, c INT, d TEXT)`,
	"only unique":   `CREATE TABLE t (a INT UNIQUE, b TEXT COLLATE NOCASE UNIQUE, c INT, d TEXT)`,
	"default":       `CREATE TABLE t (a INTEGER PRIMARY KEY, b TEXT NOT NULL DEFAULT x UNIQUE, c INT NOT NULL DEFAULT (1 + 1) UNIQUE, d TEXT)`,
	"generated": `CREATE TABLE t (a INTEGER PRIMARY KEY, b TEXT, c INT, d TEXT, e TEXT AS (b || d) UNIQUE, f INT AS (c + 1) STORED);
		CREATE UNIQUE INDEX f ON t (f)`,
	"generated, no key": `CREATE TABLE t (a INT, b TEXT, c INT, d TEXT, e TEXT AS (b || d) UNIQUE, f INT AS (c + 1) STORED)`,
	"odd indexes": `CREATE TABLE t (a INTEGER PRIMARY KEY, b TEXT COLLATE NOCASE, c INT, d TEXT);
		CREATE UNIQUE INDEX "x(" ON t (upper("b") DESC /* ) */, c % 2) WHERE t.a > 2 AND d <> "y";
		CREATE UNIQUE INDEX y ON t (CASE WHEN [b] = 'x' THEN c END);
		CREATE UNIQUE INDEX z ON t (d COLLATE NOCASE) WHERE c IS NULL`,
	"cascades": `CREATE TABLE t (a INTEGER PRIMARY KEY, b TEXT UNIQUE, c INT REFERENCES t ON DELETE CASCADE ON UPDATE CASCADE,
		d TEXT REFERENCES t(b) ON DELETE SET NULL ON UPDATE CASCADE)`,
	"older triggers":         `CREATE TABLE t (a INTEGER PRIMARY KEY, b TEXT UNIQUE, c INT, d TEXT);` + appTriggers,
	"older triggers, no key": `CREATE TABLE t (a INT, b TEXT UNIQUE, c INT, d TEXT);` + appTriggers,
	"newer triggers": `CREATE TABLE t (a INT NOT NULL PRIMARY KEY, b TEXT UNIQUE, c INT, d TEXT); --` + appTriggers +
		`CREATE TRIGGER early BEFORE INSERT ON t BEGIN UPDATE t SET c = c + 1 WHERE b = NEW.b; END`,
}

const appTriggers = `
	CREATE TRIGGER stamp AFTER INSERT ON t BEGIN UPDATE t SET d = 'new' WHERE rowid = NEW.rowid; END;
	CREATE TRIGGER bump AFTER UPDATE OF b ON t BEGIN UPDATE t SET c = c + 1 WHERE rowid = NEW.rowid; END;
	CREATE TRIGGER purge AFTER UPDATE OF c ON t WHEN NEW.c = 3 BEGIN DELETE FROM t WHERE rowid = NEW.rowid; END;`

// history returns statements on t, many of which break a constraint.
func history(r *rand.Rand, n int) []string {
	pick := func(options ...string) string { return options[r.IntN(len(options))] }
	number := func() string { return pick("1", "2", "3", "4", "5", "6", "'2'", "NULL") }
	text := func() string { return pick("'x'", "'X'", "'y'", "'x '", "'z'", "'z' || char(0) || 'z'", "1", "NULL") }
	values := func() string { return list([]string{number(), text(), number(), text()}) }
	clause := func() string { return pick("", "OR REPLACE", "OR REPLACE", "OR IGNORE", "OR FAIL") }
	set := func() string {
		return pick("a = "+number(), "b = "+text(), "c = "+number(), "d = "+text(), "a = a + 1", "b = upper(b)", "(a, b, c, d) = ("+values()+")", "rowid = "+number())
	}
	where := func() string { return pick("a = "+number(), "b = "+text(), "c > "+number(), "a % 2 = 0") }
	statements := make([]string, n)
	for i := range statements {
		insert := "INSERT " + clause() + " INTO t(a, b, c, d) VALUES (" + values() + ")"
		update := "UPDATE " + clause() + " t SET " + set()
		statements[i] = pick(insert, insert, insert+", ("+values()+"), ("+values()+")", insert+" ON CONFLICT DO UPDATE SET "+set(),
			"INSERT "+clause()+" INTO t(rowid, a, b, c, d) VALUES ("+number()+", "+values()+")",
			update, update+" WHERE "+where(), update+" WHERE "+where(),
			pick("DELETE FROM t WHERE "+where(), "DELETE FROM t WHERE "+where(), "PRAGMA recursive_triggers = "+pick("on", "off"),
				pick("DELETE FROM t", "VACUUM", insert)))
	}
	return statements
}

// runHistories has write run statements on each shape, and compares the copy after every round.
func runHistories(t *testing.T, rounds, length int, write func(a *app, statements []string)) {
	for name, shape := range shapes {
		t.Run(name, func(t *testing.T) {
			before, after, _ := strings.Cut(shape, "--")
			a := newApp(t, "wal", before)
			m := a.mirror()
			a.exec(after)
			r, changes := rand.New(rand.NewPCG(7, uint64(len(shape)))), 0
			for round := range rounds {
				statements := history(r, length)
				write(a, statements)
				sink := sourcetest.CatchUp(t, a.src, m.at, m.Model)
				if want := a.rows(m.Schema); !slices.Equal(m.Rows(), slices.Sorted(slices.Values(want))) {
					t.Logf("round %d:\n%s\n%s", round, strings.Join(statements, "\n"), strings.Join(sink.Changes(), "\n"))
					m.Expect(t, want...)
				}
				if m.at, changes = sink.Position, changes+len(sink.Changes()); round%10 == 9 {
					must(t, a.src.Acknowledge(t.Context(), m.at))
				}
			}
			if m.Expect(t, a.rows(m.Schema)...); changes < rounds*length/10 {
				t.Fatalf("only %d changes were logged", changes)
			}
		})
	}
}

// refusals are the errors that a history may cause by itself.
const refusals = "constraint failed|datatype mismatch|no such column: rowid|no column named rowid"

func TestRandomHistories(t *testing.T) {
	runHistories(t, 30, 6, func(a *app, statements []string) {
		for _, sql := range statements {
			if _, err := a.db.Exec(sql); err != nil && !slices.ContainsFunc(strings.Split(refusals, "|"), func(s string) bool { return strings.Contains(err.Error(), s) }) {
				a.Fatalf("%s: %v", sql, err)
			}
		}
	})
}

// writers returns ways to run statements in other builds of SQLite: the lab's Python, and the system's.
func writers(t *testing.T) map[string]func(a *app, statements []string) {
	all := map[string]func(*app, []string){}
	add := func(name, python string) {
		all[name] = func(a *app, statements []string) {
			script, err := os.ReadFile(filepath.Join("testdata", "writer.py"))
			must(a, err)
			if out, err := exec.Command(python, append([]string{"-I", "-S", "-c", string(script), a.path, refusals}, statements...)...).CombinedOutput(); err != nil {
				a.Fatalf("%v\n%s", err, out)
			}
		}
	}
	add("lab", lab.Program(t, "readers", "python"))
	if python, err := exec.Command("python3", "-c", "import sqlite3, sys; assert sqlite3.sqlite_version_info >= (3, 37); print(sys.executable)").Output(); err == nil {
		add("system", strings.TrimSpace(string(python)))
	}
	return all
}

func TestOtherBuildsOfSQLite(t *testing.T) {
	for name, write := range writers(t) {
		t.Run(name, func(t *testing.T) {
			runHistories(t, 2, 60, write)
			t.Run("ALTER TABLE", func(t *testing.T) { alterations(t, write) })
		})
	}
}

func TestAlterTableStillWorks(t *testing.T) {
	alterations(t, func(a *app, statements []string) { a.exec(statements...) })
}

func alterations(t *testing.T, write func(*app, []string)) {
	for _, key := range []string{"INTEGER PRIMARY KEY", "TEXT PRIMARY KEY", "INT"} {
		a := newApp(t, "wal", "CREATE TABLE t (a "+key+", b TEXT, c INT, d TEXT, e INT); CREATE UNIQUE INDEX u ON t (b, lower(d)) WHERE c > 0")
		m := a.mirror()
		statements := []string{
			"DROP INDEX u", "ALTER TABLE t DROP COLUMN b", "ALTER TABLE t DROP COLUMN c", "ALTER TABLE t RENAME COLUMN d TO f",
			"ALTER TABLE t RENAME TO other", "INSERT INTO other VALUES (1, 'x', 2)", "ALTER TABLE other RENAME TO t",
			"ALTER TABLE t ADD g INT", "UPDATE t SET g = 1", "REPLACE INTO t VALUES (2, 'y', 3, 4)", "DELETE FROM t WHERE a = 1",
		}
		if key != "INT" {
			statements = append(statements, "ALTER TABLE t RENAME COLUMN e TO old", "ALTER TABLE t ADD e TEXT", "UPDATE t SET e = old", "ALTER TABLE t DROP COLUMN old")
		}
		write(a, statements)
		if m.sync() == "" || len(m.Rows()) != 1 {
			t.Fatalf("%s: no reload, or the rows are %q", key, m.Rows())
		}
	}
}

func TestReplaceLogsEachDeleteOnce(t *testing.T) {
	for _, recursive := range []string{"on", "off"} {
		a := newApp(t, "wal", "CREATE TABLE t (id INTEGER PRIMARY KEY, code TEXT UNIQUE, n INT UNIQUE); INSERT INTO t VALUES (1, 'k', 1)", "PRAGMA recursive_triggers = "+recursive)
		m := a.mirror()
		a.exec("INSERT OR IGNORE INTO t VALUES (2, 'k', 1)", "REPLACE INTO t VALUES (2, 'k', 1)", "INSERT OR IGNORE INTO t VALUES (3, 'k', 1)",
			"DELETE FROM t", "INSERT INTO t VALUES (3, 'k', 1)")
		got := list(sourcetest.CatchUp(t, a.src, m.at, m.Model).Changes())
		if want := `delete t 1, insert t 2|"k"|1, delete t 2, insert t 3|"k"|1`; got != want {
			t.Fatalf("recursive_triggers %s:\ngot  %s\nwant %s", recursive, got, want)
		}
	}
}

func TestReplaceFindsHiddenConflicts(t *testing.T) {
	for shape, script := range map[string]string{
		"default":     "INSERT INTO t VALUES (1, 'x', 1, ''); REPLACE INTO t VALUES (2, NULL, 5, '')",
		"generated":   "INSERT INTO t VALUES (1, 'x', 1, 'y'), (2, 'z', 2, 'y'); UPDATE OR REPLACE t SET b = 'x' WHERE a = 2",
		"odd indexes": "INSERT INTO t VALUES (1, 'x', 1, 'p'); REPLACE INTO t VALUES (2, 'X', 1, 'q')",
		"cascades": `INSERT INTO t VALUES (3, 'x', NULL, NULL), (1, 'y', 3, NULL), (5, 'z', NULL, NULL);
			UPDATE OR REPLACE t SET b = 'x' WHERE a = 1;
			INSERT INTO t VALUES (4, NULL, NULL, NULL), (2, NULL, 4, NULL); UPDATE OR REPLACE t SET a = 4 WHERE a = 2`,
	} {
		a := newApp(t, "wal", shapes[shape])
		m := a.mirror()
		a.exec(script)
		if why := m.sync(); why != "" || len(m.Rows()) != 1 {
			t.Fatalf("%s: reloaded because %q, with the rows %q", shape, why, m.Rows())
		}
	}
}

func TestApplicationSeesNoDifference(t *testing.T) {
	a := newApp(t, "wal", "CREATE TABLE t (id INTEGER PRIMARY KEY, code TEXT UNIQUE); INSERT INTO t VALUES (70, 'a')")
	a.mirror()
	result, err := a.db.Exec("REPLACE INTO t(code) VALUES ('a'), ('b')")
	must(t, err)
	id, _ := result.LastInsertId()
	if n, _ := result.RowsAffected(); id != 72 || n != 2 {
		t.Fatalf("last_insert_rowid is %d and changes is %d", id, n)
	}
}

func TestWideTables(t *testing.T) {
	for _, key := range []string{"INTEGER PRIMARY KEY", "INT"} {
		columns := slots(firstColumns(maxColumns - 1))
		a := newApp(t, "wal", "CREATE TABLE narrow (n INT)", fmt.Sprintf("CREATE TABLE t (id %s, %s INT UNIQUE)", key, strings.Join(columns, " INT, ")))
		sourcetest.Retain(t, a.src, "narrow")
		a.exec("INSERT INTO narrow VALUES (1)")
		m := a.mirror()
		a.exec("INSERT INTO t(id, v1, v898) VALUES (1, 2, 3), (2, 3, 4)", "UPDATE OR REPLACE t SET id = 5, v500 = 1, v898 = 4 WHERE id = 1")
		if why := m.sync(); why != "" || len(m.Rows()) != 1 || a.text("PRAGMA integrity_check") != "ok" {
			t.Fatalf("reloaded because %q, with %d rows", why, len(m.Rows()))
		}
	}
}

// TestTriggersUseIndexes guards against a trigger that scans its table for each row.
func TestTriggersUseIndexes(t *testing.T) {
	for name, shape := range shapes {
		if strings.Contains(name, "triggers") || name == "cascades" {
			continue // The application's own statements scan.
		}
		a := newApp(t, "wal", shape, `WITH RECURSIVE n(i) AS (SELECT 10 UNION ALL SELECT i + 1 FROM n WHERE i < 2000)
			INSERT INTO t(a, b, c, d) SELECT i, i, i, i FROM n`)
		a.mirror()
		a.exec("INSERT OR IGNORE INTO t(a, b, c, d) SELECT a, b, c, d FROM t")
		c, err := connect(a.path)
		must(t, err)
		const sql = "REPLACE INTO t(a, b, c, d) VALUES (?1, ?1 + 1, ?1 + 2, ?1)"
		must(t, c.Query(t.Context(), sql, []relational.Value{relational.Int(1500)}, nil))
		if steps := lib.Xsqlite3_stmt_status(c.tls, c.prepared[sql].handle, lib.SQLITE_STMTSTATUS_VM_STEP, 0); steps > 3000 {
			t.Errorf("%s: one row took %d steps", name, steps)
		}
		c.close()
	}
}

func FuzzTokens(f *testing.F) {
	for _, shape := range shapes {
		f.Add(shape)
	}
	f.Fuzz(func(t *testing.T, sql string) {
		terms, where := parseIndex(sql)
		if n := len(slices.Concat(terms...)) + len(where); n > len(tokenize(sql)) {
			t.Fatalf("%d tokens came from nowhere", n)
		}
		if tokens := tokenize(quote(sql)); len(tokens) != 1 || unquote(tokens[0]) != sql {
			t.Fatalf("a quoted name became %q", tokens)
		}
		if defaultValue(sql) == "" {
			t.Fatal("a default is no expression")
		}
	})
}
