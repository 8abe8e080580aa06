package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/lab"
)

const compact = `
import sys
from deltalake import DeltaTable
print(DeltaTable(sys.argv[1]).optimize.compact()["numFilesRemoved"], end="")`

// optimize runs deltalake's compaction, which must find something to do.
func (m *mirror) optimize(table string) {
	if removed := lab.Python(m.t, compact, m.path("lake/public/"+table)); string(removed) == "0" {
		m.t.Fatal("deltalake compacted nothing")
	}
}

func TestOptimizeBesideARun(t *testing.T) {
	t.Parallel()
	m := newMirror(t, newest(t), twoTables)
	run := m.start()
	m.awaitState("public.a", "streaming")
	m.sql("INSERT INTO a VALUES (11, 'second file')")
	m.awaitTable("public.a", "to get the row", func(t tableReport) bool { return t.Rows == 11 })
	m.optimize("a")
	m.sql("UPDATE a SET v = 'moved' WHERE id IN (1, 11); DELETE FROM a WHERE id = 2")
	m.awaitExact("a")
	m.requireNoReload()

	// Now the table has a deletion vector, which deltalake's compaction ignores.
	m.optimize("a")
	run.awaitLog("public.a: reloading: another engine changed the table's rows")
	m.awaitExact("a")
	m.sql("UPDATE a SET v = 'again' WHERE id = 3")
	m.awaitExact("a")
	run.stop()

	m.optimize("a")
	requireMentions(t, m.do(0, "status").output(), "another engine changed the table's rows")
	requireMentions(t, m.once().log(), "another engine changed the table's rows")
	m.requireExact("a")
}

func TestOptimizeRacesWithCommits(t *testing.T) {
	t.Parallel()
	m := newMirror(t, newest(t), twoTables)
	m.once()
	run := m.start()
	writer := m.session("writer")
	writes := writer.Exec(t.Context(), `DO $$ BEGIN FOR i IN 11..1000000 LOOP
		INSERT INTO a VALUES (i, 'new'); COMMIT; PERFORM pg_sleep(0.1); END LOOP; END $$`)
	lab.Python(t, `
import sys, time
from deltalake import DeltaTable
from deltalake.exceptions import CommitFailedError
done, deadline = 0, time.monotonic() + float(sys.argv[2])
while done < 3:
    assert time.monotonic() < deadline, "deltalake got no commit through"
    try:
        done += DeltaTable(sys.argv[1]).optimize.compact()["numFilesRemoved"] > 0
    except CommitFailedError:
        pass
    time.sleep(0.2)`, m.path("lake/public/a"), fmt.Sprint(patience.Seconds()))
	must(t, writer.CancelRequest(t.Context()))
	_ = writes.Close() // cancelled
	m.sql("UPDATE a SET v = 'moved' WHERE id % 2 = 0")
	m.awaitExact("a")
	run.stop()
	m.requireNoReload()
}

func TestRestoredTarget(t *testing.T) {
	t.Parallel()
	for name, folder := range map[string]string{"whole lake": "lake", "one table": "lake/public/a"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := newMirror(t, newest(t), twoTables)
			m.once()
			restorePaused, restoreRunning := backUp(t, m.path(folder)), backUp(t, m.path(folder))
			m.sql("DELETE FROM a WHERE id = 1; INSERT INTO a VALUES (11, 'after the backup')")
			m.once()
			restorePaused()
			requireMentions(t, m.once().log(), "public.a: reloading")
			m.requireExact("a", "b")

			run := m.start()
			m.sql("DELETE FROM a WHERE id = 2")
			m.awaitExact("a")
			restoreRunning()
			run.awaitLog("public.a: reloading")
			m.awaitExact("a", "b")
			must(t, os.Rename(m.path(folder), m.path("deleted")))
			m.awaitExact("a", "b")
			run.stop()
		})
	}
}

func TestOneBrokenTargetOfTwo(t *testing.T) {
	t.Parallel()
	m := newMirror(t, newest(t), twoTables)
	m.useFile(`{source: {url: "%s"}, targets: [{url: "delta:lake"}, {url: "delta:disk/other"}]}`)
	breakDisk := func() {
		must(t, os.Rename(m.path("disk"), m.path("unplugged")))
		must(t, os.WriteFile(m.path("disk"), nil, 0o600))
	}
	mendDisk := func() {
		must(t, os.Remove(m.path("disk")))
		must(t, os.Rename(m.path("unplugged"), m.path("disk")))
	}
	m.once()
	breakDisk()
	m.sql("DELETE FROM a WHERE id = 1")
	requireMentions(t, m.start("--once").exits(1).log(), "disk/other")
	m.requireExact("a")
	mendDisk()

	run := m.start()
	m.compare(patience, m.copies("disk/other", "a"))
	breakDisk()
	for id := 2; id < 4; id++ {
		m.sql(fmt.Sprint("DELETE FROM a WHERE id = ", id))
		m.awaitExact("a")
	}
	run.awaitLog("target stopped")
	if lines := m.status().Tables; lines[0].State != "streaming" || lines[2].State != "stopped" || lines[2].Fix == "" {
		t.Fatalf("status has %+v", lines)
	}
	run.stop()
	mendDisk()
	m.once()
	m.compare(0, m.copies("disk/other", "a", "b"))
	m.requireNoReload()
}

func TestTableThatIsNotOursStopsAlone(t *testing.T) {
	t.Parallel()
	m := newMirror(t, newest(t), twoTables)
	lab.Python(t, `
import sys, pyarrow, deltalake
deltalake.write_deltalake(sys.argv[1], pyarrow.table({"theirs": [1]}))`, m.path("lake/public/b"))
	requireMentions(t, m.do(1, "check").output(), "did not create")
	requireMentions(t, m.start("--once").exits(1).output(), "public.b (stopped)", "did not create")
	if m.commits("lake/public/b") != 1 {
		t.Fatal("another's table was written to")
	}
	m.requireExact("a")
}

func TestManyCommitsLeaveASmallTableThatFiltersRightly(t *testing.T) {
	t.Parallel()
	m := newMirror(t, newest(t), `CREATE TABLE edges (id int PRIMARY KEY, at timestamptz, note text, amount numeric(32,2), ratio float8);
		INSERT INTO edges SELECT i, '2024-01-01 09:00Z', 'a', 0, 0 FROM generate_series(1, 30000) i;
		INSERT INTO edges VALUES (-1, '2024-01-01 09:00:00.0007Z', repeat('z', 200), 999999999999999999999999999999.99, 'Infinity'),
			(-2, NULL, NULL, NULL, 'NaN')`)
	m.useFile(`{source: {url: "%s"}, targets: [{url: "delta:lake", interval: 0s}]}`)
	m.once()
	m.start()
	const commits = 120
	writer := m.session("writer")
	for i := range commits {
		before := m.commits("lake/public/edges")
		execute(t, writer, fmt.Sprint("UPDATE edges SET note = 'b' WHERE id = ", 1+i*241))
		eventually(t, "a commit", func() bool { return m.commits("lake/public/edges") > before })
	}
	m.awaitExact("edges")
	got := lab.Python(t, `
import glob, sys, polars, pyarrow
from deltalake import DeltaTable, QueryBuilder
table = DeltaTable(sys.argv[1])
print("few files", len(table.file_uris()) < 30, "checkpoint", bool(glob.glob(sys.argv[1] + "/_delta_log/*.checkpoint*.parquet")))
for where in sys.argv[2:]:
    print(pyarrow.table(QueryBuilder().register("t", table).execute("SELECT id FROM t WHERE " + where).read_all()).column(0).to_pylist())
print(polars.scan_delta(sys.argv[1]).filter(polars.col("note") > "z" * 199).collect()["id"].to_list())`, m.path("lake/public/edges"),
		"at > '2024-01-01T09:00:00.0005Z'", "note = '"+strings.Repeat("z", 200)+"'", "amount > '999999999999999999999999999999.98'",
		"ratio = 'Infinity'::double", "isnan(ratio)", "id = 24101", "id = 24102")
	if want := "few files True checkpoint True\n[-1]\n[-1]\n[-1]\n[-1]\n[-2]\n[24101]\n[24102]\n[-1]\n"; string(got) != want {
		t.Fatalf("the readers found:\n%swant:\n%s", got, want)
	}
}
