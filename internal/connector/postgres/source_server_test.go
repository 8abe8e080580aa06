package postgres

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/sourcetest"
	"github.com/tailrace/tailrace/internal/lab"
)

// privateServer is for tests that restart a server, or depend on all of its state.
type privateServer struct {
	*fixture
	pg *lab.Postgres
}

func eachPrivateServer(t *testing.T, settings []string, test func(privateServer)) {
	t.Parallel()
	eachVersion(t, func(t *testing.T, version int) {
		pg := lab.StartPostgres(t, version, settings...)
		test(privateServer{newFixture(t, version, pg.URL("postgres", "postgres"), createT+`CREATE TABLE other (n int)`), pg})
	})
}

// restart runs a shell script in the data folder while the server is stopped.
func (p privateServer) restart(script string) {
	p.Helper()
	p.must(p.src.Close())
	p.pg.Stop(p)
	cmd := p.pg.Command(p, "postgres")
	cmd.Path, cmd.Args = "/bin/sh", []string{"sh", "-ec", script}
	if out, err := cmd.CombinedOutput(); err != nil {
		p.Fatalf("%v: %s", err, out)
	}
	p.pg.Start(p)
	p.open(p.admin, nil)
}

const (
	backUp  = `mkdir backup; cp -pR base global pg_* backup`
	restore = `rm -r base global pg_*; cp -pR backup/* .`
	// Recovery that has a command to restore by ends on a new timeline.
	promote = `touch recovery.signal; echo "restore_command = 'false'" >> postgresql.conf`
)

func TestRestoredServer(t *testing.T) {
	eachPrivateServer(t, []string{"hot_standby=off"}, func(p privateServer) {
		m, first := p.load("t")
		p.restart(backUp)
		p.exec(`INSERT INTO t VALUES (3)`)
		commit := p.catchUp(first, m).Txns[0].Through
		p.exec(`INSERT INTO other SELECT generate_series(1, 1000)`)
		idle := p.catchUp(commit, m).Position
		_, cut := p.load("t")
		head, err := p.src.Head(p.Context())
		p.must(err)
		later := []change.Position{commit, idle, cut, head}
		refused := func(phrase string) {
			p.Helper()
			for _, pos := range later {
				p.expectFault(p.src.Recognise(p.Context(), pos), change.StopJob, phrase, "tailrace remove")
			}
			p.must(p.src.Recognise(p.Context(), first))
		}
		recognised := func() {
			p.Helper()
			for _, pos := range later {
				p.must(p.src.Recognise(p.Context(), pos))
			}
		}
		recognised()

		// A promotion that lost nothing goes on, and so does a slot that is behind.
		p.restart(promote)
		recognised()
		p.exec(`INSERT INTO t VALUES (4)`)
		promoted := p.catchUp(idle, m)
		p.expect(promoted.Changes(), `insert t 4|NULL`)
		p.must(p.src.Recognise(p.Context(), promoted.Position))

		p.restart(restore)
		p.expectFault(p.src.Recognise(p.Context(), promoted.Position), change.StopJob, "on timeline 1")
		p.expectFault(p.src.Recognise(p.Context(), head), change.StopJob, "its log ends at")
		p.exec(`INSERT INTO other SELECT generate_series(1, 20000)`)
		refused("restored from a backup")

		p.restart(restore)
		p.exec(`INSERT INTO t VALUES (3)`, `INSERT INTO t SELECT generate_series(10, 20000)`)
		refused("restored from a backup")

		p.restart(restore + ";" + promote)
		p.exec(`INSERT INTO other SELECT generate_series(1, 20000)`)
		later = later[1:] // The end of recovery may itself reach past the first.
		refused("forked from timeline 1")

		other := newFixture(p.T, p.version, lab.SharedPostgres(p, p.version).NewDatabase(p), createT)
		p.expectFault(other.src.Recognise(p.Context(), first), change.StopJob, "system identifier")
	})
}

// The backup has the witness, so only a commit where there was none gives it away.
func TestRestoreToAQuietTime(t *testing.T) {
	eachPrivateServer(t, nil, func(p privateServer) {
		m, cut := p.load("t")
		p.restart(backUp)
		p.exec(`INSERT INTO other SELECT generate_series(1, 1000)`)
		sink := &idleSink{Sink: sourcetest.NewSink(m), until: lab.Query(p, p.admin, `SELECT pg_current_wal_flush_lsn()`)[0]}
		p.expectFault(p.src.Stream(p.Context(), cut, false, sink), change.Passing, errDone.Error())
		p.restart(restore)
		p.exec(`DELETE FROM t`, `INSERT INTO other SELECT generate_series(1, 20000)`)
		p.expectFault(p.src.Recognise(p.Context(), sink.Position), change.StopJob, "restored from a backup")
	})
}

// idleSink ends a stream at a place in the log, with no mark written for it.
type idleSink struct {
	*sourcetest.Sink
	until string
}

func (s *idleSink) Idle(through change.Position) error {
	until, err := parseLSN(s.until)
	if s.Position = through; err == nil && through.At >= until.String() {
		return errDone
	}
	return err
}

func TestLostSlot(t *testing.T) {
	eachPrivateServer(t, []string{"max_slot_wal_keep_size=16MB"}, func(p privateServer) {
		for _, lose := range []string{
			`SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots`,
			strings.Repeat(`INSERT INTO other VALUES (1); SELECT pg_switch_wal();`, 3) + `CHECKPOINT`,
		} {
			m, cut := p.load("t")
			p.exec(lose, `UPDATE t SET v = v || '+'`)
			p.must(p.src.Recognise(p.Context(), cut))
			p.expectFault(p.src.Stream(p.Context(), cut, false, sourcetest.NewSink(m)), change.Passing, "gone or has lost its log")
			if earliest := sourcetest.Retain(p, p.src, "t"); !cut.Before(earliest) {
				p.Fatal("the gap is hidden")
			}
			p.expectFault(p.src.Stream(p.Context(), cut, false, sourcetest.NewSink(m)), change.Passing, "after the position")
		}
	})
}

func TestServerSettings(t *testing.T) {
	eachPrivateServer(t, []string{"wal_level=minimal", "max_wal_senders=0", "max_replication_slots=1"}, func(p privateServer) {
		p.expectFault(p.retainAll(), change.StopJob, "wal_level is minimal", "rds.logical_replication", "max_replication_slots", "max_wal_senders")
		p.expectQuery(`SELECT pubname FROM pg_publication`)
		snap, schemas := sourcetest.Snapshot(p, p.src, false, "t")
		m, err := sourcetest.Copy(p.Context(), snap, schemas[0])
		p.must(snap.Close())
		p.must(err)
		m.Expect(p, `1|"a"`, `2|"b"`)

		findings, err := p.src.Check(p.Context(), p.all(), true)
		p.must(err)
		for _, finding := range findings {
			p.fix(finding.Fix)
		}
		p.restart("")
		if findings, err = p.src.Check(p.Context(), p.all(), true); err != nil || len(findings) > 0 {
			p.Fatalf("after the fixes: %+v, %v", findings, err)
		}

		m, cut := p.load("t")
		p.exec(`SELECT pg_create_physical_replication_slot('filler' || g) FROM generate_series(1, 10) g`)
		if err := p.src.Stream(p.Context(), cut, true, sourcetest.NewSink(m)); !errors.Is(err, connector.ErrNoSideStream) {
			p.Fatalf("with no slot to spare: %v", err)
		}
		_, err = p.src.Snapshot(p.Context(), nil, true)
		p.expectFault(err, change.Passing, "max_replication_slots")

		p.exec(`SELECT pg_drop_replication_slot('filler1')`, `ALTER SYSTEM SET max_wal_senders = 1`)
		p.restart("")
		ended := make(chan error)
		go func() { ended <- p.src.Stream(p.Context(), cut, false, sourcetest.NewSink(m)) }()
		p.must(p.src.Acknowledge(p.Context(), cut))
		p.await(`SELECT active AND confirmed_flush_lsn = '` + cut.At + `' FROM pg_replication_slots WHERE slot_type = 'logical'`)
		if err := p.src.Stream(p.Context(), cut, true, sourcetest.NewSink()); !errors.Is(err, connector.ErrNoSideStream) {
			p.Fatalf("with no sender to spare: %v", err)
		}

		// A stream that has not confirmed everything must not hold up a clean shutdown.
		p.exec(`DELETE FROM t`)
		p.pg.Stop(p)
		p.expectFault(<-ended, change.Passing)
		if out, err := p.pg.Command(p, "pg_controldata", p.pg.Dir).Output(); err != nil || !strings.Contains(string(out), "shut down\n") {
			p.Fatalf("%v: %s", err, out)
		}
		_, err = p.src.Head(p.Context())
		p.expectFault(err, change.Passing)
	})
}

func (p privateServer) write(name string, content []byte) {
	p.must(os.WriteFile(filepath.Join(p.pg.Dir, name), content, 0o644))
}
