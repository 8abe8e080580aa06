package e2e

import (
	"encoding/json"
	"os/exec"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/lab"
)

func TestRoleWithLeastRightsAfterChecksFixes(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		pg := lab.StartPostgres(t, version, "wal_level=replica")
		m := newMirror(t, pg, twoTables+`CREATE ROLE reader LOGIN; CREATE SCHEMA hr; CREATE TABLE hr.staff AS TABLE a;
			ALTER TABLE hr.staff ADD PRIMARY KEY (id); CREATE TABLE scratch AS TABLE a`)
		m.args[0] = pg.URL("reader", path.Base(m.source))
		var check struct{ Findings []struct{ Fix string } }
		must(t, json.Unmarshal([]byte(m.do(1, "check", "--json").output()), &check))
		for _, finding := range check.Findings {
			psql := exec.Command(pg.Bin("psql"), "-X", "-v", "ON_ERROR_STOP=1", m.source)
			psql.Stdin = strings.NewReader(finding.Fix)
			launch(t, psql).exits(0)
		}
		pg.Stop(t)
		pg.Start(t)
		m.do(0, "check")
		if !m.holds(`rolreplication AND NOT (rolsuper OR rolbypassrls OR has_database_privilege(oid, current_database(), 'CREATE')
			OR has_table_privilege(oid, 'a', 'INSERT, UPDATE, DELETE')) FROM pg_roles WHERE rolname = 'reader'`) {
			t.Fatal("check asked for more than REPLICATION and SELECT")
		}

		m.once()
		m.sql("UPDATE a SET v = 'second'; DELETE FROM hr.staff WHERE id = 1; UPDATE scratch SET v = 'second'")
		if r := m.once("--json").report(); r.table("public.a").Changes != 10 || r.table("hr.staff").Changes != 1 {
			t.Fatalf("the tables did not stream: %+v", r)
		}
		m.compare(0, append(m.copies("lake", "a", "b", "scratch"), lab.Mirror{Relation: "hr.staff", DeltaDir: m.path("lake/hr/staff")}))
		m.do(0, "remove")
		if m.sql("SELECT 1"+ourSlot) != nil {
			t.Fatal("remove left the slot")
		}
	})
}

func TestRowSecurityNeverShortensACopy(t *testing.T) {
	t.Parallel()
	pg := lab.StartPostgres(t, newestVersion)
	m := newMirror(t, pg, twoTables+`CREATE ROLE reader LOGIN REPLICATION; GRANT SELECT ON a, b TO reader; CREATE PUBLICATION dba FOR TABLE a, b;
		ALTER TABLE a ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON a USING (id < 4)`)
	m.args[0] = pg.URL("reader", path.Base(m.source)) + "?publication=dba"
	stopped := m.start("--once", "--json").exits(1).report().table("public.a")
	if stopped.State != "stopped" || m.commits("lake/public/a") > 0 || m.commits("lake/public/b") == 0 {
		t.Fatalf("want only the filtered table stopped: %+v", stopped)
	}
	m.sql(stopped.Fix)
	m.once()
	m.requireExact("a", "b")
}

func TestTablesThatCannotStreamAreReloadedAndStayWritable(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		m := newMirror(t, lab.SharedPostgres(t, version), twoTables+`CREATE TABLE keyless AS TABLE a; CREATE VIEW seen AS TABLE a;
			CREATE TABLE deferred AS TABLE a; ALTER TABLE deferred ADD PRIMARY KEY (id) DEFERRABLE;
			CREATE UNLOGGED TABLE unlogged AS TABLE a; ALTER TABLE unlogged ADD PRIMARY KEY (id)`)
		reloaded := []string{"keyless", "deferred", "unlogged", "seen"}
		m.once()
		for _, table := range reloaded {
			m.sql("UPDATE " + table + " SET v = 'second' WHERE id = 1; DELETE FROM " + table + " WHERE id = 2")
		}
		m.once()
		m.requireExact(reloaded...)

		// A table that loses its key is unpublished, and one that gets an identity streams.
		run := m.start()
		m.awaitState("public.b", "streaming")
		m.sql("ALTER TABLE b DROP CONSTRAINT b_pkey;" + m.status().table("public.keyless").Fix)
		run.await("b to be unpublished", func() bool {
			return slices.Equal(m.sql("SELECT tablename FROM pg_publication_tables ORDER BY 1"), []string{"a", "keyless"})
		})
		run.awaitLog("public.b: the table cannot stream")
		m.sql("UPDATE b SET v = 'second'; UPDATE keyless SET v = 'third'")
		m.awaitExact("keyless")
		run.stop()
		m.once()
		m.requireExact("b")
		if n := m.commits("lake/public/unlogged"); n != 2 {
			t.Errorf("a table that changed once has %d commits", n)
		}
	})
}

func TestSlotMadeBeforeItsPublication(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		m := newMirror(t, lab.SharedPostgres(t, version), twoTables)
		slot := path.Base(m.source)
		m.sql("SELECT pg_create_logical_replication_slot('" + slot + "', 'pgoutput')")
		m.sql("INSERT INTO a VALUES (11, 'unpublished')")
		m.args[0] += "?slot=" + slot
		m.once()
		m.sql("INSERT INTO a VALUES (12, 'published')")
		m.once()
		m.requireExact("a")
	})
}

func TestInitialLoadShowsOnePointInTimeAndLeavesNothing(t *testing.T) {
	t.Parallel()
	m := newMirror(t, newest(t), twoTables+largeTable+"CREATE SCHEMA before; CREATE TABLE before.large AS TABLE large; CREATE TABLE before.a AS TABLE a")
	network := m.throughProxy()
	m.args = append(m.args, "--load=initial", "--tables=public.*")
	network.holdBulk()
	run := m.start()
	run.await("the load to be under way", func() bool { return network.held() > 0 })
	m.sql("DELETE FROM large WHERE id % 2 = 0; DELETE FROM a")
	network.releaseAll()
	run.exits(0)
	copies := m.copies("lake", "large", "a")
	copies[0].Relation, copies[1].Relation = "before.large", "before.a"
	m.compare(0, copies)
	m.requireNothingLeft()

	m.start().exits(0)
	m.requireExact("large", "a")
}

func TestIncrementalCopiesOnlyChangesUntilBothIsAsked(t *testing.T) {
	t.Parallel()
	m := newMirror(t, newest(t), twoTables+`ALTER TABLE a ADD body text, ALTER body SET STORAGE EXTERNAL; UPDATE a SET body = repeat('q', 9000)`)
	m.once("--load=incremental")
	m.sql("INSERT INTO a VALUES (11, 'new'); UPDATE a SET v = 'changed' WHERE id = 1; DELETE FROM a WHERE id = 2; UPDATE a SET id = 33 WHERE id = 3")
	m.once("--load=incremental")
	m.compare(0, []lab.Mirror{{Relation: "(SELECT * FROM a WHERE id IN (1, 11, 33)) s", DeltaDir: m.path("lake/public/a")}})
	m.once("--load=both")
	m.requireExact("a", "b")
}

// requireNothingLeft waits for the pipeline's sessions to end, and requires that it has no slot or publication.
func (m *mirror) requireNothingLeft() {
	m.t.Helper()
	eventually(m.t, "the pipeline's sessions to end", func() bool {
		return m.sql("SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'tailrace'") == nil
	})
	if left := m.sql("SELECT slot_name FROM pg_replication_slots WHERE database = current_database() UNION SELECT pubname FROM pg_publication"); left != nil {
		m.t.Fatalf("the source still has %s", left)
	}
}
