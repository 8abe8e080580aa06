package e2e

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tailrace/tailrace/internal/lab"
)

// session is a connection that stays open between statements.
func (m *mirror) session(name string) *pgconn.PgConn {
	conn, err := pgconn.Connect(m.t.Context(), m.source+"?application_name="+name)
	must(m.t, err)
	m.t.Cleanup(func() { _ = conn.Close(context.Background()) })
	return conn
}

func execute(t *testing.T, conn *pgconn.PgConn, sql string) {
	t.Helper()
	must(t, conn.Exec(t.Context(), sql).Close())
}

func TestTransactionsThatStayOpen(t *testing.T) {
	t.Parallel()
	m := newMirror(t, lab.StartPostgres(t, newestVersion), twoTables)
	slow := m.session("nightly")

	// The load waits for a writer, and says which.
	execute(t, slow, "BEGIN; INSERT INTO a VALUES (0, 'open at the load')")
	run := m.start()
	run.awaitLog("(nightly)")
	requireMentions(t, m.do(0, "status").output(), "(nightly)")
	execute(t, slow, "COMMIT")
	m.awaitExact("a")

	// A row that is written first and committed last, after a restart.
	execute(t, slow, "BEGIN; INSERT INTO a VALUES (11, 'slow')")
	m.sql("INSERT INTO a VALUES (12, 'quick')")
	m.awaitExact("a")
	run.stop()
	m.once()
	execute(t, slow, "COMMIT")
	m.once()
	m.requireExact("a")
	m.requireNoReload()
}

func TestCommitInTheLogButNotYetVisible(t *testing.T) {
	t.Parallel()
	m := newMirror(t, lab.StartPostgres(t, newestVersion, "synchronous_standby_names=absent", "synchronous_commit=local"), twoTables)
	m.once("--tables=a")
	hanging := m.session("hanging").Exec(t.Context(),
		"SET synchronous_commit = on; INSERT INTO a VALUES (11, 'streamed'); INSERT INTO b VALUES (11, 'loaded')")
	eventually(t, "the commit to hang", func() bool { return m.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'") != nil })
	run := m.start("--once")
	run.awaitLog("(hanging)")
	requireMentions(t, m.do(0, "status").output(), "(hanging)")
	m.sql("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
	must(t, hanging.Close())
	run.exits(0)
	m.requireExact("a", "b")
}

func TestRemoveDuringALoad(t *testing.T) {
	t.Parallel()
	m := newMirror(t, lab.StartPostgres(t, newestVersion), twoTables+largeTable)
	network := m.throughProxy()

	// While it waits for a writer.
	writer := m.session("nightly")
	execute(t, writer, "BEGIN; INSERT INTO a VALUES (0, 'open')")
	run := m.start()
	run.awaitLog("(nightly)")
	m.do(0, "remove")
	requireMentions(t, run.exits(1).log(), "removed")
	m.requireNothingLeft()
	execute(t, writer, "COMMIT")

	// While it copies.
	network.holdBulk()
	run = m.start()
	run.await("the load to be under way", func() bool { return network.held() > 0 })
	m.do(0, "remove")
	requireMentions(t, run.exits(1).log(), "removed")
	network.releaseAll()
	m.requireNothingLeft()

	// While it streams.
	run = m.start()
	m.awaitState("public.large", "streaming")
	m.do(0, "remove")
	requireMentions(t, run.exits(1).log(), "removed")
	m.requireNothingLeft()

	m.sql("DELETE FROM a WHERE id = 1")
	m.once()
	m.requireExact("a", "large")
}
