// The simulation runs the engine between an in-memory source and in-memory
// targets, on a clock that costs nothing. A seed decides the settings, the
// application's writes and every fault, and the guarantees are checked at each
// commit and acknowledgement.
//
//	go test ./internal/engine -run Simulation -seeds 10000 [-seed FIRST]
//	go test ./internal/engine -run Simulation -seeds 1 -seed N -v    # replay, with the trace
//
// It runs on one processor, where a seed all but always takes the same course.
// With -cpu 2 or -race, the order of goroutines varies as well.
package engine_test

import (
	"flag"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the simulation's first seed")
	seeds     = flag.Uint64("seeds", 500, "the number of seeds to simulate")
)

// simulate returns the world as one seed leaves it.
func simulate(t *testing.T, seed uint64, adjust func(*settings)) (w *world) {
	defer func() {
		// This is how synctest reports goroutines that never end.
		if r := recover(); r != nil {
			w.violate(leak, "%v", r)
		}
	}()
	synctest.Test(t, func(*testing.T) {
		s := newScenario(seed, adjust)
		w = s.world
		s.play()
	})
	return w
}

// story returns the trace up to the violation, if there is one.
func (w *world) story(lines int) string {
	trace := w.trace
	for i, line := range trace {
		if strings.Contains(line, "VIOLATION") {
			trace = trace[:i+1]
		}
	}
	return fmt.Sprintf("%+v\n%s", w.settings, strings.Join(trace[max(0, len(trace)-lines):], "\n"))
}

func TestSimulation(t *testing.T) {
	if flag.Lookup("test.cpu").Value.String() == "" {
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	}
	seen, failures := map[string]int{}, 0
	for seed := *firstSeed; seed < *firstSeed+*seeds && failures < 10; seed++ {
		w := simulate(t, seed, nil)
		if *seeds == 1 {
			t.Log(w.story(len(w.trace)))
		}
		if v := w.violation; v != nil {
			t.Errorf("seed %d: %s: %s\nreplay it with -run Simulation -seeds 1 -seed %[1]d", seed, v.kind, v.detail)
			if failures++; failures == 1 && *seeds > 1 {
				t.Log(w.story(60))
			}
		}
		for _, counts := range []map[string]int{w.seen, w.logged} {
			for what, n := range counts {
				seen[what] += n
			}
		}
	}
	if *seeds < 500 || t.Failed() {
		return
	}
	t.Log(seen)
	for _, what := range []string{
		"lost reply", "conflict", "superseded", "reload", "resumed load", "side stream", "no side stream", "snapshot behind the log",
		"table lets go", "target lets go", "adding a column", "keeping a column as text", "table stopped",
		"the target is not keeping up with the others, and will catch up alone",
	} {
		if seen[what] == 0 {
			t.Errorf("no seed has come to this: %s", what)
		}
	}
}
