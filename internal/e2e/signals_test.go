//go:build unix

package e2e

import (
	"strings"
	"syscall"
	"testing"
)

func TestSignalsEndARunCleanly(t *testing.T) {
	t.Parallel()
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM} {
		t.Run(signal.String(), func(t *testing.T) {
			t.Parallel()
			m := newMirror(t, newest(t), twoTables+largeTable)
			network := m.throughProxy()
			network.holdBulk()
			run := m.start()
			run.await("the load to be under way", func() bool { return network.held() > 0 })
			requireMentions(t, run.signal(signal).exits(0).output(), "replication slot", "tailrace remove")
			network.releaseAll()

			run = m.start()
			m.awaitState("public.large", "streaming")
			m.sql("DELETE FROM a WHERE id = 1")
			m.awaitTable("public.a", "to get the delete", func(t tableReport) bool { return t.Rows == 9 })
			m.sql("UPDATE large SET v = 'under way'; UPDATE b SET v = 'under way'")
			requireMentions(t, run.signal(signal).exits(0).output(), "replication slot", "tailrace remove")
			if state := m.status().table("public.a").State; state != "paused" {
				t.Fatalf("after the run the table is %s", state)
			}
			m.once()
			m.requireExact("a", "b", "large")
			m.requireNoReload()
		})
	}
}

func TestSecondRunTakesOver(t *testing.T) {
	t.Parallel()
	t.Run("from a live one", func(t *testing.T) {
		t.Parallel()
		m := newMirror(t, newest(t), twoTables)
		first := m.start()
		m.awaitState("public.a", "streaming")
		m.sql("DELETE FROM a WHERE id = 1")
		m.once()
		requireMentions(t, first.exits(1).log(), "taken over")
		if summary := first.output(); strings.Contains(summary, "remove") || strings.Contains(summary, "grows") {
			t.Fatalf("the summary speaks of a log that another run reads:\n%s", summary)
		}
		m.requireExact("a")
		m.requireNoReload()
	})
	t.Run("from one frozen in a transaction", func(t *testing.T) {
		t.Parallel()
		m := newMirror(t, newest(t), twoTables)
		network := m.throughProxy()
		m.once()
		m.sql("INSERT INTO a SELECT i, 'older' FROM generate_series(11, 12000) i")
		takeOver(m, network, "UPDATE a SET v = 'newer' WHERE id % 2 = 0; DELETE FROM a WHERE id % 3 = 0", "a")
	})
	t.Run("from one frozen in a load", func(t *testing.T) {
		t.Parallel()
		m := newMirror(t, newest(t), largeTable)
		takeOver(m, m.throughProxy(), "UPDATE large SET v = 'newer' WHERE id % 2 = 0", "large")
	})
}

// takeOver freezes a run in the midst of its work, lets another overtake it, and wakes the first.
func takeOver(m *mirror, network *proxy, change, table string) {
	network.holdBulk()
	frozen := m.start()
	frozen.await("rows to be under way", func() bool { return network.held() > 0 })
	frozen.signal(syscall.SIGSTOP)
	network.releaseAll()
	m.sql(change)
	m.once()
	commits := m.commits("lake/public/" + table)
	requireMentions(m.t, frozen.signal(syscall.SIGCONT).exits(1).log(), "taken over")
	if m.commits("lake/public/"+table) != commits {
		m.t.Fatal("the run that was frozen has committed")
	}
	m.sql("DELETE FROM " + table + " WHERE id % 5 = 0")
	m.once()
	m.requireExact(table)
	m.requireNoReload()
}
