package engine_test

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/engine"
)

// world is a source database, its targets, and the runs between them, on a
// synctest bubble's clock. mu guards all of them.
type world struct {
	settings
	seed  uint64
	began time.Time

	mu        sync.Mutex
	db        *database
	stores    []*store
	processes []*process
	draws     map[string]uint64
	// calm switches off the errors and delays that come by chance.
	calm bool
	// directed is set if a test, and not checkReturn, judges how runs end.
	directed  bool
	violation *violation
	// seen counts the situations that have come up.
	seen map[string]int

	// The engine logs under its own lock, which the checks take under mu. So the trace has another.
	traceMu sync.Mutex
	trace   []string
	logged  map[string]int
}

// settings is what stays the same through a simulation.
type settings struct {
	load     engine.LoadType
	once     bool
	retries  int
	memory   int64
	holdLog  int64
	workers  int
	interval time.Duration
	targets  []nature
	noSide   bool
	// merges makes the source commit only at the end of its log, as triggers must.
	merges    bool
	chunkTime time.Duration
	// Of a thousand calls, so many fail, lose their reply, and take seconds.
	failing, losing, stalling int

	// wrapSource and wrapTarget, if set, stand between the engine and the fakes.
	wrapSource func(connector.Source) connector.Source
	wrapTarget func(connector.Target) connector.Target
}

// nature is a kind of target.
type nature struct {
	together bool
	// serial allows a run one open transaction at a time, as SQLite does.
	serial bool
	// At most one of these is set: it is a connector.Forgetful, or a connector.Journal that keeps the past.
	forgetful, journal bool
}

func newWorld(seed uint64, s settings) *world {
	w := &world{settings: s, seed: seed, began: time.Now(), draws: map[string]uint64{}, seen: map[string]int{}, logged: map[string]int{}}
	w.db = newDatabase(w)
	for i, n := range s.targets {
		w.stores = append(w.stores, newStore(w, fmt.Sprint("target", i), n))
	}
	return w
}

func (w *world) store(name string) *store {
	return w.stores[slices.IndexFunc(w.stores, func(s *store) bool { return s.name == name })]
}

// locked runs f under w.mu.
func (w *world) locked(f func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	f()
}

// draw returns a number below n. Each label has a sequence of its own, so
// that the order in which goroutines happen to run changes little.
func (w *world) draw(label string, n int) int {
	w.draws[label]++
	return int(xxh3.HashStringSeed(label, w.seed<<24+w.draws[label]) % uint64(n))
}

func (w *world) byChance(label string, perThousand int) bool {
	return !w.calm && perThousand > 0 && w.draw(label, 1000) < perThousand
}

func (w *world) note(format string, args ...any) {
	w.traceMu.Lock()
	defer w.traceMu.Unlock()
	w.trace = append(w.trace, fmt.Sprintf("%11.6f ", time.Since(w.began).Seconds())+fmt.Sprintf(format, args...))
}

// await reports whether cond, which runs under w.mu, comes true in time. A violation ends the wait.
func (w *world) await(limit time.Duration, cond func() bool) (ok bool) {
	for deadline, step := time.Now().Add(limit), 50*time.Millisecond; ; step = min(step+step/4, 2*time.Second) {
		w.locked(func() { ok = w.violation != nil || cond() })
		if ok || time.Now().After(deadline) {
			return ok
		}
		time.Sleep(step)
	}
}

// system is the source or a target, as a network shows it.
type system struct {
	name string
	down bool
	// hung, if set, is closed when the system answers again.
	hung chan struct{}
}

func (s *system) heal() {
	if s.down = false; s.hung != nil {
		close(s.hung)
		s.hung = nil
	}
}

// tracer puts the engine's log into the trace.
type tracer struct {
	pr    *process
	attrs []slog.Attr
}

func (tracer) Enabled(context.Context, slog.Level) bool { return true }

func (t tracer) WithAttrs(attrs []slog.Attr) slog.Handler { return tracer{t.pr, attrs} }

func (t tracer) WithGroup(string) slog.Handler { return t }

func (t tracer) Handle(_ context.Context, r slog.Record) error {
	var line strings.Builder
	r.AddAttrs(t.attrs...)
	for a := range r.Attrs {
		line.WriteString(" " + a.String())
	}
	w := t.pr.w
	w.note("%s logs: %s%s", t.pr.name, r.Message, line.String())
	w.traceMu.Lock()
	defer w.traceMu.Unlock()
	w.logged[r.Message]++
	return nil
}
