package postgres

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/sourcetest"
	"github.com/tailrace/tailrace/internal/lab"
)

func (f *fixture) all() []connector.Table {
	f.Helper()
	tables, err := f.src.Discover(f.Context(), func(change.Name) bool { return true })
	f.must(err)
	return tables
}

// expectCaptures takes each table as "name capture".
func (f *fixture) expectCaptures(want ...string) {
	f.Helper()
	var got []string
	for _, t := range f.all() {
		if got = append(got, t.Name.Table+" "+string(t.Capture)); (t.Capture == connector.ByReload) != (t.Why != "") {
			f.Fatalf("%s is captured by %s because %q", t.Name, t.Capture, t.Why)
		}
	}
	f.expect(got, want...)
}

func (f *fixture) retainAll() error {
	_, err := f.src.Retain(f.Context(), f.all())
	return err
}

// fixCaptures runs the fix of each table that has one.
func (f *fixture) fixCaptures() {
	f.Helper()
	for _, t := range f.all() {
		if t.Fix != "" {
			f.fix(t.Fix)
		}
	}
}

const published = `SELECT tablename FROM pg_publication_tables ORDER BY 1`

func TestPublishingBreaksNoTable(t *testing.T) {
	eachServer(t, createT+`CREATE TABLE scratch (id int); CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE);
		CREATE TABLE nothing (id int PRIMARY KEY); ALTER TABLE nothing REPLICA IDENTITY NOTHING;
		CREATE UNLOGGED TABLE fast (id int PRIMARY KEY); CREATE TABLE heir () INHERITS (t); INSERT INTO heir VALUES (7);
		CREATE TABLE parts (id int) PARTITION BY LIST (id); ALTER TABLE parts REPLICA IDENTITY FULL;
		CREATE TABLE part1 PARTITION OF parts FOR VALUES IN (1); CREATE TABLE part2 PARTITION OF parts FOR VALUES IN (2);
		ALTER TABLE part2 ADD PRIMARY KEY (id);
		CREATE VIEW v AS TABLE t; CREATE MATERIALIZED VIEW mv AS TABLE t;
		CREATE TABLE _tailrace_state (id int PRIMARY KEY); CREATE TABLE shipped (id int PRIMARY KEY); ALTER EXTENSION plpgsql ADD TABLE shipped`, func(f *fixture) {
		f.session(`CREATE TEMPORARY TABLE brief (id int PRIMARY KEY)`)
		f.expectCaptures("deferred reload", "fast reload", "heir reload", "mv reload", "nothing reload", "parts reload", "scratch reload", "t log", "v reload")
		f.must(f.retainAll())
		f.expectQuery(published, "t")
		write := func() {
			for _, name := range []string{"scratch", "deferred", "nothing", "fast", "heir", "parts"} {
				f.exec(fmt.Sprintf(`INSERT INTO %s (id) VALUES (1); UPDATE %[1]s SET id = id; DELETE FROM %[1]s WHERE id = 1`, name))
			}
		}
		write()
		models, _ := sourcetest.Load(f, f.src, "t", "v", "mv")
		models[0].Expect(f, `1|"a"`, `2|"b"`)
		models[1].Expect(f, `1|"a"`, `2|"b"`, `7|NULL`)
		models[2].Expect(f, `1|"a"`, `2|"b"`, `7|NULL`)

		f.fixCaptures()
		f.expectCaptures("deferred log", "fast log", "heir log", "mv reload", "nothing log", "parts log", "scratch log", "t log", "v reload")
		before := f.all()
		models, cut := sourcetest.Load(f, f.src, "deferred", "fast", "heir", "nothing", "parts", "scratch", "t")
		write()
		f.exec(`INSERT INTO parts VALUES (2), (1), (1); UPDATE parts SET id = 1`)
		f.catchUp(cut, models...)
		for _, m := range models {
			f.expectExact(m)
		}

		// Even a caller that has not noticed gets them unpublished.
		f.exec(`ALTER TABLE t DROP CONSTRAINT t_pkey; CREATE TABLE part3 PARTITION OF parts FOR VALUES IN (3)`)
		_, err := f.src.Retain(f.Context(), before)
		f.must(err)
		f.expectQuery(published, "deferred", "fast", "heir", "nothing", "scratch")
		f.exec(`UPDATE t SET v = 'z'; INSERT INTO parts VALUES (3); DELETE FROM parts`)
	})
}

func TestGeneratedColumns(t *testing.T) {
	eachServer(t, `CREATE TABLE g (id int PRIMARY KEY, dbl int GENERATED ALWAYS AS (q * 2) STORED, q int); INSERT INTO g (id, q) VALUES (1, 1);
		CREATE TABLE keyed (q int, id int GENERATED ALWAYS AS (q * 2) STORED PRIMARY KEY); INSERT INTO keyed VALUES (1);
		CREATE TABLE whole (q int, dbl int GENERATED ALWAYS AS (q * 2) STORED); ALTER TABLE whole REPLICA IDENTITY FULL; INSERT INTO whole VALUES (1)`, func(f *fixture) {
		models, cut := sourcetest.Load(f, f.src, "g", "keyed", "whole")
		f.exec(`UPDATE g SET q = 21; UPDATE keyed SET q = 21; UPDATE whole SET q = 21`)
		f.catchUp(cut, models...)
		if f.version < 18 {
			f.expectCaptures("g log", "keyed reload", "whole log")
			f.expect(f.table("g").Notices, `the generated column "dbl" is left out, because the server does not publish it`)
			models[0].Expect(f, `1|21`)
			models[1].Expect(f, `1|2`)
			models[2].Expect(f, `21`)
			return
		}
		models[0].Expect(f, `1|42|21`)
		models[1].Expect(f, `21|42`)
		models[2].Expect(f, `21|42`)

		f.exec(`ALTER TABLE g ALTER dbl SET EXPRESSION AS (q * 3)`)
		if why, _ := f.src.Unlogged(f.Context(), models[0].Schema, f.table("g").Schema); why == "" {
			f.Fatal("a new expression went unnoticed")
		}
		f.exec(`ALTER TABLE g ADD w int GENERATED ALWAYS AS (q) VIRTUAL; ALTER TABLE whole ADD w int GENERATED ALWAYS AS (q) VIRTUAL`)
		f.expectCaptures("g log", "keyed log", "whole reload")
		models, cut = sourcetest.Load(f, f.src, "g", "whole")
		f.exec(`UPDATE g SET q = 5; UPDATE whole SET q = 5`)
		f.catchUp(cut, models...)
		models[0].Expect(f, `1|15|5`)
	})
}

func (f *fixture) blocking(follow bool) []connector.Finding {
	f.Helper()
	findings, err := f.src.Check(f.Context(), f.all(), follow)
	f.must(err)
	return slices.DeleteFunc(findings, func(x connector.Finding) bool { return !x.Blocking })
}

func TestChecksFixesSuffice(t *testing.T) {
	eachServer(t, createPartitioned+`CREATE SCHEMA "Q1.sa""les"; CREATE TABLE "Q1.sa""les".secret (id int PRIMARY KEY);
		INSERT INTO "Q1.sa""les".secret SELECT generate_series(1, 4); ALTER TABLE "Q1.sa""les".secret ENABLE ROW LEVEL SECURITY;
		CREATE POLICY few ON "Q1.sa""les".secret USING (id < 3); CREATE TABLE scratch (id int)`, func(f *fixture) {
		role, url := f.role("")
		f.open(url, nil)
		f.expectFault(f.table("secret").Fault, change.StopTable, "GRANT USAGE", "GRANT SELECT", "BYPASSRLS")
		f.expectFault(f.retainAll(), change.StopJob, "ALTER ROLE \""+role+"\" REPLICATION", "GRANT rds_replication TO",
			`FOR TABLE ONLY "Q1.sa""les"."secret", ONLY "public"."t" WITH`)
		if load, follow := f.blocking(false), f.blocking(true); len(load) != 3 || len(follow) != 5 {
			f.Fatalf("found %+v for a load, and %+v to follow", load, follow)
		}
		for _, finding := range f.blocking(true) {
			f.fix(finding.Fix)
		}
		if left := f.blocking(true); len(left) > 0 {
			f.Fatalf("after the fixes: %+v", left)
		}

		models, cut := sourcetest.Load(f, f.src, "secret", "t")
		f.exec(`UPDATE t SET id = id + 1; UPDATE scratch SET id = 1`)
		f.must(f.src.Recognise(f.Context(), f.catchUp(cut, models...).Position))
		models[0].Expect(f, "1", "2", "3", "4")
		models[1].Expect(f, `2|"a"`, `12|"b"`)
		removed, err := f.src.Remove(f.Context())
		f.must(err)
		f.expect(removed, "replication slot "+f.src.slot)
		f.expectQuery(published, "secret", "t")
	})
}

func TestRowSecurityAfterDiscovery(t *testing.T) {
	eachServer(t, createT+`GRANT SELECT ON t TO PUBLIC; CREATE POLICY few ON t USING (id < 2)`, func(f *fixture) {
		_, url := f.role("")
		f.open(url, nil)
		snap, schemas := sourcetest.Snapshot(f, f.src, false, "t")
		defer snap.Close()
		f.exec(`ALTER TABLE t ENABLE ROW LEVEL SECURITY`)
		_, err := sourcetest.Copy(f.Context(), snap, schemas[0])
		f.expectFault(err, change.StopTable, "row-level security")
	})
}

func TestPublicationAndSlotOfADBA(t *testing.T) {
	eachServer(t, createPartitioned+`CREATE TABLE filtered (id int PRIMARY KEY); CREATE TABLE narrow (id int PRIMARY KEY, v text);
		CREATE TABLE lacking (id int PRIMARY KEY); CREATE TABLE plain (id int PRIMARY KEY); GRANT SELECT ON ALL TABLES IN SCHEMA public TO PUBLIC`, func(f *fixture) {
		role, url := f.role("REPLICATION")
		slot := "9lives_" + role
		f.open(url, map[string]string{"publication": `Pub-1, 'x'`, "slot": slot})
		f.expectFault(f.retainAll(), change.StopJob, `CREATE PUBLICATION "Pub-1, 'x'" FOR TABLE`, "pg_create_logical_replication_slot('"+slot)

		f.exec(`CREATE PUBLICATION "Pub-1, 'x'" FOR TABLE t, filtered WHERE (id > 1), narrow (id), plain WITH (publish = 'insert')`)
		f.expectCaptures("filtered reload", "lacking reload", "narrow reload", "plain reload", "t reload")
		f.fix(f.table("plain").Fix)
		f.expectCaptures("filtered reload", "lacking reload", "narrow reload", "plain log", "t reload")
		f.fixCaptures()
		f.expectCaptures("filtered log", "lacking log", "narrow log", "plain log", "t log")
		f.fix(change.FixOf(f.retainAll()))

		models, cut := sourcetest.Load(f, f.src, "narrow", "t")
		f.exec(`INSERT INTO plain VALUES (1); INSERT INTO narrow VALUES (1, 'a'); DELETE FROM t WHERE id = 1`)
		f.expect(f.catchUp(cut, models...).Changes(), `insert narrow 1|"a"`, `delete t 1`)
		removed, err := f.src.Remove(f.Context())
		f.must(err)
		f.expect(removed)
		f.expectQuery(published, "filtered", "lacking", "narrow", "plain", "t")
		f.exec(`SELECT pg_drop_replication_slot('` + slot + `')`)
		f.expectFault(f.retainAll(), change.StopJob, "does not exist")
	})
}

// Only a table that a publication names is sure to have stayed logged.
func TestPublicationOfManyTables(t *testing.T) {
	for _, scope := range []string{"ALL TABLES", "TABLES IN SCHEMA public"} {
		t.Run(scope, func(t *testing.T) {
			eachServer(t, createT+`CREATE PUBLICATION wide FOR `+scope, func(f *fixture) {
				f.open(f.admin, map[string]string{"publication": "wide"})
				m, cut := f.load("t")
				f.exec(`DELETE FROM t WHERE id = 1`)
				f.expect(f.catchUp(cut, m).Changes(), "delete t 1")
				f.exec(`ALTER TABLE t SET UNLOGGED`, `DELETE FROM t`, `ALTER TABLE t SET LOGGED`)
				if why, _ := f.src.Unlogged(f.Context(), m.Schema, f.table("t").Schema); !strings.Contains(why, "unlogged") {
					f.Fatalf("the reason is %q", why)
				}
			})
		})
	}
}

func TestOwnerOfSomeTables(t *testing.T) {
	eachServer(t, createT+`CREATE TABLE theirs (id int PRIMARY KEY); GRANT SELECT ON theirs TO PUBLIC`, func(f *fixture) {
		role, url := f.role("REPLICATION")
		f.exec(`ALTER TABLE t OWNER TO `+role, `GRANT CREATE ON DATABASE `+lab.Query(f, f.admin, `SELECT current_database()`)[0]+` TO `+role)
		f.open(url, nil)
		f.must(f.retainAll())
		f.expectCaptures("t log", "theirs reload")
		f.fixCaptures()
		f.must(f.retainAll())
		f.expectQuery(published, "t", "theirs")
		removed, err := f.src.Remove(f.Context())
		f.must(err)
		f.expect(removed, "replication slot "+f.src.slot, "publication "+f.src.slot)
	})
}

func TestPublicationDroppedBeneathTheSlot(t *testing.T) {
	eachServer(t, createT, func(f *fixture) {
		_, cut := f.load("t")
		f.exec(`DROP PUBLICATION `+f.src.publication, `DELETE FROM t WHERE id = 1`)
		f.must(f.src.Recognise(f.Context(), cut))
		if earliest := sourcetest.Retain(f, f.src, "t"); !cut.Before(earliest) {
			f.Fatal("the gap is hidden")
		}
		m, cut := f.load("t")
		if f.version >= 18 {
			return // It skips such changes, and the stamp tells.
		}
		f.exec(`DROP PUBLICATION `+f.src.publication, `DELETE FROM t`, `CREATE PUBLICATION `+f.src.publication)
		f.expectFault(f.src.Stream(f.Context(), cut, false, sourcetest.NewSink(m)), change.Passing, "does not exist")
		f.catchUp(sourcetest.Retain(f, f.src, "t"))
	})
}

func TestOwnNames(t *testing.T) {
	long := strings.Repeat("x", 47)
	names := map[string]bool{}
	for _, pair := range [][2]string{{"a-b", "d"}, {"a_b", "d"}, {"A_b", "d"}, {"a_b", "Dé"}, {long + "1", "d"}, {long + "2", "d"}} {
		name := ownName(pair[0], pair[1])
		if !regexp.MustCompile(`^[a-z0-9_]{1,63}$`).MatchString(name) || names[name] {
			t.Errorf("%q gives %q", pair, name)
		}
		names[name] = true
	}
}
