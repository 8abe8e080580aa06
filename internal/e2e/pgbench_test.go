package e2e

import (
	_ "embed"
	"flag"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"testing"
	"time"

	"github.com/tailrace/tailrace/internal/lab"
)

var (
	seed  = flag.Uint64("seed", 1, "seed of the writes, and of the moments at which runs are killed")
	kills = flag.Int("kills", 6, "how many runs are killed at random moments")
)

//go:embed testdata/pgbench_setup.sql
var pgbenchSetup string

// pgbenchTables are the tables, in the schema public, that crashUnderPgbench writes to.
var pgbenchTables = []string{"pgbench_accounts", "pgbench_branches", "pgbench_tellers", "pgbench_history", "documents"}

// crashUnderPgbench kills a pipeline again and again, in its load and in its stream,
// while pgbench writes. When the writes have ended and it has caught up, it calls check.
// The flags are the pipeline's, and env is added to its environment.
func crashUnderPgbench(t *testing.T, version int, target string, flags, env []string, check func(p *pipeline, source string)) {
	pg := lab.StartPostgres(t, version)
	source := pg.NewDatabase(t)
	launch(t, exec.Command(pg.Bin("pgbench"), "--initialize", "--quiet", source)).exits(0)
	lab.Exec(t, source, pgbenchSetup)
	network := startProxy(t, source)
	p := newPipeline(t, append([]string{network.url, target}, flags...)...)
	p.env = env
	lab.Binary(t) // built before the writes begin
	writer := launch(t, exec.Command(pg.Bin("pgbench"), "--no-vacuum", "--client=2", "--rate=200", "--time=3600", "--max-tries=10",
		fmt.Sprint("--random-seed=", *seed), "--builtin=tpcb-like", "--file=testdata/pgbench_moves.sql", source))

	killInLoad(p, network, "public.pgbench_accounts")
	killAtRandom(p, rand.New(rand.NewPCG(*seed, uint64(version))), "public.pgbench_history")

	writer.kill()
	eventually(t, "pgbench's sessions to end", func() bool {
		return len(lab.Query(t, source, "SELECT 1 FROM pg_stat_activity WHERE application_name = 'pgbench'")) == 0
	})
	p.once()
	requireMentions(t, p.logs(), "public.pgbench_accounts: resuming the load")
	check(p, source)
}

// killInLoad kills one run that has finished no chunk of the source's largest
// table, and one that has recorded some and not all.
func killInLoad(p *pipeline, network *proxy, table string) {
	for _, finishChunk := range []bool{false, true} {
		network.holdBulk()
		run := p.start()
		run.await("two chunks to be under way", func() bool { return network.held() >= 2 })
		if finishChunk {
			time.Sleep(time.Second) // a load that is younger records no progress
			network.releaseOne()
			p.awaitTable(table, "to record a chunk", func(t tableReport) bool { return t.State == "loading" && t.Loaded > 0 })
		}
		run.kill()
		network.releaseAll()
	}
}

// killAtRandom kills runs at random moments, and sometimes deletes the cache.
// Every second run first gets as far as changing the number of rows in a table.
func killAtRandom(p *pipeline, random *rand.Rand, growing string) {
	for i := range *kills {
		before := p.status().table(growing).Rows
		run := p.start()
		if i%2 == 1 {
			p.awaitTable(growing, "to get a commit", func(t tableReport) bool { return t.Rows != before })
		}
		time.Sleep(time.Duration(random.Int64N(int64(1200 * time.Millisecond))))
		run.kill()
		if i == 1 || random.IntN(3) == 0 {
			p.deleteCache()
		}
	}
}
