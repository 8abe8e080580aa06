package e2e

import (
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/lab"
)

func TestResyncLeavesTheRunInCharge(t *testing.T) {
	t.Parallel()
	source, databases := newest(t).NewDatabase(t), sqlTargets(t)
	lab.Exec(t, source, twoTables)
	k := newKafka(t, source, "")
	p := toAll(t, source, append([]string{"kafka://" + k.brokers + "?topic.prefix=shop"}, databases...))
	run := p.start()
	awaitRows := func(rows int64) {
		run.await("every copy to stream with all rows", func() bool {
			done := 0
			for _, line := range p.status().Tables {
				if line.State == "streaming" && line.Rows == rows {
					done++
				}
			}
			return done == 2*(1+len(databases))
		})
	}
	awaitRows(10)
	p.do(0, "resync", "--table", "a")
	lab.Exec(t, source, "INSERT INTO a VALUES (11, 'meanwhile'); INSERT INTO b VALUES (11, 'meanwhile')")
	run.await("a reload in each target", func() bool { return strings.Count(run.log(), "a resync was asked for") == 1+len(databases) })
	awaitRows(11)
	lab.Exec(t, source, "INSERT INTO a VALUES (12, 'after'); INSERT INTO b VALUES (12, 'after')")
	awaitRows(12)
	if log := run.stop().log(); strings.Contains(log, "failed") {
		t.Fatalf("the resync disturbed the run:\n%s", log)
	}
	for _, target := range databases {
		requireSameRows(t, source, target, "SELECT id, v FROM a")
	}
}
