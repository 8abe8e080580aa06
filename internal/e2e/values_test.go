package e2e

import (
	_ "embed"
	"slices"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/lab"
)

//go:embed testdata/types.sql
var typesSetup string

func TestEveryTypeIsLoadedAndStreamed(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		m := newMirror(t, lab.SharedPostgres(t, version), typesSetup+"CALL fill('plain', 0); CALL fill('printed', 0)")
		m.env = []string{"TZ=Asia/Tokyo"}
		// Only the server itself can make values of the types named pg_… that are left out.
		if missing := m.sql(`SELECT typname FROM pg_type WHERE typnamespace = 'pg_catalog'::regnamespace AND typtype IN ('b', 'r', 'm')
			AND typarray <> 0 AND typname <> 'gtsvector' AND oid NOT IN (SELECT type::regtype FROM hidden.samples)`); missing != nil {
			t.Fatalf("there are no samples of %s", missing)
		}
		m.once()
		m.sql("CALL fill('plain', 10); INSERT INTO shapes (grid, shifted) SELECT grid, shifted FROM shapes")
		m.once()
		// The first of these turns the stream from binary to text.
		m.sql("CALL fill('printed', 10); COMMIT; CALL fill('plain', 20); UPDATE plain SET id = -id WHERE id % 2 = 0")
		m.once()
		m.requireExact("plain", "printed", "shapes")
		m.requireNoReload()
		if mapped := m.status().table("public.plain").Mapped; mapped == 0 {
			t.Error("the infinite dates were not counted")
		}
		if kept := strings.Count(m.logs(), "keeping a column as text"); kept != 1 {
			t.Errorf("%d columns fell back to text, want only the shifted array", kept)
		}
	})
}

func TestOddNames(t *testing.T) {
	t.Parallel()
	const table = `"My schema"."Q1.sa""les/%41"`
	m := newMirror(t, newest(t), `CREATE SCHEMA "My schema";
		CREATE TABLE `+table+` (id int PRIMARY KEY, "Net €" int, "net €" int, "a b" int, a_b int, "order" int, "x.y" int, "q""`+"`"+`" int);
		INSERT INTO `+table+` VALUES (1, 2, 3, 4, 5, 6, 7, 8);
		CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE "T" (id int PRIMARY KEY); INSERT INTO "T" VALUES (1);
		CREATE PUBLICATION "Pub-1" FOR TABLE t, "T", `+table)
	m.sql("SELECT pg_create_logical_replication_slot('9lives', 'pgoutput')")
	m.useFile(`{source: {url: "%s", publication: Pub-1, slot: 9lives}, targets: [{url: "delta:lake"}]}`)
	m.once()
	m.sql(`ALTER TABLE ` + table + ` ADD _tr_op text, ADD "ID" int; INSERT INTO t VALUES (2);
		INSERT INTO ` + table + ` VALUES (11, 12, 13, 14, 15, 16, 17, 18, 'mine', 19); UPDATE ` + table + ` SET "net €" = 0 WHERE id = 1`)
	m.once()
	const folder = `lake/My schema/Q1.sa"les~2F~2541`
	m.compare(0, append(m.copies("lake", "t"),
		lab.Mirror{Relation: `"T"`, DeltaDir: m.path("lake/public/T")}, lab.Mirror{Relation: table, DeltaDir: m.path(folder)}))
	m.requireNoReload()
	want := []string{"id", "Net €", "net €_2", "a b", "a_b", "order", "x.y", "q\"`", "_tr_op", "ID_2"}
	if got := m.columns(folder); !slices.Equal(got, want) {
		t.Errorf("the columns are %q, want %q", got, want)
	}

	m.do(0, "remove")
	if !m.holds(`slot_name = '9lives' AND EXISTS (SELECT FROM pg_publication)` + ourSlot) {
		t.Fatal("remove dropped what the DBA made")
	}
}

func TestValueThatDoesNotFitStopsItsTableAlone(t *testing.T) {
	t.Parallel()
	m := newMirror(t, newest(t), twoTables+`CREATE TABLE prices (id int PRIMARY KEY, price numeric(8,3)); INSERT INTO prices VALUES (1, 1.5);
		CREATE TABLE lists (id int PRIMARY KEY, items int[]); INSERT INTO lists VALUES (1, '{1}')`)
	const file = `{source: {url: "%s"}, targets: [{url: "delta:lake"}]`
	m.useFile(file + "}")
	m.once()
	m.sql("INSERT INTO lists VALUES (4712, '{{1},{2}}'); INSERT INTO a VALUES (11, 'beside it')")
	requireMentions(t, m.start("--once").exits(1).output(), "public.lists (stopped)", "4712", "items", "fix:")

	run := m.start()
	m.sql("INSERT INTO prices VALUES (4711, 'NaN'); INSERT INTO a VALUES (12, 'beside it')")
	requireMentions(t, m.awaitState("public.prices", "stopped").Error, "4711", "price", "finite")
	m.sql("DELETE FROM prices WHERE id = 1; DELETE FROM a WHERE id = 1")
	m.awaitExact("a")
	m.do(1, "status")
	run.stop()
	if rows := lab.DeltaRows(t, m.path("lake/public/prices"), "SELECT * FROM t"); !slices.Equal(rows, []string{"1|1.500"}) {
		t.Fatalf("the stopped table has %q", rows)
	}

	// One is mended in the source, and the other in the pipeline file.
	m.sql("UPDATE lists SET items = '{1,2}' WHERE id = 4712")
	m.useFile(file + `, tables: [{match: "*"}, {match: prices, columns: {price: {type: string}}}]}`)
	m.once()
	m.requireExact("a", "prices", "lists")
}

func TestGeneratedColumn(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		m := newMirror(t, lab.SharedPostgres(t, version), `CREATE TABLE g (id int PRIMARY KEY, q int, twice int GENERATED ALWAYS AS (q * 2) STORED);
			CREATE TABLE whole (LIKE g INCLUDING GENERATED); ALTER TABLE whole REPLICA IDENTITY FULL;
			INSERT INTO g VALUES (1, 1), (2, 2); INSERT INTO whole VALUES (1, 1), (2, 2)`)
		m.once()
		m.sql("UPDATE g SET q = 21 WHERE id = 1; UPDATE whole SET q = 21 WHERE id = 1")
		m.once()
		copies := m.copies("lake", "g", "whole")
		if version < 18 {
			requireMentions(t, m.logs(), "twice")
			copies[0].Relation, copies[1].Relation = "(SELECT id, q FROM g) s", "(SELECT id, q FROM whole) s"
		}
		m.compare(0, copies)
	})
}
