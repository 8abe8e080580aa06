package lab

import (
	_ "embed"
	"strings"
	"testing"
)

//go:embed testdata/write_sample.py
var writeSample string

const sample = `
CREATE TABLE sample (id bigint, flag bool, f4 real, f8 float8, amount numeric, day date, at timestamptz,
	wall timestamp, bytes bytea, note text, span interval, ints int[], codes char(2)[], days date[], floats float8[],
	owner regclass);
INSERT INTO sample VALUES (1, true, 0.1, 0, 0.5, 'infinity', 'infinity', '0044-03-15 BC', '\x00ff',
	E'é\t\n\r\\\b\f\x0b"''', '1 day 2 hours', '{1,NULL,3}', ARRAY['a', NULL, '",'], '{infinity,1970-01-01}', '{-0,1.5}',
	'sample');
INSERT INTO sample VALUES (2, false, 'NaN', '-Infinity', -1e35 + 0.001, '-infinity', '-infinity',
	'12026-01-01 00:00:00.000001', '', '', NULL, '{}', ARRAY[E'\n\\']);
INSERT INTO sample (id, f8, amount, day, at, note, ints)
	VALUES (3, 5e-324, 0, '0044-03-15 BC', '1969-12-31 23:59:59.999999Z', '\N', '{1,2}');
INSERT INTO sample (id, f8, day) VALUES (9007199254740993, 'NaN', '12026-01-01');
INSERT INTO sample VALUES (NULL), (NULL);
DO $$ BEGIN EXECUTE format('ALTER DATABASE %I SET IntervalStyle = iso_8601', current_database()); END $$`

func sampleMirror(t *testing.T) (url, dir string) {
	url, dir = SharedPostgres(t, Versions[0]).NewDatabase(t), t.TempDir()
	Exec(t, url, sample)
	Python(t, writeSample, dir)
	return url, dir
}

func TestMirrorDiff(t *testing.T) {
	url, dir := sampleMirror(t)
	RequireMirror(t, url, "sample", dir)

	// A run takes a second, so each makes one small change to each of several rows.
	for name, changes := range map[string][4]string{
		"numbers":  {"f8 = '-0'", "f4 = 'Infinity'", "amount = 0.0001", "id = id - 1"},
		"times":    {"wall = '0044-03-15'", "wall = '12026-01-01'", "at = at + '1 microsecond'", "day = 'infinity'"},
		"nulls":    {"flag = NULL", "note = NULL", "note = NULL", "bytes = ''"},
		"lists":    {"ints = '{1,3,NULL}'", "ints = NULL", "ints = '[0:1]={1,2}'", "ints = '{}'"},
		"elements": {"floats = '{0,1.5}'", "codes = '{NULL}'", "ints = '{{1,2}}'", "amount = 'NaN'"},
	} {
		t.Run(name, func(t *testing.T) {
			Exec(t, url, "CREATE TABLE "+name+" AS TABLE sample")
			for i, id := range []string{"1", "2", "3", "9007199254740993"} {
				Exec(t, url, "UPDATE "+name+" SET "+changes[i]+" WHERE id = "+id)
			}
			requireMentions(t, MirrorDiff(t, url, name, dir), "only in the source: 4\n", "only in the Delta table: 4\n", "id=3 ")
		})
	}

	for relation, want := range map[string]string{
		"(SELECT DISTINCT * FROM sample) s":       "only in the Delta table: 1\n",
		"(TABLE sample UNION ALL TABLE sample) s": "only in the source: 6\n",
		"(TABLE sample LIMIT 0) s":                "only in the Delta table: 6\n",
		"(SELECT *, 1 AS extra FROM sample) s":    "'extra'",
	} {
		requireMentions(t, MirrorDiff(t, url, relation, dir), want)
	}
}

func requireMentions(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Fatalf("%q is missing from:\n%s", part, text)
		}
	}
}

func TestDeltaRows(t *testing.T) {
	_, dir := sampleMirror(t)
	requireRows(t, DeltaRows(t, dir, "SELECT id, flag, amount, at, ints, note FROM t WHERE id = 3 OR id IS NULL ORDER BY id DESC"),
		`3|NULL|0.000|1969-12-31 23:59:59.999999+00|[1, 2]|\N`,
		"NULL|NULL|NULL|NULL|NULL|NULL",
		"NULL|NULL|NULL|NULL|NULL|NULL")
	requireRows(t, DeltaRows(t, dir, "SELECT id FROM t WHERE id = 4"))
}

func TestMirrorDiffsNamesEachTableThatDiffers(t *testing.T) {
	url, dir := sampleMirror(t)
	diff := MirrorDiffs(t, url, 0, Mirror{"(TABLE sample LIMIT 0) s", dir}, Mirror{"sample", dir}, Mirror{"public.sample", t.TempDir()})
	requireMentions(t, diff, "from (TABLE sample LIMIT 0) s:\nrows only", "from public.sample:\nthere is no Delta table")
	if strings.Contains(diff, "from sample:") {
		t.Fatalf("an equal table is named in:\n%s", diff)
	}
}
