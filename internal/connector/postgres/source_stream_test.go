package postgres

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/sourcetest"
	"github.com/tailrace/tailrace/internal/lab"
)

const createT = `CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b');`

func TestCommitOrderDecidesNotRowOrder(t *testing.T) {
	eachServer(t, createT, func(f *fixture) {
		m, cut := f.load("t")
		slow := f.session(`BEGIN; INSERT INTO t VALUES (3, 'slow')`)
		f.exec(`INSERT INTO t VALUES (4, 'quick')`)
		first := f.catchUp(cut, m)
		f.must(f.src.Acknowledge(f.Context(), first.Position))
		f.catchUp(first.Position, m)
		f.must(slow.Exec(f.Context(), "COMMIT").Close())
		f.open(f.admin, nil)
		f.must(f.src.Recognise(f.Context(), first.Position))
		f.expect(append(first.Changes(), f.catchUp(first.Position, m).Changes()...), `insert t 4|"quick"`, `insert t 3|"slow"`)
	})
}

func TestSlotMovesOnlyAsAcknowledged(t *testing.T) {
	eachServer(t, createT+`CREATE TABLE other (n int)`, func(f *fixture) {
		m, cut := f.load("t")
		earliest := sourcetest.Retain(f, f.src, "t")
		f.exec(`INSERT INTO t VALUES (3, 'c')`, `INSERT INTO other SELECT generate_series(1, 10000)`)
		end := f.catchUp(cut, m).Position
		f.expect([]string{sourcetest.Retain(f, f.src, "t").At}, earliest.At)

		f.must(f.src.Acknowledge(f.Context(), end))
		sourcetest.Follow(f, f.src, end, true, sourcetest.NewSink())()
		f.expect([]string{sourcetest.Retain(f, f.src, "t").At}, earliest.At)
		f.catchUp(end, m)
		f.expect([]string{sourcetest.Retain(f, f.src, "t").At}, end.At)
		f.expectFault(f.src.Stream(f.Context(), cut, false, sourcetest.NewSink(m)), change.Passing, "starts at "+end.At)

		// With only other tables written, the log is let go of all the same.
		f.eventually("the slot retains none of it", func() bool {
			f.exec(`INSERT INTO other VALUES (1)`, `CHECKPOINT`)
			next := f.catchUp(end, m).Position
			f.must(f.src.Acknowledge(f.Context(), next))
			end = f.catchUp(next, m).Position
			return len(lab.Query(f, f.admin, `SELECT FROM pg_replication_slots WHERE database = current_database() AND restart_lsn > '`+cut.At+`'::pg_lsn + 400000`)) == 1
		})
	})
}

func TestHeadCoversAsynchronousCommits(t *testing.T) {
	eachServer(t, createT, func(f *fixture) {
		m, cut := f.load("t")
		writer := f.session(`SET synchronous_commit = off`)
		for id := 10; id < 20; id++ {
			f.must(writer.Exec(f.Context(), fmt.Sprintf(`INSERT INTO t VALUES (%d)`, id)).Close())
			sink := f.catchUp(cut, m)
			f.expect(sink.Changes(), fmt.Sprintf("insert t %d|NULL", id))
			cut = sink.Position
		}
	})
}

func TestLargeValuesThatDoNotChange(t *testing.T) {
	for _, identity := range []string{"DEFAULT", "FULL"} {
		t.Run(identity, func(t *testing.T) {
			eachServer(t, `CREATE TABLE d (id text PRIMARY KEY, n int, body text);
				ALTER TABLE d ALTER id SET STORAGE EXTERNAL, ALTER body SET STORAGE EXTERNAL, REPLICA IDENTITY `+identity+`;
				INSERT INTO d VALUES ('short', 0, repeat('q', 9000)), (repeat('k', 2400), 0, repeat('r', 3000000))`, func(f *fixture) {
				m, cut := f.load("d")
				for _, sql := range []string{
					`UPDATE d SET n = 1`,
					`UPDATE d SET id = id || '+'`,
					`INSERT INTO d VALUES ('new', 0, repeat('s', 2000000)); UPDATE d SET n = 2`,
					`UPDATE d SET body = NULL WHERE id = 'new'; UPDATE d SET n = 3`,
					`DELETE FROM d WHERE length(id) > 100`,
				} {
					f.exec(sql)
					cut = f.catchUp(cut, m).Position
					f.expectExact(m)
				}
			})
		})
	}
}

func TestTablesWithNoKey(t *testing.T) {
	eachServer(t, `CREATE TABLE k (a int, b text); ALTER TABLE k ALTER b SET STORAGE EXTERNAL, REPLICA IDENTITY FULL;
		INSERT INTO k VALUES (1, NULL), (1, NULL), (1, NULL), (2, repeat('q', 9000)); ALTER TABLE k ADD c int DEFAULT 4;
		CREATE TABLE swap (id int PRIMARY KEY DEFERRABLE, v text); ALTER TABLE swap REPLICA IDENTITY FULL;
		INSERT INTO swap VALUES (1, 'a'), (2, 'b')`, func(f *fixture) {
		models, cut := sourcetest.Load(f, f.src, "k", "swap")
		f.exec(`DELETE FROM k WHERE ctid = (SELECT ctid FROM k WHERE a = 1 LIMIT 1)`, `UPDATE k SET a = 3 WHERE a = 2`, `UPDATE swap SET id = 3 - id`)
		f.catchUp(cut, models...)
		models[0].Expect(f, `1|NULL|4`, `1|NULL|4`, `3|"`+strings.Repeat("q", 9000)+`"|4`)
		models[1].Expect(f, `1|"b"`, `2|"a"`)
	})
}

func TestIdentityIndexAndTruncate(t *testing.T) {
	eachServer(t, `CREATE TABLE t (id int PRIMARY KEY, code text NOT NULL, v text);
		CREATE UNIQUE INDEX code ON t (code) INCLUDE (v); ALTER TABLE t REPLICA IDENTITY USING INDEX code; INSERT INTO t VALUES (1, 'x', 'a')`, func(f *fixture) {
		m, cut := f.load("t")
		f.exec(`UPDATE t SET id = 2; UPDATE t SET code = 'y'; DELETE FROM t; TRUNCATE t; INSERT INTO t VALUES (3, 'z', 'b')`)
		f.expect(f.catchUp(cut, m).Changes(), `update t 2|"x"|"a"`, `before t "x"`, `update t 2|"y"|"a"`, `delete t "y"`, `truncate t`, `insert t 3|"z"|"b"`)
	})
}

func TestLoadAndStreamAgreeWhateverTheSettings(t *testing.T) {
	const values = `'0044-03-15 BC', 'infinity', '24:00', 1e50 + 1, 'NaN', 0.1::float8 + 0.2, '\x00ff', '{{7,NULL},{8,9}}', '{sad,NULL}', 5, '1 day 02:00', '[1,3)', '(1,"a b")'`
	const create = `CREATE TYPE mood AS ENUM ('sad'); CREATE DOMAIN positive AS int CHECK (VALUE > 0); CREATE TYPE pair AS (n int, s text);
		CREATE TABLE t (id int PRIMARY KEY, d date, ts timestamptz, tm time, n numeric, nan numeric, f float8, b bytea, grid int[][],
			moods mood[], p positive, i interval, r int4range, c pair, extra %s);
		INSERT INTO t VALUES (1, ` + values + `);
		DO $$ BEGIN EXECUTE format('ALTER DATABASE %%1$I SET DateStyle = ''SQL,DMY''; ALTER DATABASE %%1$I SET bytea_output = escape;
			ALTER DATABASE %%1$I SET extra_float_digits = -3; ALTER DATABASE %%1$I SET IntervalStyle = iso_8601', current_database()); END $$`
	for extra, text := range map[string]bool{"int": false, "aclitem": true} {
		t.Run(extra, func(t *testing.T) {
			eachServer(t, fmt.Sprintf(create, extra), func(f *fixture) {
				f.open(withQuery(f.admin, "datestyle=German&TIMEZONE=Asia/Tokyo"), nil)
				m, cut := f.load("t")
				f.exec(`INSERT INTO t VALUES (2, ` + values + `)`)
				f.catchUp(cut, m)
				row := `|-0043-03-15|infinity|"24:00:00"|"100000000000000000000000000000000000000000000000001"|"NaN"|0.30000000000000004|\x00ff|` +
					`"{{7,NULL},{8,9}}"|["sad",NULL]|5|"1 day 02:00:00"|"[1,3)"|"(1,\"a b\")"|NULL`
				m.Expect(f, "1"+row, "2"+row)
				if f.src.textOnly.Load() != text {
					f.Fatalf("the stream was in text: %t", !text)
				}
			})
		})
	}
}

func TestChangeToTextInsideATransaction(t *testing.T) {
	for name, sql := range map[string]string{
		"we know no binary form":   `INSERT INTO odd VALUES (1, 'postgres=r/postgres', NULL)`,
		"the server has none":      `INSERT INTO odd VALUES (1, NULL, '{postgres=r/postgres}')`,
		"in a table since dropped": `INSERT INTO odd VALUES (1, NULL, '{postgres=r/postgres}'); DROP TABLE odd`,
	} {
		t.Run(name, func(t *testing.T) {
			eachServer(t, createT+`CREATE TABLE odd (id int PRIMARY KEY, one aclitem, many aclitem[])`, func(f *fixture) {
				models, cut := sourcetest.Load(f, f.src, "t", "odd")
				f.exec(`INSERT INTO t VALUES (3)`, `TRUNCATE t; INSERT INTO t VALUES (4);`+sql+`; INSERT INTO t VALUES (5)`)
				sink := f.catchUp(cut, models...)
				got := sink.Changes()
				if len(sink.Txns) != 2 || len(got) != 5 || !strings.Contains(got[3], "postgres=r/postgres") {
					f.Fatalf("got %+v", sink.Txns)
				}
				f.expect(append(got[:3], got[4]), `insert t 3|NULL`, `truncate t`, `insert t 4|NULL`, `insert t 5|NULL`)
			})
		})
	}
}

func TestInvalidTextStopsOneTable(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		pg := lab.SharedPostgres(t, version)
		lab.Exec(t, pg.URL("postgres", "postgres"), `CREATE DATABASE raw ENCODING 'SQL_ASCII' TEMPLATE template0`)
		t.Cleanup(func() { lab.Exec(t, pg.URL("postgres", "postgres"), `DROP DATABASE raw WITH (FORCE)`) })
		f := newFixture(t, version, pg.URL("postgres", "raw"), createT+`CREATE TABLE u (id int PRIMARY KEY, v text[])`)
		models, cut := sourcetest.Load(f, f.src, "t", "u")
		f.exec(`INSERT INTO t VALUES (3, E'\xff'); INSERT INTO u VALUES (1, '{é}')`)
		cut = f.catchUp(cut, models...).Position
		f.expectFault(models[0].Fault, change.BadValue, "id=3")
		models[1].Expect(f, `1|["é"]`)
		f.exec(`UPDATE u SET v = ARRAY[E'\xff']`)
		f.catchUp(cut, models...)
		f.expectFault(models[1].Fault, change.BadValue, "id=1")
		snap, schemas := sourcetest.Snapshot(f, f.src, false, "t")
		_, err := sourcetest.Copy(f.Context(), snap, schemas[0])
		f.must(snap.Close())
		f.expectFault(err, change.BadValue, "id=3")
	})
}

// countingSink counts rows without keeping them.
type countingSink struct {
	*sourcetest.Sink
	batches []*change.Batch
	rows    int
	onRow   func()
}

var errDone = errors.New("done")

func (s *countingSink) Batches(string) ([]*change.Batch, error) {
	s.rows++
	s.onRow()
	s.batches[0].Truncate(0)
	return s.batches, nil
}

func (s *countingSink) Commit(change.Position) error { return errDone }

func TestSlowSinkInAHugeTransaction(t *testing.T) {
	eachServer(t, createT, func(f *fixture) {
		f.open(withQuery(f.admin, "wal_sender_timeout=2s&logical_decoding_work_mem=64kB"), nil)
		m, cut := f.load("t")
		f.exec(`BEGIN; INSERT INTO t SELECT g, repeat('x', 400) FROM generate_series(10, 60009) g;
			SAVEPOINT s; INSERT INTO t SELECT -g FROM generate_series(1, 5000) g; ROLLBACK TO s; COMMIT`)
		sink := &countingSink{Sink: sourcetest.NewSink(), batches: []*change.Batch{change.NewBatch(m.Schema)}}
		sink.onRow = func() {
			if sink.rows == 1 {
				time.Sleep(4500 * time.Millisecond)
			}
		}
		if err := f.src.Stream(f.Context(), cut, false, sink); !errors.Is(err, errDone) || sink.rows != 60000 {
			f.Fatalf("the stream ended after %d rows with %v", sink.rows, err)
		}
	})
}

func TestStreamWaitsForTheSlot(t *testing.T) {
	eachServer(t, createT, func(f *fixture) {
		m, cut := f.load("t")
		older, stop := context.WithCancel(f.Context())
		ended := make(chan error)
		go func(src connector.Source) { ended <- src.Stream(older, cut, false, sourcetest.NewSink()) }(f.src)
		f.await(`SELECT active FROM pg_replication_slots WHERE database = current_database()`)

		f.open(f.admin, nil)
		f.must(f.src.Recognise(f.Context(), cut))
		finish := sourcetest.Follow(f, f.src, cut, false, sourcetest.NewSink(m))
		f.exec(`DELETE FROM t WHERE id = 1`)
		f.eventually("the holder is logged", func() bool { return f.logged.has(`(tailrace) at 127.0.0.1`) })
		stop()
		<-ended
		finish()
		m.Expect(f, `2|"b"`)
	})
}
