package engine_test

import (
	"context"
	"errors"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/engine"
)

// patience is how long a run may take to get over anything, and promptly how
// long to stop. The latter allows for a commit that a target never answers.
const (
	patience = 20 * time.Minute
	promptly = 35 * time.Second
)

func randomSettings(r *rand.Rand) settings {
	s := settings{
		load: pick(r, engine.Both, engine.Both, engine.Both, engine.Both, engine.Both, engine.Incremental, engine.Incremental, engine.Initial),
		once: r.IntN(4) == 0, retries: engine.Forever, memory: pick[int64](r, 0, 300, 8<<10, 256<<20),
		holdLog: pick[int64](r, math.MaxInt64, math.MaxInt64, 300), workers: 1 + r.IntN(4), noSide: r.IntN(5) == 0, merges: r.IntN(4) == 0,
		interval:  pick(r, 0, 0, 200*time.Millisecond, time.Second, 5*time.Second),
		chunkTime: pick(r, 0, 100*time.Millisecond, 600*time.Millisecond, 600*time.Millisecond),
		failing:   pick(r, 0, 0, 2, 10, 40), losing: pick(r, 0, 20, 100), stalling: pick(r, 0, 0, 0, 3),
	}
	if s.once = s.once || s.load == engine.Initial; s.once || r.IntN(8) == 0 {
		s.retries = pick(r, 0, 3, 3, 10)
	}
	for range pick(r, 1, 1, 2, 3) {
		sort := r.IntN(6)
		s.targets = append(s.targets, nature{together: r.IntN(2) == 0, serial: r.IntN(3) == 0, forgetful: sort == 0, journal: sort == 1})
	}
	return s
}

// scenario plays the application, the operator and bad luck.
type scenario struct {
	*world
	*rand.Rand
	history *history
	// run is the process that the operator has started last.
	run     *process
	backups []func()
}

func newScenario(seed uint64, adjust func(*settings)) *scenario {
	r := rand.New(rand.NewPCG(seed, 1))
	s := randomSettings(r)
	if adjust != nil {
		adjust(&s)
	}
	w := newWorld(seed, s)
	h := &history{Rand: rand.New(rand.NewPCG(seed, 2)), db: w.db, lateness: pick(r, 0, 0, 20*time.Millisecond, 1500*time.Millisecond)}
	return &scenario{world: w, Rand: r, history: h}
}

func (s *scenario) play() {
	defer s.end()
	s.locked(func() {
		for _, name := range tableNames {
			if s.IntN(5) > 0 {
				s.history.create(name)
			}
		}
	})
	stopWriting := s.keepWriting()
	for steps := 3 + s.IntN(12); steps > 0 && s.sound(); steps-- {
		s.ensureRun()
		time.Sleep(s.upTo(pick(s.Rand, 50*time.Millisecond, time.Second, 4*time.Second)))
		s.step()
	}
	stopWriting()
	s.settle()
}

func (s *scenario) upTo(d time.Duration) time.Duration { return time.Duration(s.Int64N(int64(d))) }

func (w *world) sound() (ok bool) {
	w.locked(func() { ok = w.violation == nil })
	return ok
}

// end kills what still runs.
func (w *world) end() {
	w.locked(func() {
		w.db.heal()
		for _, s := range w.stores {
			s.heal()
		}
		for _, pr := range w.processes {
			if !pr.returned {
				pr.kill()
			}
		}
	})
	time.Sleep(patience)
}

func (s *scenario) keepWriting() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	h, done := s.history, make(chan struct{})
	gap := int64(pick(s.Rand, 100*time.Millisecond, 400*time.Millisecond, 2*time.Second))
	go func() {
		defer close(done)
		// The writes thin out, so that the long waits cost little.
		for n := int64(0); ctx.Err() == nil; n++ {
			var wait time.Duration
			s.locked(func() {
				h.write()
				wait = time.Duration(h.Int64N(gap * (1 + n/100)))
			})
			sleep(ctx, wait)
		}
	}()
	return func() { cancel(); <-done }
}

func (s *scenario) ensureRun() {
	running := false
	if s.locked(func() { running = s.run != nil && !s.run.returned }); !running {
		s.run = s.connect().start()
	}
}

// step makes one thing happen.
func (s *scenario) step() {
	store, table := pick(s.Rand, s.stores...), pick(s.Rand, tableNames...)
	do := func(what string, f func()) {
		s.locked(func() {
			s.note("%s: %s, %s", what, store.name, table)
			f()
		})
	}
	switch n := s.IntN(100); {
	case n < 22:
		s.strikeSoon(s.run.kill)
		s.awaitReturn(s.run)
		time.Sleep(s.upTo(2 * time.Second))
	case n < 28:
		s.stop(s.run)
	case n < 38:
		s.takeOver()
	case n < 41:
		s.resync(table)
	case n < 63:
		s.locked(func() { s.note("%s, at %d", s.history.alter(), s.db.head()) })
	case n < 67:
		do("bad value", func() { s.history.spoil(table) })
	case n < 69:
		do("deny", func() { s.deny(table) })
	case n < 72:
		do("mend", s.db.mend)
	case n < 75:
		do("lose the log", s.db.loseLog)
	case n < 79:
		do("restore", func() { store.restore(table, pick(s.Rand, 1, 1, 3, 1000)) })
	case n < 82:
		do("damage", func() { store.damage(table) })
	case n < 86:
		s.locked(func() { s.backups = append(s.backups, store.backUp()) })
		time.Sleep(s.upTo(3 * time.Second))
		s.stop(s.run)
		do("restore a whole target", pick(s.Rand, s.backups...))
	case n < 93:
		sys := pick(s.Rand, &store.system, &store.system, &s.db.system)
		do("outage of "+sys.name, func() { s.cutOff(sys) })
		time.Sleep(s.upTo(pick(s.Rand, time.Second, 10*time.Second, 40*time.Second)))
		do("end of the outage", sys.heal)
	default:
		s.isolate(store, table)
	}
}

// resync is the user's command, which may fail like any other.
func (w *world) resync(table string) {
	asked := func() {
		w.note("resync %s", table)
		w.cause(table)
		for _, s := range w.stores {
			s.resyncs[table] = time.Now()
		}
	}
	w.locked(asked)
	_, _ = engine.Resync(context.Background(), w.connect().cfg, func(n change.Name) bool { return n.Table == table })
	w.locked(asked)
}

func (w *world) deny(table string) {
	if w.db.tables()[table] != nil {
		w.db.transact(func(tx *transaction) { tx.edit(table).denied = true })
	}
}

func (s *scenario) cutOff(sys *system) {
	if sys.down = s.IntN(2) == 0; !sys.down {
		sys.hung = make(chan struct{})
	}
}

// strikeSoon kills or freezes the run, just before or after one of its next calls.
func (s *scenario) strikeSoon(strike func()) {
	pr := s.run
	s.locked(func() { pr.fuse, pr.strike = s.IntN(40), strike })
	s.await(3*time.Second, func() bool { return pr.strike == nil || pr.returned })
	s.locked(func() {
		pr.fuse = 0
		pr.tick()
	})
}

func (w *world) awaitReturn(pr *process) {
	if !w.await(promptly, func() bool { return pr.returned }) {
		w.locked(func() { w.violate(slowToStop, "%s", pr.name) })
	}
}

// stop is SIGINT.
func (w *world) stop(pr *process) {
	w.locked(func() {
		w.note("%s is asked to stop", pr.name)
		pr.stopping = true
	})
	pr.cancel()
	w.awaitReturn(pr)
}

// takeOver starts a second run beside the first, which is frozen for a while or not at all.
func (s *scenario) takeOver() {
	old := s.run
	if s.IntN(4) > 0 {
		s.strikeSoon(old.freeze)
	}
	s.run = s.connect().start()
	time.Sleep(s.upTo(6 * time.Second))
	s.locked(func() {
		s.note("%s wakes", old.name)
		old.wake()
	})
	// A run that had claimed nothing yet is the later one, so either may have to go.
	ended := s.await(patience, func() bool { return old.returned || s.run.returned })
	s.locked(func() {
		if !ended {
			s.violate(unfenced, "%s and %s both run", old.name, s.run.name)
		} else if !old.returned {
			s.run = old
		} else if change.ClassOf(old.err) == change.StopJob {
			s.seen["superseded"]++
		}
	})
}

// isolate breaks one target of several, or one table, and demands that the rest goes on.
func (s *scenario) isolate(broken *store, table string) {
	if s.retries != engine.Forever {
		return
	}
	s.locked(func() {
		s.calm = true
		if len(s.stores) > 1 && s.IntN(3) > 0 {
			s.cutOff(&broken.system)
			table = everything
		} else if broken.broken, broken.fault = table, change.Faultf(change.StopTable, "no right to write"); !broken.together && s.IntN(2) == 0 {
			broken.fault = errors.New("the disk has failed")
		}
		s.note("%s of %s is broken; down: %t", table, broken.name, broken.down)
	})
	defer s.locked(func() {
		s.note("%s is mended", broken.name)
		s.calm, broken.broken = false, ""
		broken.heal()
	})
	time.Sleep(s.upTo(3 * time.Second))
	s.awaitCurrent(s.run, func(store *store, name string) bool { return store != broken || table != everything && name != table })

	// Other databases of the server write to the same log.
	var grownAt int
	s.locked(func() {
		s.db.transact(func(tx *transaction) { tx.bytes += 1000 })
		grownAt = s.db.head()
	})
	keepsPast := slices.ContainsFunc(s.stores, func(s *store) bool { return s.journal })
	if s.holdLog < 1000 && !keepsPast && !s.await(patience, func() bool {
		streaming := slices.ContainsFunc(s.run.pipeline.Report().Tables, func(t engine.TableReport) bool {
			return t.State == engine.Streaming && (table != everything || t.Target != broken.name) && t.Table != "main."+table
		})
		return s.db.earliest >= grownAt || s.run.returned || !streaming
	}) {
		s.locked(func() { s.violate(unbounded, "it starts at %d, before %d", s.db.earliest, grownAt) })
	}
}

// awaitCurrent demands that the healthy copies come to hold what the source has now, unless they have stopped.
func (w *world) awaitCurrent(pr *process, healthy func(*store, string) bool) {
	var goal int
	var behind string
	w.locked(func() { goal = w.db.head() })
	ok := w.await(patience, func() bool {
		report := pr.pipeline.Report()
		for _, s := range w.stores {
			if pr.cfg.Retries != engine.Forever && pr.troubled[s.name] {
				continue // the run may have given it up
			}
			for _, name := range slices.Sorted(maps.Keys(w.db.tables())) {
				stopped := slices.ContainsFunc(report.Tables, func(t engine.TableReport) bool {
					return t.Target == s.name && t.Table == "main."+name && t.State == engine.Stopped
				})
				if !pr.returned && !stopped && healthy(s, name) && !s.current(name, goal) {
					behind = name + " of " + s.name
					return false
				}
			}
		}
		return true
	})
	if !ok {
		w.locked(func() { w.violate(stalled, "%s has not reached %d: %+v", behind, goal, pr.pipeline.Report().Tables) })
	}
}

// current reports whether a copy has the source's columns, and its rows at goal or later.
func (s *store) current(name string, goal int) bool {
	c, t := s.tables[name], s.w.db.tables()[name]
	return c != nil && c.damage == "" && c.checkpoint.Load == nil &&
		slices.EqualFunc(c.checkpoint.Schema.Columns, t.columns, func(x, y change.Column) bool { return x.ID == y.ID }) &&
		s.w.db.matchesSince(name, c, goal)
}

// settle lets the troubles end. A run that follows must then catch up and go
// quiet, and after the user has seen to stopped tables every copy must be exact.
func (s *scenario) settle() {
	s.locked(func() {
		s.note("the troubles end")
		s.calm = true
		s.db.mend()
	})
	s.ensureRun()
	if !s.once {
		s.awaitCurrent(s.run, func(*store, string) bool { return true })
		s.checkQuiet(s.run)
		s.stop(s.run)
	}
	s.awaitEnd(s.run)
	// A value that has been corrected is still in the log, and may stop its table once more.
	for again, runs := true, 0; again && runs < 3 && s.sound(); runs++ {
		s.run = s.connect()
		s.run.cfg.Once, s.run.cfg.Retries, again = true, 3, false
		s.awaitEnd(s.run.start())
		for _, t := range s.run.pipeline.Report().Tables {
			if again = again || t.State == engine.Stopped; t.State == engine.Stopped && s.store(t.Target).journal {
				s.resync(strings.TrimPrefix(t.Table, "main."))
			}
		}
	}
	s.locked(s.checkFinal)
}

func (w *world) awaitEnd(pr *process) {
	if !w.await(patience, func() bool { return pr.returned }) {
		w.locked(func() { w.violate(stalled, "%s has not finished: %+v", pr.name, pr.pipeline.Report().Tables) })
	}
}

// checkQuiet demands that a run with nothing to do frees the log, and then does little.
func (w *world) checkQuiet(pr *process) {
	const watch = 10 * time.Second
	var stopped bool
	if !w.await(patience, func() bool {
		states := map[engine.State]bool{}
		for _, t := range pr.pipeline.Report().Tables {
			states[t.State] = true
		}
		stopped = states[engine.Stopped]
		busy := states[engine.Pending] || states[engine.Loading] || states[engine.CatchingUp] || states[engine.Recovering]
		return pr.returned || !busy && (stopped || w.db.backlog() == 0)
	}) {
		w.locked(func() {
			w.violate(unbounded, "an idle run retains %d bytes: %+v", w.db.backlog(), pr.pipeline.Report().Tables)
		})
	}
	var looks int
	w.locked(func() { looks = len(pr.discoveries) })
	time.Sleep(watch)
	w.locked(func() {
		if looks = len(pr.discoveries) - looks; looks > 30 {
			w.violate(spinning, "%s has read the catalog %d times in %s, with nothing to do", pr.name, looks, watch)
		}
	})
}

func (s *scenario) checkFinal() {
	if s.run.err != nil {
		s.violate(unexplained, "the last run fails: %v", s.run.err)
	}
	for _, store := range s.stores {
		for name := range s.db.tables() {
			if !store.current(name, s.db.head()) {
				s.violate(inexact, "%s of %s at the end: %+v", name, store.name, s.run.pipeline.Report().Tables)
			}
		}
	}
}
