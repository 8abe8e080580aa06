package e2e

import (
	"database/sql"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/tailrace/tailrace/internal/lab"
)

// sqlTargets returns the URL of an empty database in each system.
func sqlTargets(t *testing.T) []string {
	urls := []string{newest(t).NewDatabase(t), "sqlite:" + filepath.Join(t.TempDir(), "copy.db")}
	for _, flavor := range lab.Flavors {
		urls = append(urls, lab.SharedMySQL(t, flavor).NewDatabase(t))
	}
	return urls
}

func toAll(t *testing.T, source string, targets []string) *pipeline {
	return newFilePipeline(t, `{source: {url: %q}, targets: [{url: "%s"}], tables: [{match: "*"}, {match: "hidden.*", exclude: true}]}`,
		source, strings.Join(targets, `"}, {url: "`))
}

func requireSameRows(t *testing.T, source, target, query string) {
	t.Helper()
	want, got := lab.QuerySQL(t, source, query), lab.QuerySQL(t, target, query)
	slices.Sort(want)
	if slices.Sort(got); len(want) == 0 || !slices.Equal(want, got) {
		t.Fatalf("%s\nin %s (-source +target):\n%.3000s", query, target, cmp.Diff(want, got))
	}
}

// Each of pgbench's transactions adds the same amount to all four.
const balances = `SELECT (SELECT sum(abalance) FROM pgbench_accounts), (SELECT sum(tbalance) FROM pgbench_tellers),
	(SELECT sum(bbalance) FROM pgbench_branches), (SELECT coalesce(sum(delta), 0) FROM pgbench_history)`

func TestSQLTargetsKilledUnderPgbench(t *testing.T) {
	t.Parallel()
	pg := lab.StartPostgres(t, newestVersion)
	source, targets := pg.NewDatabase(t), sqlTargets(t)
	launch(t, exec.Command(pg.Bin("pgbench"), "--initialize", "--quiet", source)).exits(0)
	lab.Exec(t, source, pgbenchSetup)
	network := startProxy(t, source)
	p := toAll(t, network.url, targets)
	lab.Binary(t) // built before the writes begin
	write := func(scripts ...string) (stop func()) {
		writer := launch(t, exec.Command(pg.Bin("pgbench"), append(scripts, "--no-vacuum", "--client=2", "--rate=100", "--time=3600", "--max-tries=10",
			fmt.Sprint("--random-seed=", *seed), source)...))
		return func() {
			writer.kill()
			eventually(t, "pgbench's sessions to end", func() bool {
				return len(lab.Query(t, source, "SELECT 1 FROM pg_stat_activity WHERE application_name = 'pgbench'")) == 0
			})
		}
	}
	requireExact := func() {
		for _, target := range targets {
			for _, query := range []string{
				"SELECT aid, bid, abalance, note FROM pgbench_accounts", "SELECT tid, tbalance FROM pgbench_tellers", "SELECT bid, bbalance FROM pgbench_branches",
				"SELECT tid, aid, delta FROM pgbench_history", "SELECT id, shelf, documents.reads, body FROM documents",
			} {
				requireSameRows(t, source, target, query)
			}
		}
	}

	stop := write("--builtin=tpcb-like", "--file=testdata/pgbench_moves.sql")
	killInLoad(p, network, "public.pgbench_accounts")
	p.once()
	stop()
	requireMentions(t, p.logs(), "resuming the load")
	// Accounts have moved and gone. Without them, the sums are made to agree again.
	lab.Exec(t, source, `TRUNCATE pgbench_history; UPDATE pgbench_accounts SET abalance = 0 WHERE abalance <> 0;
		UPDATE pgbench_tellers SET tbalance = 0; UPDATE pgbench_branches SET bbalance = 0;
		INSERT INTO pgbench_accounts (aid, bid, abalance) SELECT i, 1, 0 FROM generate_series(1, 100000) i ON CONFLICT DO NOTHING`)
	p.once()

	stop = write("--builtin=tpcb-like")
	random, seen := rand.New(rand.NewPCG(*seed, 3)), map[string]bool{}
	for range *kills {
		run, goal := p.start(), len(seen)+len(targets)+random.IntN(2*len(targets))
		run.await("commits", func() bool {
			for _, target := range targets {
				sums := strings.Split(lab.QuerySQL(t, target, balances)[0], "|")
				if len(slices.Compact(slices.Clone(sums))) != 1 {
					t.Fatalf("%s shows part of a transaction: %v", target, sums)
				}
				seen[target+sums[0]] = true
			}
			return len(seen) >= goal
		})
		run.kill()
	}
	stop()
	p.once()
	requireExact()
	p.requireNoReload()
}

const columnTypes = `SELECT attrelid::regclass, attname, format_type(atttypid, atttypmod) FROM pg_attribute
	WHERE attrelid::regclass::text IN ('plain', 'shapes', 'whole') AND attnum > 0 AND NOT attisdropped`

// pinOutput undoes the settings of the source's database.
const pinOutput = "SET DateStyle = ISO; SET bytea_output = hex; SET extra_float_digits = 3; SET IntervalStyle = postgres; SET TimeZone = UTC;"

func TestEveryPostgresTypeReachesEverySQLTarget(t *testing.T) {
	t.Parallel()
	source, targets := lab.SharedPostgres(t, lab.Versions[0]).NewDatabase(t), sqlTargets(t)
	lab.Exec(t, source, typesSetup+`CALL fill('plain', 0); CALL fill('printed', 0);
		CREATE TYPE span AS RANGE (subtype = time); CREATE DOMAIN moods AS mood[]; CREATE EXTENSION citext;
		CREATE TABLE whole (j json, p point, s span, m span_multirange, d moods, n numeric(8,3), f float8); ALTER TABLE whole REPLICA IDENTITY FULL;
		INSERT INTO whole SELECT '{}', '(1,2)', '[01:00,02:00)', '{[01:00,02:00)}', '{ok}', 1.5, f FROM unnest('{0,-0,0,NULL}'::float8[]) f;
		CREATE TABLE people (name citext PRIMARY KEY, m mood); INSERT INTO people VALUES ('Ann', 'ok'), ('Bob', 'ok')`)
	p := toAll(t, source, targets)
	p.once()
	lab.Exec(t, source, `CALL fill('plain', 10); INSERT INTO shapes (grid, shifted) SELECT grid, shifted FROM shapes; CALL fill('printed', 10);
		UPDATE plain SET id = -id WHERE id % 2 = 0; UPDATE printed SET hstore = hstore; UPDATE people SET name = 'ANN' WHERE name = 'ann';
		DELETE FROM whole WHERE f IS NULL; UPDATE whole SET n = 2 WHERE f::text = '-0'`)
	p.once()
	p.requireNoReload()
	for _, target := range targets[1:] {
		requireValues(t, source, target)
	}

	// Only PostgreSQL holds these, and it does so with no reload.
	like := newest(t).NewDatabase(t)
	p = toAll(t, source, []string{like})
	p.once()
	run := p.start()
	p.awaitState("public.people", "streaming")
	lab.Exec(t, source, `ALTER TYPE mood ADD VALUE 'new' BEFORE 'ok'; COMMIT; UPDATE people SET m = 'new'; UPDATE whole SET n = 'NaN', d = '{{new},{ok}}';
		UPDATE plain SET "int4 list" = '[2:3]={1,2}'; INSERT INTO people VALUES ('last')`)
	run.await("the last row", func() bool { return len(lab.Query(t, like, "TABLE people")) == 3 })
	run.stop()
	p.once()
	p.requireNoReload()
	for _, query := range []string{columnTypes, "SELECT enum_range(NULL::mood)", "TABLE plain", "TABLE shapes", "TABLE whole", "TABLE people"} {
		requireSameRows(t, source, like, pinOutput+query)
	}
	requireSameRows(t, source, like, pinOutput+"SET search_path = pg_catalog; TABLE public.printed")
	requireSameRows(t, source, targets[0], pinOutput+`SELECT to_jsonb(p) - 'int4 list' FROM plain p`)
}

// requireValues has the source parse what another system holds, and compare it with its own values.
func requireValues(t *testing.T, source, target string) {
	for _, table := range []string{"plain", "printed", "shapes"} {
		var checks []string
		for _, line := range lab.Query(t, source, "SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute WHERE attnum > 1 AND attrelid = '"+table+"'::regclass") {
			name, typ, _ := strings.Cut(line, "|")
			held := "`" + name + "`"
			if typ == "bytea" {
				held = "hex(" + held + ")"
			}
			var values []string
			for _, row := range lab.QuerySQL(t, target, fmt.Sprintf("SELECT id, %s IS NULL, %s FROM %s", "`"+name+"`", held, table)) {
				parts := strings.SplitN(row, "|", 3)
				text := "'" + strings.ReplaceAll(parts[2], "'", "''") + "'"
				switch {
				case parts[1] == "1":
					text = "NULL"
				case typ == "bytea":
					text = `'\x` + text[1:]
				case strings.HasSuffix(typ, "[]") && strings.HasPrefix(parts[2], "[") && table != "shapes":
					text = "ARRAY(SELECT pg_temp.era(e) FROM json_array_elements_text(" + text + ") e)::text"
				default:
					text = "pg_temp.era(" + text + ")"
				}
				values = append(values, "("+parts[0]+", "+text+"::text)")
			}
			if typ == "box[]" { // Its elements are parted by semicolons.
				typ = "text[]::box[]"
			}
			checks = append(checks, fmt.Sprintf(`SELECT '%[1]s', id, t.%[2]s::text, v FROM %[3]s t FULL JOIN (VALUES %[4]s) c (id, v) USING (id)
				WHERE t.id IS NULL OR c.id IS NULL OR t.%[2]s::text IS DISTINCT FROM v::%[5]s::text`,
				name, `"`+strings.ReplaceAll(name, `"`, `""`)+`"`, table, strings.Join(values, ", "), typ))
		}
		// The copies count years as ISO 8601 does, in which 44 BC is -0043.
		const era = `CREATE FUNCTION pg_temp.era(v text) RETURNS text RETURN regexp_replace(v, '^-0043(-03-15.*)', '0044\1 BC');`
		if wrong := lab.Query(t, source, pinOutput+era+strings.Join(checks, " UNION ALL ")); wrong != nil {
			t.Errorf("%s has other values in %s:\n%s", target, table, strings.Join(wrong, "\n"))
		}
	}
}

func TestEverySQLiteTypeReachesEverySQLTarget(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "app.db")
	db, err := sql.Open("sqlite", path)
	must(t, err)
	defer db.Close()
	fill := func(first int) {
		_, err := db.Exec(`INSERT INTO t VALUES (?1, 9223372036854775807, 0.1, 'é ', x'00ff', 1, 12.5, 1.25, '2024-01-31 12:00', 'text'),
			(?1 + 1, -1, 1e308, '', x'', 0, -3, 7, 1706702400, NULL), (?1 + 2, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 2460341.5, 'x')`, first)
		must(t, err)
	}
	_, err = db.Exec("PRAGMA journal_mode = WAL; CREATE TABLE t (id INTEGER PRIMARY KEY, i BIGINT, r DOUBLE, s VARCHAR(1), b BLOB, yes BOOLEAN, d DECIMAL(6,2), n NUMERIC, at DATETIME, u)")
	must(t, err)
	source, targets := "sqlite:"+path, sqlTargets(t)
	p := toAll(t, source, targets)
	fill(1)
	p.once()
	fill(11)
	p.once()

	requireSameRows(t, source, targets[1], "SELECT name, type, pk FROM pragma_table_info('t')")
	requireSameRows(t, source, targets[1], "SELECT id, quote(i), quote(r), quote(s), quote(b), quote(yes), quote(d), quote(n), quote(at), quote(u) FROM t")
	for _, target := range slices.Delete(targets, 1, 2) {
		query := "SELECT id % 10, i, r IN (0.1e0, 1e308), s, hex(b), yes, d, n, at, u FROM t"
		if strings.HasPrefix(target, "postgres") {
			query = "SELECT id % 10, i, (r IN (0.1, 1e308))::int, s, upper(encode(b, 'hex')), yes::int, d, n, at, u FROM main.t"
		}
		want := slices.Repeat([]string{
			"1|9223372036854775807|1|é |00FF|1|12.50|1.25|2024-01-31 12:00|text", "2|-1|1|||0|-3.00|7|1706702400|NULL", "3|NULL|NULL|NULL|NULL|NULL|NULL|NULL|2460341.5|x",
		}, 2)
		if diff := cmp.Diff(want, lab.QuerySQL(t, target, query+" ORDER BY id")); diff != "" {
			t.Errorf("%s (-want +got):\n%s", target, diff)
		}
	}
	must(t, os.Symlink(path, path+".link"))
	requireMentions(t, newPipeline(t, source, source+".link").start("--once").exits(1).log(), "onto itself")
}

func TestPostgresTargetThatIsTheSource(t *testing.T) {
	t.Parallel()
	source := newest(t).NewDatabase(t)
	lab.Exec(t, source, "CREATE TABLE t (id int PRIMARY KEY)")
	requireMentions(t, newPipeline(t, source, strings.Replace(source, "127.0.0.1", "localhost", 1)).start("--once").exits(1).log(), "onto itself")
}

func TestModesInSQLTargets(t *testing.T) {
	t.Parallel()
	source := newest(t).NewDatabase(t)
	modes := []string{"audit", "history", "soft-delete", "append"}
	var rules []string
	each := func(statements string) {
		for _, mode := range modes {
			lab.Exec(t, source, strings.ReplaceAll(statements, "@", "t_"+mode[:4]))
		}
	}
	for _, mode := range modes {
		rules = append(rules, fmt.Sprintf("{match: t_%s, mode: %s}", mode[:4], mode))
	}
	each("CREATE TABLE @ (id text PRIMARY KEY, n int, body text); ALTER TABLE @ ALTER body SET STORAGE EXTERNAL; INSERT INTO @ VALUES ('a', 0, repeat('q', 9000)), ('b', 0, 'b')")
	targets := sqlTargets(t)
	p := newFilePipeline(t, `{source: {url: %q}, targets: [{url: "%s"}], tables: [%s]}`, source, strings.Join(targets, `"}, {url: "`), strings.Join(rules, ", "))
	p.once()
	each("UPDATE @ SET n = 1 WHERE id = 'a'; COMMIT; DELETE FROM @ WHERE id = 'b'; COMMIT; ALTER TABLE @ ADD x int; UPDATE @ SET x = 1; INSERT INTO @ VALUES ('c', 0, 'c')")
	p.once()
	p.do(0, "resync", "--all")
	p.once()
	for _, target := range targets {
		for query, want := range map[string]string{
			"SELECT _tr_op, id, n, length(body), x FROM t_audi WHERE id = 'a' ORDER BY _tr_seq":                             "L|a|0|9000|NULL U|a|1|9000|NULL U|a|1|9000|1",
			"SELECT id, n, length(body), CASE WHEN _tr_valid_to IS NULL THEN 1 END FROM t_hist ORDER BY id, _tr_valid_from": "a|0|9000|NULL a|1|9000|NULL a|1|9000|1 b|0|1|NULL c|0|1|1",
			"SELECT _tr_op, id, length(body) FROM t_soft ORDER BY id":                                                       "U|a|9000 D|b|1 I|c|1",
			"SELECT DISTINCT id FROM t_appe ORDER BY id":                                                                    "a b c",
		} {
			if got := strings.Join(lab.QuerySQL(t, target, query), " "); got != want {
				t.Errorf("%s\nin %s gives %s, want %s", query, target, got, want)
			}
		}
	}
}
