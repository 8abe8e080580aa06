package postgres

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector/sourcetest"
	"github.com/tailrace/tailrace/internal/lab"
)

// expectNothingHeld waits until no transaction, lock or temporary slot of ours is left.
func (f *fixture) expectNothingHeld() {
	f.Helper()
	f.await(`SELECT NOT EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'tailrace'
			AND (state <> 'idle' OR backend_type = 'walsender'))
		AND NOT EXISTS (SELECT FROM pg_replication_slots WHERE database = current_database() AND temporary)`)
}

func TestChangesAfterTheSnapshot(t *testing.T) {
	cases := [][3]string{
		{createT, "t", `TRUNCATE t`},
		{createT, "t", `ALTER TABLE t ALTER v TYPE text USING upper(v)`},
		{createT, "t", `ALTER TABLE t DROP v, ADD v text`},
		{createT, "t", `DROP TABLE t`},
		{createT, "t", `ALTER TABLE t RENAME TO old; CREATE TABLE t (LIKE old)`},
		{createTyped, "t", `ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'`},
		{createPartitioned, "t", `TRUNCATE t0`},
		{createPartitioned, "t", `ALTER TABLE t DETACH PARTITION t1`},
		{createT + `CREATE VIEW v AS TABLE t`, "v", `TRUNCATE t`},
		{createT + `CREATE MATERIALIZED VIEW v AS TABLE t`, "v", `REFRESH MATERIALIZED VIEW v`},
	}
	eachServer(t, "", func(f *fixture) {
		for _, c := range cases {
			f.Log(c[2])
			f.exec(`DROP SCHEMA public CASCADE; CREATE SCHEMA public;` + c[0])
			snap, schemas := sourcetest.Snapshot(f, f.src, false, c[1])
			_, err := sourcetest.Copy(f.Context(), snap, schemas[0])
			f.must(err)
			f.exec(`SET lock_timeout = '10s';` + c[2])
			_, err = sourcetest.Copy(f.Context(), snap, schemas[0])
			f.must(snap.Close())
			f.expectFault(err, change.Reload)
		}
		f.expectNothingHeld()
	})
}

func TestChunksOfPartitions(t *testing.T) {
	eachServer(t, `CREATE TABLE t (id int, v text, PRIMARY KEY (id)) PARTITION BY RANGE (id); GRANT SELECT ON t TO PUBLIC;
		CREATE TABLE t0 PARTITION OF t FOR VALUES FROM (0) TO (6000); CREATE TABLE t1 PARTITION OF t FOR VALUES FROM (6000) TO (9000);
		CREATE TABLE t2 PARTITION OF t DEFAULT; INSERT INTO t SELECT g, repeat('x', 900) FROM generate_series(0, 7999) g`, func(f *fixture) {
		_, reader := f.role("")
		for url, want := range map[string]int{f.admin: 5, reader: 3} {
			f.open(url, nil)
			snap, schemas := sourcetest.Snapshot(f, f.src, false, "t")
			defer snap.Close()
			chunks, err := snap.Split(f.Context(), schemas[0], 3)
			f.must(err)
			m, err := sourcetest.Copy(f.Context(), snap, schemas[0])
			f.must(err)
			if len(chunks) != want || len(m.Rows()) != 8000 {
				f.Fatalf("the chunks %q have %d rows", chunks, len(m.Rows()))
			}
		}
	})
}

func TestTablesShareAReaderAndLeaveNoLock(t *testing.T) {
	eachServer(t, createT, func(f *fixture) {
		snap, schemas := sourcetest.Snapshot(f, f.src, false, "t")
		defer snap.Close()
		for range 3 {
			_, err := sourcetest.Copy(f.Context(), snap, schemas[0])
			f.must(err)
			f.expectQuery(`SELECT pid FROM pg_locks WHERE relation = 't'::regclass AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`)
		}
		if opened := snap.(*snapshot).readers.Stat().NewConnsCount(); opened != 1 {
			f.Fatalf("%d connections were opened", opened)
		}
	})
}

func TestChunkCount(t *testing.T) {
	for _, c := range [][3]int64{{0, 4, 1}, {3 << 20, 4, 1}, {100 << 20, 4, 4}, {700 << 20, 2, 6}, {1 << 40, 1, 8193}} {
		if got := chunkCount(c[0], c[1]); got != c[2] {
			t.Errorf("%d bytes and %d workers give %d chunks, want %d", c[0], c[1], got, c[2])
		}
	}
}

func TestLookupByEveryKindOfKey(t *testing.T) {
	keys := map[string]string{
		"date":          `'0044-03-15 BC', '0001-12-31 BC', '12026-01-01', 'infinity'`,
		"timestamptz":   `'0044-03-15 01:02:03.000004+05 BC', '-infinity', '294000-01-01'`,
		"timestamp":     `'1969-12-31 23:59:59.5'`,
		"float8":        `'Infinity', 'NaN', '0.1', '1e-320'`,
		"float4":        `'0.1'`,
		"numeric(9,2)":  `'-0.05'`,
		"numeric":       `'1e-45', 'NaN'`,
		"bytea":         `'\x005c27', ''`,
		"character(5)":  `'ab'`,
		"text":          `E'it''s \\ \n', '', 'NULL'`,
		"text[]":        `'{"a,\"\\",NULL,"NULL"}', '{}'`,
		"bytea[]":       `'{"\\x00"}'`,
		"uuid":          `'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'`,
		"interval":      `'-1 year 2 days'`,
		"boolean":       `'true'`,
		"jsonb":         `'{"a": 1}'`,
		"mood":          `'sad'`,
		"pair":          `'(1,2)'`,
		"public.citext": `'MiXed'`,
		"public.ltree":  `'a.b'`,
	}
	eachServer(t, createTyped+`CREATE EXTENSION citext; CREATE EXTENSION ltree`, func(f *fixture) {
		for native, values := range keys {
			f.Log(native)
			f.exec(fmt.Sprintf(`DROP TABLE IF EXISTS k; CREATE TABLE k (id %s PRIMARY KEY); INSERT INTO k VALUES (%s)`, native, strings.ReplaceAll(values, "', ", "'), (")))
			snap, schemas := sourcetest.Snapshot(f, f.src, false, "k")
			all, found := sourcetest.NewModel(schemas[0]), sourcetest.NewModel(schemas[0])
			chunks, err := snap.Split(f.Context(), schemas[0], 1)
			f.must(err)
			f.must(errors.Join(snap.Copy(f.Context(), schemas[0], chunks[0], func(b *change.Batch) error {
				return errors.Join(all.Apply(b), snap.Lookup(f.Context(), b, found.Apply))
			}), snap.Close()))
			found.Expect(f, all.Rows()...)
		}
	})
}

func TestCutWaitsForAnOpenWriter(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		// An open writer would hold up the slots of every test on a shared server.
		f := newFixture(t, version, lab.StartPostgres(t, version).NewDatabase(t), createT)
		name := []change.Name{{Schema: "public", Table: "t"}}
		for _, blocked := range []func(context.Context) error{
			func(ctx context.Context) error { _, err := f.src.Retain(ctx, f.all()); return err },
			func(ctx context.Context) error { _, err := f.src.Snapshot(ctx, name, true); return err },
		} {
			slots := lab.Query(f, f.admin, `SELECT slot_name FROM pg_replication_slots`)
			writer := f.session(`BEGIN; UPDATE t SET v = 'open'`)
			ctx, cancel := context.WithCancel(f.Context())
			ended := make(chan error)
			go func() { ended <- blocked(ctx) }()
			f.eventually("the writer is named", func() bool { return f.logged.has(fmt.Sprintf("process %d of postgres", writer.PID())) })
			if cancel(); !errors.Is(<-ended, context.Canceled) {
				f.Fatal("the wait did not end with its context")
			}
			f.expectQuery(`SELECT slot_name FROM pg_replication_slots`, slots...)
			f.expectNothingHeld()
			f.must(writer.Exec(f.Context(), "COMMIT").Close())
			f.must(f.retainAll())
		}

		// This commit is in the log, and no query sees it until a standby answers.
		f.exec(`ALTER SYSTEM SET synchronous_standby_names = '*'`, `SELECT pg_reload_conf()`)
		m, cut := f.load("t")
		finish := sourcetest.Follow(f, f.src, cut, false, sourcetest.NewSink(m))
		f.must(f.src.Acknowledge(f.Context(), cut))
		f.await(`SELECT confirmed_flush_lsn = '` + cut.At + `' FROM pg_replication_slots`)
		waiting := f.session("").Exec(f.Context(), `INSERT INTO t VALUES (3, 'unseen')`)
		f.await(`SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'`)
		f.await(`SELECT flush_lsn IS NULL FROM pg_stat_replication`)
		finish()
		m.Expect(f, `1|"open"`, `2|"open"`, `3|"unseen"`)
		f.exec(`ALTER SYSTEM RESET synchronous_standby_names`, `SELECT pg_reload_conf()`)
		f.must(waiting.Close())
	})
}

func TestCancelledCopyLeavesNothing(t *testing.T) {
	eachServer(t, `CREATE VIEW slow AS SELECT pg_sleep(600)::text; CREATE VIEW broken AS SELECT 1 / (random() * 0)::int AS n`, func(f *fixture) {
		snap, schemas := sourcetest.Snapshot(f, f.src, false, "slow", "broken")
		ctx, cancel := context.WithCancel(f.Context())
		ended := make(chan error)
		go func() {
			_, err := sourcetest.Copy(ctx, snap, schemas[0])
			ended <- err
		}()
		f.await(`SELECT count(*) = 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'`)
		if cancel(); !errors.Is(<-ended, context.Canceled) {
			f.Fatal("the copy did not end with its context")
		}
		_, err := sourcetest.Copy(f.Context(), snap, schemas[1])
		f.must(snap.Close())
		f.expectFault(err, change.StopTable, "division by zero")
		f.expectNothingHeld()
	})
}
