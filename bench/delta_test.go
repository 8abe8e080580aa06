//go:build bench

package bench

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tailrace/tailrace/internal/lab"
)

// goals are the speed targets, which are set for orders alone.
type goals struct{ loadPeer, loadLimit, backlogPeer, backlogLimit goal }

func TestDelta(t *testing.T) {
	var usualLatency samples
	t.Run("orders", func(t *testing.T) {
		lake := loadAndCatchUp(t, orders, goals{
			loadPeer: goal{atLeast: 2}, loadLimit: goal{atMost: 1.7},
			backlogPeer: goal{atLeast: 1.5}, backlogLimit: goal{atMost: 1.5},
		})
		_, usualLatency = lake.scatter(t, goal{atMost: 100})
	})
	t.Run("narrow", func(t *testing.T) { loadAndCatchUp(t, narrow, goals{}) })
	t.Run("wide", func(t *testing.T) { loadAndCatchUp(t, wide, goals{}) })
	t.Run("transaction", hugeTransaction)
	if *large {
		t.Run("large", func(t *testing.T) { largeTable(t, usualLatency) })
	}
}

// lake is a pipeline into a Delta Lake of its own.
type lake struct {
	pipeline
	root string
}

func newLake(t *testing.T, s *source, name string) lake {
	root := t.TempDir()
	return lake{s.newPipeline(t, name, "delta:"+root), root}
}

func (l lake) tableDir() string { return filepath.Join(l.root, "public", l.table) }

// once times tailrace run --once, and checks the mirror that it leaves.
func (l lake) once(t *testing.T) sample {
	t.Logf("running and checking pipeline %s", l.name)
	s := l.run(t, l.command(t, "--once"))
	lab.RequireMirror(t, l.url, l.table, l.tableDir())
	return s
}

// loadAndCatchUp interleaves the contestants, so that a drift in the machine's
// speed touches them alike. It returns one of the lakes, caught up.
func loadAndCatchUp(t *testing.T, w workload, g goals) lake {
	var lakes []lake
	var limit, peer, ours samples
	s := newSource(t, w)
	for i := range *repetitions {
		lakes = append(lakes, newLake(t, s, fmt.Sprint("lake", i+1)))
		limit = append(limit, s.copyLimit(t))
		peer = append(peer, adbcLoad(t, s))
		ours = append(ours, lakes[i].once(t))
	}
	load := newSection(t, "Load %s, %d rows", s.table, s.rows)
	load.time("limit: binary COPY to nowhere", limit)
	load.time("ADBC + deltalake 0.18.2", peer)
	load.time("tailrace", ours)
	load.ratio("speed against ADBC + deltalake", peer, ours, g.loadPeer)
	load.ratio("time against the limit", ours, limit, g.loadLimit)
	load.memory("ADBC + deltalake", peer)
	load.ownMemory(ours)

	b, changes := s.writeBacklog(t), 0
	limit, peer, ours = nil, nil, nil
	for _, l := range lakes {
		var drain sample
		drain, changes = b.streamLimit(t)
		limit = append(limit, drain)
		peer = append(peer, b.recvlogical(t))
		ours = append(ours, l.once(t))
	}
	merge := newSection(t, "Backlog of %s, %d changes", s.table, changes)
	merge.time("limit: the stream discarded", limit)
	merge.time("pg_recvlogical to nowhere", peer)
	merge.time("tailrace", ours)
	merge.ratio("speed against pg_recvlogical", peer, ours, g.backlogPeer)
	merge.ratio("time against the limit", ours, limit, g.backlogLimit)
	merge.ownMemory(ours)
	return lakes[0]
}

// adbcLoad times the peer from connecting to committing: Python's start is not counted.
func adbcLoad(t *testing.T, s *source) sample {
	dir := t.TempDir()
	var out bytes.Buffer
	cmd := exec.Command(lab.Program(t, "peers", "python"), "-I", "adbc_load.py", s.url, s.table, dir)
	cmd.Stdout = &out
	run := s.run(t, cmd)
	var err error
	run.elapsed, err = time.ParseDuration(strings.TrimSpace(out.String()) + "s")
	must(t, err)

	// ADBC leaves uuid and jsonb in their wire forms.
	columns := lab.Query(t, s.url, `SELECT CASE WHEN atttypid::regtype IN ('uuid', 'jsonb')
		THEN format('%s_send(%I)', atttypid::regtype, attname) ELSE quote_ident(attname) END
		FROM pg_attribute WHERE attrelid = '`+s.table+`'::regclass AND attnum > 0 ORDER BY attnum`)
	lab.RequireMirror(t, s.url, "(SELECT "+strings.Join(columns, ", ")+" FROM "+s.table+") s", dir)
	must(t, os.RemoveAll(dir))
	return run
}

// hugeTransaction updates every row and adds two thirds as many, in one transaction.
func hugeTransaction(t *testing.T) {
	l := newLake(t, newSource(t, orders), "lake")
	l.once(t)
	added := l.rows * 2 / 3
	lab.Exec(t, l.url, fmt.Sprintf(
		"UPDATE orders SET amount = amount + 1; INSERT INTO orders SELECT * FROM gen(loaded() + 1, loaded() + %d)", added))
	ours := samples{l.once(t)}
	report := newSection(t, "One transaction of %d changes", l.rows+added)
	report.time("tailrace", ours)
	report.ownMemory(ours)
}

// largeTable takes ten times the rows through the same steps, once and without peers.
func largeTable(t *testing.T, usualLatency samples) {
	w := orders
	w.rows *= 10
	l := newLake(t, newSource(t, w), "lake")
	limit, ours := samples{l.copyLimit(t)}, samples{l.once(t)}
	load := newSection(t, "Load orders, %d rows", l.rows)
	load.time("limit: binary COPY to nowhere", limit)
	load.time("tailrace", ours)
	load.ratio("time against the limit", ours, limit, goal{})
	load.ownMemory(ours)

	l.writeBacklog(t)
	ours = samples{l.once(t)}
	merge := newSection(t, "Backlog of %d transactions into those", l.transactions)
	merge.time("tailrace", ours)
	merge.ownMemory(ours)

	report, latency := l.scatter(t, goal{})
	if usualLatency != nil {
		report.ratio("time against a tenth of the rows", latency, usualLatency, goal{atMost: 2})
	}
}
