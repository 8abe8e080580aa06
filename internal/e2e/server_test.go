package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/lab"
)

// churn writes a few segments of log in another database, and has old ones removed.
func churn(t *testing.T, pg *lab.Postgres) {
	for range 4 {
		lab.Exec(t, pg.URL("postgres", "postgres"), "CREATE TABLE elsewhere (); DROP TABLE elsewhere; SELECT pg_switch_wal()")
	}
	lab.Exec(t, pg.URL("postgres", "postgres"), "CHECKPOINT")
}

func TestIdleTablesGetNoCommitsAndRetainNoLog(t *testing.T) {
	t.Parallel()
	pg := lab.StartPostgres(t, newestVersion)
	m := newMirror(t, pg, twoTables)
	run := m.start()
	m.awaitState("public.b", "streaming")
	m.sql("UPDATE a SET v = 'second'")
	churn(t, pg)
	passed := fmt.Sprintf("restart_lsn >= '%s'", m.sql("SELECT pg_current_wal_lsn()")[0]) + ourSlot
	// The server moves a slot's start only at the records that it writes now and then, or at a checkpoint.
	run.await("the slot to let go of the log", func() bool { return m.holds("true; CHECKPOINT; SELECT " + passed) })
	run.stop()

	churn(t, pg)
	passed = fmt.Sprintf("confirmed_flush_lsn >= '%s'", m.sql("SELECT pg_current_wal_lsn()")[0]) + ourSlot
	m.once()
	eventually(t, "--once to move the slot", func() bool { return m.holds(passed) })
	if a, b := m.commits("lake/public/a"), m.commits("lake/public/b"); a != 2 || b != 1 {
		t.Fatalf("the table that changed once has %d commits, and the idle one %d", a, b)
	}
	m.requireNoReload()
}

func TestLostSlotIsReportedAndMended(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		pg := lab.StartPostgres(t, version)
		m := newMirror(t, pg, twoTables)
		const gap = "public.a: reloading: the source's log no longer reaches back"
		m.once()

		m.awaitFreeSlot()
		m.sql("SELECT pg_drop_replication_slot(slot_name)" + ourSlot + "; DELETE FROM a WHERE id = 1")
		requireMentions(t, m.once().log(), gap)

		m.sql("DELETE FROM a WHERE id = 2")
		m.sql("ALTER SYSTEM SET max_slot_wal_keep_size = '16MB'")
		m.sql("SELECT pg_reload_conf()")
		eventually(t, "the slot to be invalidated", func() bool {
			churn(t, pg)
			return m.holds("wal_status = 'lost'" + ourSlot)
		})
		requireMentions(t, m.do(0, "status").output(), "lost its log")
		requireMentions(t, m.once().log(), gap)
		m.requireExact("a")

		run := m.start()
		run.await("the stream", func() bool { return m.holds("active" + ourSlot) })
		m.sql(`DO $$ BEGIN LOOP BEGIN
				PERFORM pg_terminate_backend(active_pid)` + ourSlot + `; PERFORM pg_drop_replication_slot(slot_name)` + ourSlot + `; EXIT;
			EXCEPTION WHEN object_in_use THEN PERFORM pg_sleep(0.01); END; END LOOP; END $$; DELETE FROM a WHERE id = 3`)
		run.awaitLog(gap)
		m.awaitExact("a")
	})
}

func TestServerRestartedThenRestored(t *testing.T) {
	t.Parallel()
	pg := lab.StartPostgres(t, newestVersion)
	m := newMirror(t, pg, twoTables)
	run := m.start()
	m.awaitState("public.a", "streaming")
	pg.Stop(t)
	backup := filepath.Join(t.TempDir(), "data")
	launch(t, exec.Command("cp", "-pR", pg.Dir, backup)).exits(0)
	pg.Start(t)
	m.sql("INSERT INTO a SELECT i, 'lost in the restore' FROM generate_series(11, 110) i")
	m.awaitExact("a")
	m.requireNoReload()
	commits := m.commits("lake/public/a")

	pg.Stop(t)
	must(t, os.RemoveAll(pg.Dir))
	launch(t, exec.Command("cp", "-pR", backup, pg.Dir)).exits(0)
	pg.Start(t)
	m.sql("INSERT INTO a SELECT i, 'another history' FROM generate_series(1000, 3000) i")
	requireMentions(t, run.exits(1).log(), "restored", "tailrace remove")
	requireMentions(t, m.start("--once").exits(1).log(), "restored", "tailrace remove")
	requireMentions(t, m.do(1, "check").output(), "restored")
	requireMentions(t, m.do(1, "status").output(), "restored", "2 tables stopped")
	if m.commits("lake/public/a") != commits {
		t.Fatal("the other history reached the copy")
	}

	m.do(0, "remove")
	m.once()
	m.requireExact("a")
}

func TestStandbyIsRefusedUntilItIsPromoted(t *testing.T) {
	t.Parallel()
	pg := lab.StartPostgres(t, newestVersion)
	m := newMirror(t, pg, twoTables)
	m.once()
	m.sql("DELETE FROM a WHERE id = 1")
	pg.Stop(t)
	must(t, os.WriteFile(filepath.Join(pg.Dir, "standby.signal"), nil, 0o644))
	pg.Start(t)
	eventually(t, "the standby to take connections", func() bool { return exec.Command(pg.Bin("pg_isready"), "-d", m.source).Run() == nil })

	fresh := &mirror{newPipeline(t, m.source, "delta:lake"), m.source}
	requireMentions(t, fresh.start("--once").exits(1).log(), "standby")
	fresh.once("--load=initial")
	fresh.requireExact("a")

	m.sql("SELECT pg_promote()")
	m.sql("DELETE FROM a WHERE id = 2")
	m.once()
	m.requireExact("a")
	m.requireNoReload()
}

func TestHalfOpenConnections(t *testing.T) {
	t.Parallel()
	m := newMirror(t, newest(t), twoTables)
	network := m.throughProxy()
	run := m.start()
	m.awaitState("public.a", "streaming")
	network.holdOpen()
	m.sql("DELETE FROM a WHERE id = 1")
	if line := m.status().table("public.a"); line.Rows == 10 && line.Lag == 0 {
		t.Fatalf("a stalled table shows no lag: %+v", line)
	}
	run.awaitLog("trying again")
	m.awaitTable("public.a", "to get the delete", func(t tableReport) bool { return t.Rows == 9 })
	run.stop()
	m.requireExact("a")
	m.requireNoReload()
}

func TestStoppedServerIsReportedOnce(t *testing.T) {
	t.Parallel()
	pg := lab.StartPostgres(t, newestVersion)
	m := newMirror(t, pg, twoTables)
	m.useFile(`{source: {url: %q}, targets: [{url: "delta:lake"}], retry: 0}`)
	pg.Stop(t)
	defer pg.Start(t)
	for _, command := range []string{"check", "status", "run"} {
		p := m.do(1, command)
		if text := p.output() + p.log(); strings.Count(text, "connection refused") != 1 {
			t.Errorf("%s prints:\n%s", command, text)
		}
	}
}
