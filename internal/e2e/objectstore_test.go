package e2e

import (
	"fmt"
	"math/rand/v2"
	"os/exec"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/lab"
)

func TestKilledOnObjectStores(t *testing.T) {
	t.Parallel()
	for _, scheme := range lab.Schemes {
		t.Run(scheme, func(t *testing.T) {
			t.Parallel()
			store, pg := lab.SharedStore(t, scheme), lab.SharedPostgres(t, lab.Versions[0])
			source, folder := pg.NewDatabase(t), store.NewFolder()
			launch(t, exec.Command(pg.Bin("pgbench"), "--initialize", "--quiet", source)).exits(0)
			lab.Exec(t, source, "DELETE FROM pgbench_accounts WHERE aid % 5 > 0; ALTER TABLE pgbench_history REPLICA IDENTITY FULL")
			p := newFilePipeline(t, `{source: {url: %q}, targets: [{url: %q, endpoint: %q, interval: 300ms}]}`, source, "delta:"+folder, store.Endpoint)
			for name, value := range store.Env {
				p.env = append(p.env, name+"="+value)
			}
			p.do(0, "check")

			writer := launch(t, exec.Command(pg.Bin("pgbench"), "--no-vacuum", "--rate=100", "--time=3600", fmt.Sprint("--random-seed=", *seed), source))
			killAtRandom(p, rand.New(rand.NewPCG(*seed, 3)), "public.pgbench_history")
			writer.kill()
			eventually(t, "pgbench's session to end", func() bool {
				return len(lab.Query(t, source, "SELECT 1 FROM pg_stat_activity WHERE application_name = 'pgbench' AND datname = current_database()")) == 0
			})
			p.deleteCache()
			if p.once(); strings.Contains(p.logs(), lab.StoreSecret) {
				t.Error("the log holds the secret")
			}
			for _, table := range []string{"pgbench_accounts", "pgbench_tellers", "pgbench_history"} {
				lab.RequireMirror(t, source, table, store.Readable(t, folder+"/public/"+table))
			}
		})
	}
}
