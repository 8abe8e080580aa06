package engine_test

import (
	"context"
	"errors"
	"math"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/engine"
)

// fixture is a simulated world in which nothing happens by chance. Its checks are all in force.
type fixture struct {
	*world
	t *testing.T
}

// direct runs a test on the tables a and b, of eight rows each.
func direct(t *testing.T, targets int, test func(f fixture)) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(1, settings{
			load: engine.Both, retries: engine.Forever, memory: 1 << 20, holdLog: math.MaxInt64, workers: 2, targets: make([]nature, targets),
		})
		w.directed = true
		defer func() {
			if w.end(); w.violation != nil {
				t.Errorf("%s: %s", w.violation.kind, w.violation.detail)
			}
			if t.Failed() {
				t.Log(w.story(60))
			}
		}()
		f := fixture{w, t}
		for _, name := range []string{"a", "b"} {
			f.write(func(tx *transaction) {
				tx.create(name, true)
				for i := range 8 {
					tx.insert(name, i, strconv.Itoa(i), "0", "body")
				}
			})
		}
		test(f)
	})
}

func (f fixture) write(change func(*transaction)) { f.locked(func() { f.db.transact(change) }) }

func (f fixture) set(table string, n string) {
	f.write(func(tx *transaction) { tx.update(table, 0, 0, nColumn, n) })
}

// start starts a run that follows, unless adjust says otherwise.
func (f fixture) start(adjust ...func(*engine.Config)) *process {
	pr := f.connect()
	for _, adjust := range adjust {
		adjust(&pr.cfg)
	}
	return pr.start()
}

// runOnce returns a run with Once that has ended.
func (f fixture) runOnce(adjust ...func(*engine.Config)) *process {
	pr := f.start(append([]func(*engine.Config){func(c *engine.Config) { c.Once, c.Retries = true, 3 }}, adjust...)...)
	f.awaitEnd(pr)
	return pr
}

func (f fixture) eventually(what string, limit time.Duration, cond func() bool) {
	f.t.Helper()
	if !f.await(limit, cond) {
		f.t.Fatalf("after %s, it is still not so that %s", limit, what)
	}
}

// expectExact waits a little for copies in the first target to equal the source.
func (f fixture) expectExact(tables ...string) {
	f.t.Helper()
	for _, name := range tables {
		f.eventually(name+" is exact", 10*time.Second, func() bool {
			return f.stores[0].current(name, f.db.head()) && !f.stores[0].tables[name].checkpoint.Partial
		})
	}
}

// expectLoads compares how often a and b have been loaded into the first target.
func (f fixture) expectLoads(want ...int64) {
	f.t.Helper()
	var got []int64
	f.locked(func() {
		for _, name := range []string{"a", "b"} {
			got = append(got, f.stores[0].tables[name].checkpoint.Generation)
		}
	})
	if !slices.Equal(got, want) {
		f.t.Fatalf("the tables were loaded %v times, want %v", got, want)
	}
}

func (f fixture) expectStates(r engine.Report, want ...engine.State) {
	f.t.Helper()
	if !slices.EqualFunc(r.Tables, want, func(t engine.TableReport, s engine.State) bool { return t.State == s }) {
		f.t.Fatalf("got %+v, want the states %v", r.Tables, want)
	}
}

func (f fixture) expectFault(err error, class change.Class, text string) {
	f.t.Helper()
	if err == nil || change.ClassOf(err) != class || !strings.Contains(err.Error(), text) {
		f.t.Fatalf("got %v of class %d, want %q of class %d", err, change.ClassOf(err), text, class)
	}
}

func (f fixture) must(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func withoutB(c *engine.Config) { c.Rules = rules{excluded: "b"} }

func TestNarrowingIsRefusedBeforeTheClaim(t *testing.T) {
	direct(t, 2, func(f fixture) {
		first := f.start()
		f.expectExact("a", "b")
		f.expectFault(f.runOnce(withoutB).err, change.Usage, "main.b")
		cfg := f.connect().cfg
		withoutB(&cfg)
		if findings, err := engine.Check(f.t.Context(), cfg); err != nil || len(findings) != 2 || !strings.Contains(findings[0].Fix, "--change") {
			f.t.Fatalf("the check gives %+v, %v", findings, err)
		}
		f.set("b", "1")
		f.expectExact("b")
		f.stop(first)
		f.must(first.err)

		f.must(f.runOnce(withoutB, func(c *engine.Config) { c.MayNarrow = true }).err)
		f.set("b", "2")
		f.must(f.runOnce().err)
		f.expectExact("a", "b")
		f.expectLoads(1, 2)
	})
}

func TestRetriesRunOut(t *testing.T) {
	for _, name := range []string{"source", "target"} {
		t.Run(name, func(t *testing.T) {
			direct(t, 1, func(f fixture) {
				f.db.down, f.stores[0].down = name == "source", name == "target"
				if err := f.runOnce().err; !errors.Is(err, errDown) {
					t.Fatalf("got %v", err)
				} else if n := f.logged["the "+name+" failed; trying again"]; n != 3 {
					t.Fatalf("it tried again %d times, want 3", n)
				}
			})
		})
	}
	t.Run("one target of two", func(t *testing.T) {
		direct(t, 2, func(f fixture) {
			f.stores[1].down = true
			pr := f.runOnce()
			f.expectFault(pr.err, change.Passing, "target1: "+errDown.Error())
			f.expectStates(pr.pipeline.Report(), engine.Paused, engine.Paused, engine.Stopped, engine.Stopped)
			f.expectExact("a", "b")
		})
	})
	t.Run("table", func(t *testing.T) {
		direct(t, 1, func(f fixture) {
			f.stores[0].broken, f.stores[0].fault = "a", errReset
			pr := f.runOnce()
			f.must(pr.err)
			f.expectStates(pr.pipeline.Report(), engine.Stopped, engine.Paused)
			f.expectExact("b")
			if n := f.logged["failed; trying again"]; n != 3 {
				t.Fatalf("it tried again %d times, want 3", n)
			}
		})
	})
}

func TestRetriesCountFailuresInARow(t *testing.T) {
	direct(t, 1, func(f fixture) {
		pr := f.start(func(c *engine.Config) { c.Retries = 1 })
		for range 3 {
			time.Sleep(2 * time.Minute)
			f.locked(func() { f.db.reader = nil })
		}
		time.Sleep(5 * time.Second)
		f.expectStates(pr.pipeline.Report(), engine.Streaming, engine.Streaming)
	})
}

func TestAReloadIsNoRetry(t *testing.T) {
	direct(t, 1, func(f fixture) {
		f.start(func(c *engine.Config) { c.Retries = 0 })
		f.expectExact("a")
		f.write(func(tx *transaction) { tx.rewrite("a") })
		f.expectExact("a")
	})
}

func TestStatus(t *testing.T) {
	direct(t, 1, func(f fixture) {
		status := func(want ...engine.State) engine.Report {
			t.Helper()
			r, err := engine.Status(f.t.Context(), f.connect().cfg)
			f.must(err)
			f.expectStates(r, want...)
			return r
		}
		if r := status(engine.Pending, engine.Pending); r.Log.Holder != "" || f.stores[0].record != nil {
			t.Fatalf("before any run, there is %+v and %+v", r.Log, f.stores[0].record)
		}
		f.chunkTime = 2 * time.Second
		pr := f.start(func(c *engine.Config) { c.Workers = 1 })
		time.Sleep(5 * time.Second)
		if r := status(engine.Loading, engine.Loading); r.Tables[0].Loaded != 6 || r.Tables[0].Expected != 8 {
			t.Fatalf("after two chunks of three: %+v", r.Tables[0])
		}
		time.Sleep(15 * time.Second)
		status(engine.Streaming, engine.Streaming)
		f.stop(pr)
		time.Sleep(time.Hour)
		if r := status(engine.Paused, engine.Paused); r.Tables[0].LagSeconds != 0 || r.Tables[0].Rows != 8 || r.Log.Holder == "" {
			t.Fatalf("with nothing waiting: %+v", r)
		}
		f.set("b", misfit)
		if r := status(engine.Paused, engine.Paused); r.Tables[1].LagSeconds < 3600 || r.Log.Bytes == 0 {
			t.Fatalf("with a change waiting: %+v", r)
		}
		f.runOnce()
		if r := status(engine.Paused, engine.Stopped); !strings.Contains(r.Tables[1].Error, misfit) {
			t.Fatalf("after a bad value: %+v", r.Tables[1])
		}
	})
}

func TestRemoveThenRun(t *testing.T) {
	direct(t, 2, func(f fixture) {
		pr := f.start()
		f.expectExact("a", "b")
		removed, err := engine.Remove(f.t.Context(), f.connect().cfg)
		f.must(err)
		f.awaitReturn(pr)
		f.expectFault(pr.err, change.StopJob, "removed")
		if len(removed) != 1 || f.db.slot != 0 {
			t.Fatalf("removed %q, and the log starts at %d", removed, f.db.slot)
		}
		f.expectExact("a", "b")

		f.set("a", "1")
		f.db.server = "second" // nothing ties the copies to the first any more
		f.must(f.runOnce().err)
		f.expectExact("a", "b")
		f.expectLoads(2, 2)
	})
}

func TestAnotherServerStopsTheJob(t *testing.T) {
	direct(t, 2, func(f fixture) {
		pr := f.start(func(c *engine.Config) { c.Targets = c.Targets[:1] })
		f.expectExact("a", "b")
		time.Sleep(time.Second)
		f.locked(func() { f.db.server, f.db.slot = "second", 0 })
		f.awaitReturn(pr)
		f.expectFault(pr.err, change.StopJob, "another server")
		// A new target, which could take any server, does not go on either.
		f.expectFault(f.runOnce().err, change.StopJob, "another server")
		if f.db.slot != 0 || len(f.stores[1].tables) > 0 {
			t.Fatal("the other server was set up or copied")
		}
	})
}

func TestOnlyAFirstLoadFallsBackToText(t *testing.T) {
	direct(t, 1, func(f fixture) {
		f.set("a", misfit)
		f.must(f.runOnce().err)
		f.expectExact("a", "b")
		if c := f.stores[0].tables["a"].checkpoint; c.Schema.Columns[nColumn].Type.Kind != change.String || c.Schema.Columns[idColumn].Type.Kind != change.Int64 {
			t.Fatalf("the columns are %+v", c.Schema.Columns)
		}
		f.set("a", "few")
		f.set("b", misfit)
		for range 2 { // in the stream, and then in a reload
			f.expectStates(f.runOnce().pipeline.Report(), engine.Paused, engine.Stopped)
		}
		f.set("b", "1")
		f.must(f.runOnce().err)
		f.expectExact("a", "b")
		f.expectLoads(1, 2)
	})
}

func TestHoldLog(t *testing.T) {
	for grown, loads := range map[int64]int64{500: 1, 1500: 2} {
		direct(t, 1, func(f fixture) {
			f.holdLog = 1000
			pr := f.start()
			f.expectExact("a", "b")
			f.locked(func() { f.deny("b") })
			time.Sleep(5 * time.Second)
			f.set("b", "1")
			f.write(func(tx *transaction) { tx.bytes += grown })
			time.Sleep(time.Minute)
			f.stop(pr)
			if held := f.db.backlog(); held > f.holdLog || loads == 1 && held < grown {
				t.Fatalf("after %d bytes the log retains %d", grown, held)
			}
			f.locked(f.db.mend)
			f.must(f.runOnce().err)
			f.expectExact("a", "b")
			f.expectLoads(1, loads)
		})
	}
}

func TestOnceFreesALogThatNoTableReads(t *testing.T) {
	direct(t, 1, func(f fixture) {
		f.must(f.runOnce().err)
		f.write(func(tx *transaction) { tx.drop("a"); tx.setReloadOnly("b", true); tx.bytes += 1000 })
		f.must(f.runOnce().err)
		if held := f.db.backlog(); held >= 1000 {
			t.Fatalf("the log retains %d bytes", held)
		}
	})
}

func TestIncrementalLoadsATableThatWasReloaded(t *testing.T) {
	direct(t, 1, func(f fixture) {
		f.load = engine.Incremental
		f.write(func(tx *transaction) { tx.setReloadOnly("a", true); tx.setReloadOnly("b", true) })
		f.must(f.runOnce().err)
		f.set("a", "1")
		f.write(func(tx *transaction) { tx.setReloadOnly("a", false) })
		f.must(f.runOnce().err)
		f.expectExact("a", "b")
	})
}

func TestIncrementalCarriesOnFromAnInitialLoad(t *testing.T) {
	direct(t, 1, func(f fixture) {
		f.load = engine.Initial
		f.must(f.runOnce().err)
		f.load = engine.Incremental
		f.must(f.runOnce().err)
		f.set("a", "1")
		f.must(f.runOnce().err)
		f.expectLoads(1, 1)
		if c := f.stores[0].tables["a"]; len(c.rows) != 8 || !f.stores[0].current("a", f.db.head()) {
			t.Fatalf("the copy holds %q", c.rows)
		}
		f.load = engine.Both
		f.must(f.runOnce().err)
		f.expectExact("a", "b")
		f.expectLoads(2, 2)
	})
}

func TestResyncReachesARunningPipeline(t *testing.T) {
	direct(t, 1, func(f fixture) {
		f.start()
		time.Sleep(time.Second)
		f.resync("b")
		time.Sleep(5 * time.Second)
		f.expectLoads(1, 2)
	})
}

type unreadable struct {
	connector.Source
	err error
}

func (s unreadable) Stream(context.Context, change.Position, bool, connector.Sink) error {
	return s.err
}

// evasive has snapshots that lack the tables of its catalog.
type evasive struct{ connector.Source }

func (s evasive) Snapshot(ctx context.Context, _ []change.Name, cut bool) (connector.Snapshot, error) {
	return s.Source.Snapshot(ctx, nil, cut)
}

func TestRoundsDoNotSpin(t *testing.T) {
	for name, wrap := range map[string]func(connector.Source) connector.Source{
		"a stream fails":             func(s connector.Source) connector.Source { return unreadable{s, errReset} },
		"a stream asks for a reload": func(s connector.Source) connector.Source { return unreadable{s, change.Faultf(change.Reload, "gap")} },
		"a table is in no snapshot":  func(s connector.Source) connector.Source { return evasive{s} },
	} {
		t.Run(name, func(t *testing.T) {
			direct(t, 1, func(f fixture) {
				f.must(f.runOnce().err)
				f.write(func(tx *transaction) {
					if tx.drop("a"); strings.Contains(name, "stream") {
						tx.drop("b")
					} else {
						tx.rewrite("b")
					}
				})
				f.wrapSource = wrap
				pr := f.start()
				time.Sleep(time.Minute)
				f.stop(pr)
				if n := len(pr.discoveries); pr.err != nil || n < 30 || n > 150 {
					t.Fatalf("it read the catalog %d times in a minute, and returned %v", n, pr.err)
				}
			})
		})
	}
}
