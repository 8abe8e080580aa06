//go:build bench

package bench

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/tailrace/tailrace/internal/lab"
)

func TestPostgres(t *testing.T) {
	s := newSource(t, orders)
	// The last setting starts a subscription's workers at once.
	pg := lab.StartPostgres(t, postgresVersion, "wal_level=replica",
		"fsync=on", "shared_buffers=1GB", "max_wal_size=64GB", "checkpoint_timeout=1d", "autovacuum=off", "wal_retrieve_retry_interval=10ms")
	lab.Exec(t, s.url, "CREATE PUBLICATION peer FOR TABLE orders")
	var copies []pipeline
	var subscribers []replica
	var subscription, copydb, ours samples
	for i := range *repetitions {
		subscribers = append(subscribers, replica{s, pg.NewDatabase(t)})
		subscription = append(subscription, subscribers[i].subscribe(t, fmt.Sprint("peer", i)))
		copydb = append(copydb, replica{s, pg.NewDatabase(t)}.pgcopydb(t))
		copies = append(copies, s.newPipeline(t, fmt.Sprint("copy", i), pg.NewDatabase(t)))
		ours = append(ours, replica{s, copies[i].target}.timed(t, copies[i].command(t, "--once")))
	}
	load := newSection(t, "Load orders into PostgreSQL, %d rows", s.rows)
	load.time("subscription", subscription)
	load.time("pgcopydb, split", copydb)
	load.time("tailrace", ours)
	load.ratio("speed against the subscription", subscription, ours, goal{atLeast: 2})
	load.ratio("speed against pgcopydb", copydb, ours, goal{atLeast: 1})
	load.ownMemory(ours)

	s.writeBacklog(t)
	subscription, ours = nil, nil
	for i, p := range copies {
		subscription = append(subscription, subscribers[i].catchUp(t, fmt.Sprint("peer", i)))
		ours = append(ours, replica{s, p.target}.timed(t, p.command(t, "--once")))
	}
	merge := newSection(t, "Backlog into PostgreSQL, %d changes", s.transactions*100)
	merge.time("subscription, binary", subscription)
	merge.time("tailrace", ours)
	merge.ratio("speed against the subscription", subscription, ours, goal{atLeast: 1.5})
	merge.ownMemory(ours)

	replica{s, copies[0].target}.latency(t, copies[0].command(t))
}

// replica is a database that gets a copy of orders.
type replica struct {
	*source
	target string
}

func (r replica) requireExact(t *testing.T) {
	t.Helper()
	const sum = "SELECT count(*), sum(hashtextextended(o::text, 0)), (SELECT count(*) FROM pg_index WHERE indrelid = 'orders'::regclass AND indisprimary) FROM orders o"
	if want, got := lab.Query(t, r.url, sum), lab.Query(t, r.target, sum); !slices.Equal(want, got) {
		t.Fatalf("%s sums up to %s, and the source to %s", r.target, got, want)
	}
}

func (r replica) settleBoth(t *testing.T) {
	lab.Exec(t, r.target, "CHECKPOINT")
	r.settle(t)
}

func (r replica) timed(t *testing.T, cmd *exec.Cmd) sample {
	t.Logf("running and checking %s", filepath.Base(cmd.Path))
	r.settleBoth(t)
	s := watch(t, cmd).finish(t)
	r.requireExact(t)
	return s
}

func (r replica) pgcopydb(t *testing.T) sample {
	cmd := exec.Command("pgcopydb", "clone", "--source", r.url, "--target", r.target, "--dir", t.TempDir(),
		"--table-jobs", "2", "--split-tables-larger-than", fmt.Sprint(r.rows/30, "kB"), "--skip-large-objects", "--skip-vacuum")
	cmd.Env = append(cmd.Environ(), "PATH="+r.pg.Bin("")+string(os.PathListSeparator)+os.Getenv("PATH"))
	s := r.timed(t, cmd)
	lab.Exec(t, r.target, "DROP TABLE orders CASCADE")
	return s
}

// integer returns the value of a query.
func integer(t *testing.T, conn *pgconn.PgConn, query string) int {
	result := conn.ExecParams(t.Context(), query, nil, nil, nil, nil).Read()
	must(t, result.Err)
	n, err := strconv.Atoi(string(result.Rows[0][0]))
	must(t, err)
	return n
}

// follow times a subscription from a statement until a query gives want, and then stops it.
func (r replica) follow(t *testing.T, name, statement, query string, want int) sample {
	t.Logf("running and checking subscription %s", name)
	conn, err := pgconn.Connect(t.Context(), r.target)
	must(t, err)
	defer conn.Close(t.Context())
	r.settleBoth(t)
	start := time.Now()
	must(t, conn.Exec(t.Context(), statement).Close())
	await(t, "the subscription", func() bool {
		time.Sleep(10 * time.Millisecond)
		return integer(t, conn, query) == want
	})
	s := sample{elapsed: time.Since(start)}
	lab.Exec(t, r.target, "ALTER SUBSCRIPTION "+name+" DISABLE")
	r.requireExact(t)
	return s
}

func (r replica) subscribe(t *testing.T, name string) sample {
	columns := lab.Query(t, r.url, "SELECT string_agg(format('%I %s', attname, format_type(atttypid, atttypmod)), ', ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = 'orders'::regclass AND attnum > 0")
	lab.Exec(t, r.target, "CREATE TABLE orders ("+columns[0]+", PRIMARY KEY (id))")
	t.Cleanup(func() {
		lab.Exec(t, r.target, "ALTER SUBSCRIPTION "+name+" DISABLE; ALTER SUBSCRIPTION "+name+" SET (slot_name = NONE); DROP SUBSCRIPTION "+name)
	})
	// The clock stops when the rows are committed, without the wait for the two workers to meet.
	return r.follow(t, name, fmt.Sprintf("CREATE SUBSCRIPTION %s CONNECTION '%s' PUBLICATION peer WITH (binary = true)", name, r.url),
		"SELECT count(*) FROM pg_subscription_rel WHERE srsubstate IN ('f', 's', 'r')", 1)
}

const lastID = "SELECT max(id) FROM orders"

// catchUp waits for the row that the backlog's last transaction inserts.
func (r replica) catchUp(t *testing.T, name string) sample {
	last, err := strconv.Atoi(lab.Query(t, r.url, lastID)[0])
	must(t, err)
	return r.follow(t, name, "ALTER SUBSCRIPTION "+name+" ENABLE", lastID, last)
}

// latency commits 100 changes every 10 ms, and times each transaction from its commit until a reader of the target sees it.
func (r replica) latency(t *testing.T, cmd *exec.Cmd) {
	const warmUp, inserts = 200, 50
	total, first := warmUp+max(200, scaled(3000)), 3*r.rows
	t.Logf("committing %d transactions at 10,000 changes/s", total)
	writer, err := pgconn.Connect(t.Context(), r.url)
	must(t, err)
	defer writer.Close(t.Context())
	reader, err := pgconn.Connect(t.Context(), r.target)
	must(t, err)
	defer reader.Close(t.Context())
	r.settleBoth(t)
	running := watch(t, cmd)
	write := func(i int) error {
		return writer.Exec(t.Context(), fmt.Sprintf(`INSERT INTO orders SELECT * FROM gen(%[1]d + 1, %[1]d + %[3]d);
			UPDATE orders SET amount = amount + 1.25 WHERE id = ANY (ARRAY(SELECT h(%[2]d * 64 + j, 21, loaded() / 30) * 30 + 1 + j %% 29 FROM generate_series(0, 39) j));
			DELETE FROM orders WHERE id BETWEEN %[1]d - 9 AND %[1]d`, first+i*inserts, i, inserts)).Close()
	}
	must(t, write(0))
	await(t, "the stream", func() bool { return integer(t, reader, lastID) > first })

	committed, seen := make([]time.Time, total), make([]time.Time, 1, total)
	var failure atomic.Pointer[error]
	start, done := time.Now(), make(chan struct{})
	go func() {
		defer close(done)
		for i := 1; i < total; i++ {
			time.Sleep(time.Until(start.Add(time.Duration(i) * 10 * time.Millisecond)))
			if err := write(i); err != nil {
				failure.Store(&err)
				return
			}
			committed[i] = time.Now()
		}
	}()
	await(t, "the last transaction", func() bool {
		for n := (integer(t, reader, lastID) - first) / inserts; len(seen) < n; {
			seen = append(seen, time.Now())
		}
		return len(seen) == total || failure.Load() != nil || running.Exited()
	})
	if <-done; failure.Load() != nil {
		t.Fatal(*failure.Load())
	}
	running.Stop(syscall.SIGINT)
	whole := running.finish(t)
	r.requireExact(t)

	var delays samples
	for i := warmUp; i < total; i++ {
		delays = append(delays, sample{elapsed: max(0, seen[i].Sub(committed[i]))})
	}
	seconds := delays.seconds()
	report := newSection(t, "Commit to visible in PostgreSQL")
	report.figure("rate", "%.0f changes/s", float64(total-1)*100/committed[total-1].Sub(start).Seconds(), goal{atLeast: 9900})
	report.figure("median", "%.0f ms", median(seconds)*1000, goal{})
	report.figure("99th percentile", "%.0f ms", seconds[len(seconds)*99/100]*1000, goal{atMost: 100})
	report.ownMemory(samples{whole})
}
