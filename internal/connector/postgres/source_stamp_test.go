package postgres

import (
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector/sourcetest"
)

const (
	createTyped = `CREATE TYPE mood AS ENUM ('sad', 'ok'); CREATE TYPE pair AS (a int, b int);
		CREATE TABLE t (id int PRIMARY KEY, v varchar(9), net cidr, m mood[], p pair); INSERT INTO t VALUES (1, 'a', '10.0.0.1', '{sad}', '(1,2)');`
	createPartitioned = `CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
		CREATE TABLE t0 PARTITION OF t FOR VALUES FROM (0) TO (10);
		CREATE TABLE t1 (v text, id int NOT NULL) PARTITION BY RANGE (id); CREATE TABLE t1a PARTITION OF t1 FOR VALUES FROM (10) TO (20);
		ALTER TABLE t ATTACH PARTITION t1 FOR VALUES FROM (10) TO (20); INSERT INTO t VALUES (1, 'a'), (11, 'b');`
	addPartition = `CREATE TABLE t2 PARTITION OF t FOR VALUES FROM (20) TO (30); INSERT INTO t VALUES (21, 'c')`
)

// Each case is a series of transactions, then the start of the reason for a
// reload. With no reason, the stream alone must keep the copy exact.
var stampCases = map[string][][]string{
	createTyped: {
		{`VACUUM FULL t`, `CLUSTER t USING t_pkey`, `ANALYZE t`, ``},
		{`TRUNCATE t`, `INSERT INTO t VALUES (2)`, ``},
		{`REINDEX TABLE CONCURRENTLY t`, `GRANT SELECT ON t TO PUBLIC`, `ALTER TABLE t ALTER v SET DEFAULT 'x', ALTER v SET NOT NULL`, ``},
		{`ALTER TABLE t REPLICA IDENTITY FULL`, `UPDATE t SET id = 2`, ``},
		{`UPDATE t SET v = 'b'`, `ALTER TABLE t ALTER v TYPE text`, `UPDATE t SET v = repeat('c', 20)`, ``},
		{`ALTER TYPE mood ADD VALUE 'glad'`, `UPDATE t SET m = '{glad}'`, ``},
		{`INSERT INTO t VALUES (2)`, `ALTER TABLE t ADD n int`, `ALTER TABLE t ALTER n SET DEFAULT 4`, `INSERT INTO t VALUES (3)`, ``},
		{`DROP TABLE t`, `CREATE TABLE t (id int PRIMARY KEY, v varchar(9), net cidr, m mood[], p pair)`, `it was dropped`},
		{`ALTER PUBLICATION $pub DROP TABLE t`, `DELETE FROM t`, `ALTER PUBLICATION $pub ADD TABLE t`, `it left the publication`},
		{`ALTER PUBLICATION $pub SET (publish = 'insert')`, `DELETE FROM t`, `it left the publication`},
		{`DROP PUBLICATION $pub`, `DELETE FROM t`, `it left the publication`},
		{`ALTER TABLE t ADD n int DEFAULT 4`, `ALTER TABLE t ALTER n DROP DEFAULT`, `a new column's default`},
		{`ALTER TABLE t ADD n int DEFAULT 4`, `VACUUM FULL t`, `it was rewritten`},
		{`ALTER TABLE t ADD n uuid DEFAULT gen_random_uuid()`, `it was rewritten`},
		{`ALTER TABLE t ADD n int`, `UPDATE t SET n = 1`, `ALTER TABLE t DROP n, ADD n int`, `a column was added`},
		{`ALTER TABLE t ALTER v TYPE varchar(9) USING upper(v)`, `it was rewritten`},
		{`ALTER TABLE t ALTER net TYPE inet`, `its column "net"`},
		{`ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'`, `an enum label`},
		{`ALTER TYPE pair ADD ATTRIBUTE c int`, `an enum label or a composite`},
		{`ALTER TABLE t REPLICA IDENTITY FULL, DROP CONSTRAINT t_pkey`, `ALTER TABLE t ADD PRIMARY KEY (id)`, `its key was dropped`},
	},
	createPartitioned: {
		{`UPDATE t SET id = 12 WHERE id = 1`, `UPDATE t1a SET v = 'z'`, `DELETE FROM t WHERE id = 11`, ``},
		{addPartition, ``},
		{`CREATE TABLE t2 PARTITION OF t DEFAULT PARTITION BY HASH (id); CREATE TABLE t2a PARTITION OF t2 FOR VALUES WITH (MODULUS 1, REMAINDER 0)`, `INSERT INTO t VALUES (99)`, ``},
		{`ALTER TABLE t1a REPLICA IDENTITY FULL`, `UPDATE t SET id = id + 1`, ``},
		{`CREATE TABLE t2 (LIKE t INCLUDING ALL); INSERT INTO t2 VALUES (21); ALTER TABLE t ATTACH PARTITION t2 FOR VALUES FROM (20) TO (30)`, `a partition was attached`},
		{addPartition, `TRUNCATE t2`, `a partition was attached`},
		{`TRUNCATE t1a`, `a partition was detached, dropped, truncated`},
		{`ALTER TABLE t DETACH PARTITION t0`, `a partition was detached`},
		{`ALTER TABLE t DETACH PARTITION t1`, `DELETE FROM t1`, `ALTER TABLE t ATTACH PARTITION t1 FOR VALUES FROM (10) TO (20)`, `a partition was detached`},
		{`ALTER TABLE t ADD n int DEFAULT 4`, `a new column's default`},
		{`ALTER TABLE t ALTER v TYPE text USING upper(v)`, `a partition was detached, dropped, truncated or rewritten`},
	},
}

func TestChangesThatLeaveNoEvent(t *testing.T) {
	eachServer(t, "", func(f *fixture) {
		for create, cases := range stampCases {
			for _, steps := range cases {
				steps, want := steps[:len(steps)-1], steps[len(steps)-1]
				f.Log(steps)
				f.exec(`DROP SCHEMA public CASCADE; CREATE SCHEMA public;` + create)
				m, cut := f.load("t")
				for _, sql := range steps {
					f.exec(strings.ReplaceAll(sql, "$pub", f.src.publication))
				}
				sourcetest.Retain(f, f.src, "t")
				now := f.table("t").Schema
				why, err := f.src.Unlogged(f.Context(), m.Schema, now)
				f.must(err)
				if !now.Extends(m.Schema) || !strings.HasPrefix(why, want) || (want == "") != (why == "") || want != "" && now.Equal(m.Schema) {
					f.Fatalf("the reason is %q, want %q; %+v became %+v", why, want, m.Schema, now)
				}
				if want == "" {
					m.Schema = now
					f.must(f.src.Acknowledge(f.Context(), cut))
					f.catchUp(cut, m)
					f.expectExact(m)
				}
			}
		}
	})
}

// These leave the catalog as it was, or reach the stream before the next discovery.
func TestChangesThatOnlyTheLogShows(t *testing.T) {
	cases := [][]string{
		{createPartitioned, addPartition, `DROP TABLE t2`},
		{createT, `ALTER TABLE t RENAME v TO w`, `INSERT INTO t VALUES (3)`, `ALTER TABLE t RENAME w TO v`},
		{createT, `ALTER TABLE t ALTER id TYPE bigint`, `INSERT INTO t VALUES (5000000000)`},
		{createT, `ALTER TABLE t ALTER v SET NOT NULL`, `CREATE UNIQUE INDEX v ON t (v)`, `ALTER TABLE t REPLICA IDENTITY USING INDEX v`,
			`UPDATE t SET id = 9 WHERE id = 1`, `ALTER TABLE t REPLICA IDENTITY DEFAULT`},
		{createPartitioned, `ALTER TABLE t0 ALTER v SET NOT NULL`, `CREATE UNIQUE INDEX v ON t0 (v)`, `ALTER TABLE t0 REPLICA IDENTITY USING INDEX v`,
			`UPDATE t SET id = 9 WHERE id = 1`, `ALTER TABLE t0 REPLICA IDENTITY DEFAULT`},
		{createTyped, `ALTER TYPE pair ADD ATTRIBUTE c int`, `UPDATE t SET p = '(1,2,3)'`},
	}
	eachServer(t, "", func(f *fixture) {
		for _, steps := range cases {
			f.Log(steps[1:])
			f.exec(`DROP SCHEMA public CASCADE; CREATE SCHEMA public;` + steps[0])
			m, cut := f.load("t")
			f.exec(steps[1:]...)
			f.catchUp(cut, m)
			f.expectFault(m.Fault, change.Reload)
		}
	})
}

func TestStampOfAnotherRelease(t *testing.T) {
	was := &change.Schema{Stamp: `{"v":2}`}
	if why, err := new(source).Unlogged(t.Context(), was, was); err != nil || why != whyUnknownStamp {
		t.Fatalf("got %q, %v", why, err)
	}
}
