//go:build bench

package bench

import (
	"fmt"
	"os/exec"
	"testing"

	"github.com/tailrace/tailrace/internal/lab"
)

const postgresVersion = 15

// workload is a table, and a backlog of transactions with 100 changes each.
type workload struct {
	table, script      string
	rows, transactions int
}

var (
	orders = workload{"orders", "orders.sql", 3_000_000, 10_000}
	narrow = workload{"narrow", "shapes.sql", 3_000_000, 10_000}
	wide   = workload{"wide", "shapes.sql", 300_000, 1_000}
)

// source is a durable server that holds one workload, at the scale asked for.
type source struct {
	workload
	pg  *lab.Postgres
	url string
}

func scaled(n int) int { return int(float64(n)**scale + 0.5) }

func newSource(t *testing.T, w workload) *source {
	w.rows, w.transactions = scaled(w.rows), scaled(w.transactions)
	// No checkpoint or vacuum may start in the middle of a step.
	pg := lab.StartPostgres(t, postgresVersion,
		"fsync=on", "shared_buffers=1GB", "max_wal_size=64GB", "checkpoint_timeout=1d", "autovacuum=off")
	s := &source{w, pg, pg.URL("postgres", "postgres")}
	t.Logf("filling %s with %d rows", w.table, w.rows)
	watch(t, exec.Command(pg.Bin("psql"), "-Xq", "-v", "ON_ERROR_STOP=1", "-d", s.url,
		"-v", "table="+w.table, "-v", fmt.Sprint("rows=", w.rows), "-f", w.script)).finish(t)
	return s
}

// settle writes out what earlier steps left, so that the next does not pay for it.
func (s *source) settle(t *testing.T) {
	lab.Exec(t, s.url, "CHECKPOINT")
	must(t, exec.Command("sync").Run())
}

// run times a program on a settled machine.
func (s *source) run(t *testing.T, cmd *exec.Cmd) sample {
	t.Helper()
	s.settle(t)
	return watch(t, cmd).finish(t)
}

// backlog is a stretch of log that several readers can each read from its start.
type backlog struct {
	*source
	end   string
	slots int
}

// writeBacklog runs the workload's transactions. Pipelines must be loaded first.
func (s *source) writeBacklog(t *testing.T) *backlog {
	t.Logf("writing %d transactions", s.transactions)
	lab.Exec(t, s.url, "CREATE PUBLICATION bench FOR TABLE "+s.table)
	lab.Exec(t, s.url, "SELECT pg_create_logical_replication_slot('bench', 'pgoutput')")
	lab.Exec(t, s.url, fmt.Sprintf("CALL backlog(%d)", s.transactions))
	return &backlog{source: s, end: lab.Query(t, s.url, "SELECT pg_current_wal_flush_lsn()")[0]}
}

// newSlot returns a slot that stands at the start of the backlog.
func (b *backlog) newSlot(t *testing.T) string {
	b.slots++
	name := fmt.Sprint("bench", b.slots)
	lab.Exec(t, b.url, "SELECT pg_copy_logical_replication_slot('bench', '"+name+"')")
	return name
}

// recvlogical times pg_recvlogical as it discards the binary stream.
func (b *backlog) recvlogical(t *testing.T) sample {
	slot := b.newSlot(t)
	s := b.run(t, exec.Command(b.pg.Bin("pg_recvlogical"), "-d", b.url, "--slot", slot, "--start", "--no-loop",
		"--endpos", b.end, "-o", "proto_version=1", "-o", "publication_names=bench", "-o", "binary=true", "-f", "/dev/null"))
	// The server counts a slot's transactions by the time that its sender has exited.
	count := fmt.Sprintf("SELECT 1 FROM pg_stat_replication_slots WHERE slot_name = '%s' AND total_txns >= %d", slot, b.transactions)
	await(t, "pg_recvlogical to have read the whole backlog", func() bool { return len(lab.Query(t, b.url, count)) == 1 })
	return s
}

// pipeline is tailrace as a user runs it, with default settings.
type pipeline struct {
	*source
	name, target, home string
}

func (s *source) newPipeline(t *testing.T, name, target string) pipeline {
	return pipeline{s, name, target, t.TempDir()}
}

func (p pipeline) command(t *testing.T, flags ...string) *exec.Cmd {
	cmd := exec.Command(lab.Binary(t), append([]string{"run", p.url, p.target, "--name", p.name}, flags...)...)
	cmd.Env = append(cmd.Environ(), "TAILRACE_HOME="+p.home)
	return cmd
}
