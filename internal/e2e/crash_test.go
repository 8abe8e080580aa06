package e2e

import (
	"fmt"
	"strings"
	"testing"
)

func TestKilledUnderPgbench(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		crashUnderPgbench(t, version, "delta:lake", nil, nil, func(p *pipeline, source string) {
			(&mirror{p, source}).requireExact(pgbenchTables...)
			p.requireNoReload()
		})
	})
}

// Each case changes a table whose load was killed halfway.
func TestLoadKilledHalfway(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		setup, change string
		resumes       bool
	}{
		"rewritten":  {largeTable, `DELETE FROM large WHERE id <= 2000; CLUSTER large USING large_pkey`, false},
		"truncated":  {largeTable, `TRUNCATE large; INSERT INTO large SELECT i, 'new' FROM generate_series(19000, 40000) i`, false},
		"new column": {largeTable, `ALTER TABLE large ADD n int DEFAULT 4; UPDATE large SET n = 5 WHERE id % 1000 = 0`, false},
		"rows moved between pages": {largeTable, `DELETE FROM large WHERE id % 3 = 0; VACUUM large;
			UPDATE large SET v = upper(v) WHERE id > 15000; UPDATE large SET id = -id WHERE id % 7 = 0`, true},
		"keys that ignore case": {`CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
			CREATE TABLE large (id text COLLATE loose PRIMARY KEY, v text);
			INSERT INTO large SELECT (ARRAY['apple', 'Berry', 'çay', 'Date', 'elm'])[i % 5 + 1] || i, repeat(md5(i::text), 12)
			FROM generate_series(1, 20000) i`, `UPDATE large SET id = upper(id) WHERE v < '4'; UPDATE large SET v = 'x' WHERE v > 'c'`, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := newMirror(t, newest(t), c.setup)
			killInLoad(m.pipeline, m.throughProxy(), "public.large")
			for statement := range strings.SplitSeq(c.change, ";") {
				m.sql(statement)
			}
			if resumed := strings.Contains(m.once().log(), "resuming the load"); resumed != c.resumes {
				t.Errorf("resumed is %t, want %t", resumed, c.resumes)
			}
			m.requireExact("large")
		})
	}
}

func TestKilledInsideATransaction(t *testing.T) {
	t.Parallel()
	m := newMirror(t, newest(t), twoTables)
	network := m.throughProxy()
	m.once()
	m.sql(`COPY a (id) FROM PROGRAM 'seq 11 50000'; DELETE FROM b WHERE id = 1`)
	network.holdBulk()
	run := m.start()
	run.await("the stream to be cut short", func() bool { return network.held() > 0 })
	run.kill()
	network.releaseAll()
	if rows := m.status().table("public.a").Rows; rows != 10 {
		t.Fatalf("the copy has %d rows, and so part of a transaction", rows)
	}
	m.once()
	m.requireExact("a", "b")
	m.requireNoReload()
}

// One target commits at once, and the other holds its rows back while the server asks how far they have come.
func TestKilledWithRowsInFlight(t *testing.T) {
	t.Parallel()
	m := newMirror(t, newest(t), twoTables)
	m.useFile(`{source: {url: "%s?wal_sender_timeout=5s"}, targets: [{url: "delta:lake"}, {url: "delta:slow", interval: 1h}]}`)
	m.once()
	run := m.start()
	for _, table := range []string{"a", "b"} {
		m.sql("INSERT INTO " + table + " VALUES (11, 'in flight')")
		m.awaitTable("public."+table, "to get the row", func(t tableReport) bool { return t.Rows == 11 })
	}
	for range 2 {
		replied := fmt.Sprintf("reply_time > '%s' FROM pg_stat_replication WHERE pid IN (SELECT active_pid %s)", m.sql("SELECT now()")[0], ourSlot)
		run.await("a reply to the server", func() bool { return m.holds(replied) })
	}
	run.kill()
	if last := m.status().Tables[3]; last.Rows != 10 {
		t.Fatalf("the slow target held nothing back: %+v", last)
	}
	m.once()
	m.compare(0, append(m.copies("lake", "a", "b"), m.copies("slow", "a", "b")...))
	m.requireNoReload()
}
