//go:build unix

package e2e

import (
	"context"
	"database/sql"
	_ "embed"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	_ "modernc.org/sqlite"

	"github.com/tailrace/tailrace/internal/lab"
)

//go:embed testdata/compare_sqlite.py
var compareSQLite string

// sqliteMirror is a pipeline from app.db to the Delta tables in the folder lake.
type sqliteMirror struct {
	*pipeline
	db *sql.DB
}

func newSQLiteMirror(t *testing.T, journal, setup string) *sqliteMirror {
	m := &sqliteMirror{pipeline: newPipeline(t, "sqlite:app.db", "delta:lake")}
	var err error
	m.db, err = sql.Open("sqlite", m.path("app.db")+"?_pragma=busy_timeout(60000)&_pragma=synchronous(off)&_pragma=journal_mode("+journal+")")
	must(t, err)
	t.Cleanup(func() { _ = m.db.Close() })
	m.sql(setup)
	return m
}

func (m *sqliteMirror) sql(statements string) {
	m.t.Helper()
	_, err := m.db.Exec("BEGIN IMMEDIATE;" + statements + "; COMMIT")
	must(m.t, err)
}

func (m *sqliteMirror) compare(wait time.Duration, tables ...string) {
	m.t.Helper()
	args := append([]string{m.path("app.db"), m.path("lake"), fmt.Sprint(wait.Seconds())}, tables...)
	if diff := lab.Python(m.t, compareSQLite, args...); len(diff) > 0 {
		m.t.Fatalf("%s", diff)
	}
}

// write changes rows and keys until stop is called.
func (m *sqliteMirror) write(random *rand.Rand) (stop func()) {
	statements := []string{
		"UPDATE items SET n = n + 1 WHERE id = ?1",
		"UPDATE OR REPLACE items SET id = ?2 WHERE id = ?1",
		"DELETE FROM items WHERE id = ?1",
		"REPLACE INTO items VALUES (?1, 0, 'replaced')",
		"REPLACE INTO codes VALUES (?1 % 50, 'c' || (?2 % 50))",
		"DELETE FROM events WHERE rowid = (SELECT min(rowid) FROM events) AND ?1 % 2",
	}
	ctx, cancel := context.WithCancel(m.t.Context())
	result := make(chan error, 1)
	go func() {
		var err error
		for ; err == nil && ctx.Err() == nil; time.Sleep(3 * time.Millisecond) {
			values := strings.NewReplacer("?1", fmt.Sprint(random.IntN(sqliteItems)), "?2", fmt.Sprint(random.IntN(2*sqliteItems)))
			_, err = m.db.Exec(values.Replace("BEGIN IMMEDIATE; INSERT INTO events VALUES (?1 % 3, NULL);" + statements[random.IntN(len(statements))] + "; COMMIT"))
		}
		result <- err
	}()
	return func() {
		cancel()
		must(m.t, <-result)
	}
}

const sqliteItems = 200_000

// killInLoad lets a run go on in short slices of time, and kills it once it has recorded a chunk
// of items. The chunks of the lower keys have fewer rows, so the others are then still under way.
func (m *sqliteMirror) killInLoad() {
	eventually(m.t, "a kill to land in the load", func() bool {
		run := m.start()
		for longPauses, deadline := 3, time.Now().Add(patience); m.commits("lake/main/items") == 0 && time.Now().Before(deadline); {
			run.signal(syscall.SIGCONT)
			time.Sleep(5 * time.Millisecond)
			run.signal(syscall.SIGSTOP)
			if longPauses > 0 && strings.Contains(run.log(), "loading") {
				time.Sleep(600 * time.Millisecond) // a load that is younger records no progress
				longPauses--
			}
		}
		run.kill()
		if items := m.status().table("main.items"); items.Loaded > 0 && items.Rows == 0 {
			return true
		}
		m.do(0, "remove")
		must(m.t, os.RemoveAll(m.path("lake")))
		return false
	})
}

func TestSQLiteKilledUnderAWriter(t *testing.T) {
	t.Parallel()
	for i, journal := range []string{"wal", "delete"} {
		t.Run(journal, func(t *testing.T) {
			t.Parallel()
			m := newSQLiteMirror(t, journal, fmt.Sprintf(`CREATE TABLE items (id INTEGER PRIMARY KEY, n INT, note TEXT);
				CREATE TABLE codes (id INTEGER PRIMARY KEY, code TEXT UNIQUE); CREATE TABLE events (kind INT, note TEXT);
				WITH RECURSIVE s (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM s WHERE i < %d) INSERT INTO items SELECT i, 0, 'item ' || i FROM s
				WHERE 2 * i > %[1]d OR i %% 4 = 0`, sqliteItems))
			lab.Binary(t) // built before the writes begin
			stop := m.write(rand.New(rand.NewPCG(*seed, uint64(i))))
			m.killInLoad()
			killAtRandom(m.pipeline, rand.New(rand.NewPCG(*seed, uint64(i))), "main.events")
			stop()
			m.once()
			m.compare(0, "items", "codes", "events")
			requireMentions(t, m.logs(), "main.items: resuming the load")
			m.requireNoReload()
		})
	}
}

func TestSQLiteHistories(t *testing.T) {
	t.Parallel()
	const table = "CREATE TABLE %s (id INTEGER PRIMARY KEY, code TEXT UNIQUE); INSERT INTO %[1]s VALUES (1, 'k'), (2, 'l')"
	ofRows := map[string]string{
		"replaced":  "INSERT OR REPLACE INTO @ VALUES (3, 'k')",
		"displaced": "UPDATE OR REPLACE @ SET code = 'k' WHERE id = 2",
		"swapped":   "UPDATE @ SET id = -1 WHERE id = 1; UPDATE @ SET id = 1 WHERE id = 2; UPDATE @ SET id = 2 WHERE id = -1",
		"emptied":   "INSERT INTO @ VALUES (3, 'm'); DELETE FROM @; INSERT INTO @ VALUES (2, 'new')",
		"undone":    "SAVEPOINT s; DELETE FROM @; ROLLBACK TO s; INSERT INTO @ VALUES (3, 'a' || char(0) || 'b')",
	}
	ofSchemas := map[string]string{
		"widened":   "ALTER TABLE @ ADD note TEXT; INSERT INTO @ VALUES (3, 'm', 'set')",
		"defaulted": "ALTER TABLE @ ADD tier INT DEFAULT 4; INSERT INTO @ VALUES (3, 'm', NULL)",
		"readded":   "ALTER TABLE @ DROP last; ALTER TABLE @ ADD last TEXT",
		"recreated": "DROP TABLE @; CREATE TABLE @ (id INTEGER PRIMARY KEY, code TEXT); INSERT INTO @ VALUES (9, 'new')",
	}
	for name, wait := range map[string]time.Duration{"paused": 0, "running": patience} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := newSQLiteMirror(t, "wal", "SELECT 1")
			for _, changes := range []map[string]string{ofRows, ofSchemas} {
				for name := range changes {
					m.sql(fmt.Sprintf(table, name))
				}
			}
			m.sql("ALTER TABLE readded ADD last TEXT; UPDATE readded SET last = 'old'")
			if m.once(); wait > 0 {
				m.start()
				m.awaitState("main.replaced", "streaming")
			}
			play := func(changes map[string]string) {
				for name, change := range changes {
					m.sql(strings.ReplaceAll(change, "@", name))
				}
				if wait == 0 {
					m.once()
				}
				m.compare(wait, slices.Collect(maps.Keys(changes))...)
			}
			play(ofRows)
			m.requireNoReload()
			play(ofSchemas)
		})
	}
}
