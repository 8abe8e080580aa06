package engine_test

import (
	"testing"
	"time"

	"github.com/tailrace/tailrace/internal/engine"
)

func TestStatusOfAKilledRun(t *testing.T) {
	direct(t, 1, func(f fixture) {
		pr := f.start()
		time.Sleep(10 * time.Minute)
		status := func(abandoned bool, want engine.State) {
			r, err := engine.Status(f.t.Context(), f.connect().cfg)
			f.must(err)
			if f.expectStates(r, want, want); r.Abandoned != abandoned {
				t.Fatalf("Abandoned is %t", r.Abandoned)
			}
		}
		status(false, engine.Streaming)
		f.locked(pr.kill)
		time.Sleep(3 * time.Minute)
		status(true, engine.Paused)
	})
}
