package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/lab"
)

func TestTransactionLargerThanTheMemoryBudget(t *testing.T) {
	t.Parallel()
	const rows, rowBytes = 100_000, 1920
	m := newMirror(t, lab.StartPostgres(t, newestVersion), twoTables)
	m.args = []string{m.source + "?wal_sender_timeout=5s", "delta:lake", "--memory=96MiB"}
	m.once()
	m.sql(fmt.Sprintf("INSERT INTO a SELECT i, repeat(md5(i::text), %d) FROM generate_series(11, %d) i; UPDATE a SET v = 'again' WHERE id %% 100 = 0",
		rowBytes/32, rows))
	run := m.start()
	if got := m.awaitTable("public.a", "to get the transaction", func(t tableReport) bool { return t.Rows != 10 }).Rows; got != rows {
		t.Fatalf("a commit has %d rows, and so part of the transaction", got)
	}
	var peak int
	_, line, _ := strings.Cut(run.read(fmt.Sprintf("/proc/%d/status", run.cmd.Process.Pid)), "VmHWM:")
	_, err := fmt.Sscan(line, &peak)
	must(t, err)
	if peak<<10 > rows*rowBytes*3/4 {
		t.Errorf("the run took %d MiB for a transaction of %d", peak>>10, rows*rowBytes>>20)
	}
	run.stop()
	m.requireExact("a")
	m.requireNoReload()
}
