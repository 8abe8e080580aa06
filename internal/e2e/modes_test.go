package e2e

import (
	_ "embed"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/tailrace/tailrace/internal/lab"
)

//go:embed testdata/modes_setup.sql
var modesSetup string

// A trigger in the source keeps a ledger of the changes, from which SQL works out what each mode should hold.
func TestModesKilledUnderPgbench(t *testing.T) {
	t.Parallel()
	pg := lab.StartPostgres(t, newestVersion)
	source := pg.NewDatabase(t)
	lab.Exec(t, source, modesSetup)
	p := newFilePipeline(t, `
source: {url: %q}
targets:
  - {url: "delta:audit", mode: audit, audit_columns: [old]}
  - {url: "delta:history", mode: history}
  - {url: "delta:soft", mode: soft-delete}
  - {url: "delta:append", mode: append}
tables: [{match: items}]`, source)
	p.once()
	writer := launch(t, exec.Command(pg.Bin("pgbench"), "--no-vacuum", "--client=2", "--rate=100", "--time=3600",
		fmt.Sprint("--random-seed=", *seed), "--file=testdata/modes_writes.sql", source))
	killAtRandom(p, rand.New(rand.NewPCG(*seed, 0)), "public.items")
	writer.kill()
	eventually(t, "pgbench's sessions to end", func() bool {
		return len(lab.Query(t, source, "SELECT 1 FROM pg_stat_activity WHERE application_name = 'pgbench'")) == 0
	})
	p.once()
	p.requireNoReload()

	const values = "id, turn, md5(body) AS body"
	for lake, queries := range map[string][2]string{
		"audit": {
			`SELECT concat_ws('|', CASE op WHEN 'L' THEN 0 ELSE row_number() OVER (ORDER BY n) END, op, id, turn, body) FROM ledger`,
			`SELECT CASE _tr_op WHEN 'L' THEN 0 ELSE row_number() OVER (ORDER BY _tr_seq) END AS n, _tr_op, ` + values + ` FROM t`,
		},
		"soft": {
			`SELECT DISTINCT ON (id) concat_ws('|', op, id, turn, body) FROM ledger ORDER BY id, n DESC`,
			`SELECT _tr_op, ` + values + ` FROM t`,
		},
		// Item 0 tells which turn each time belongs to.
		"history": {
			`SELECT concat_ws('|', at, coalesce(ended::text, 'NULL'), id, turn, body) FROM (
				SELECT *, lead(at) OVER (PARTITION BY id ORDER BY at) AS ended
				FROM (SELECT DISTINCT ON (id, at) * FROM ledger ORDER BY id, at, n DESC) net) v WHERE op <> 'D'`,
			`WITH clock AS (SELECT _tr_valid_from AS moment, turn AS n FROM t WHERE id = 0)
				SELECT a.n AS began, CASE WHEN _tr_valid_to IS NOT NULL THEN coalesce(b.n, -1) END AS ended, ` + values + `
				FROM t LEFT JOIN clock a ON a.moment = _tr_valid_from LEFT JOIN clock b ON b.moment = _tr_valid_to`,
		},
		// A row that moves is in the ledger as a D and an I, and was not inserted.
		"append": {
			`SELECT concat_ws('|', id, turn, body) FROM (SELECT *, lag(op || at) OVER (ORDER BY n) AS previous FROM ledger) l
				WHERE op = 'L' OR op = 'I' AND previous <> 'D' || at`,
			`SELECT ` + values + ` FROM t`,
		},
	} {
		want, got := lab.Query(t, source, queries[0]), lab.DeltaRows(t, p.path(lake+"/public/items"), queries[1])
		if slices.Sort(want); len(want) <= 101 || !slices.Equal(want, got) {
			t.Errorf("%s should have %d rows (-want +got):\n%.3000s", lake, len(want), cmp.Diff(want, got))
		}
	}
}
