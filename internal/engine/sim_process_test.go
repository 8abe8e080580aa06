package engine_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/engine"
)

// process is one run of the engine, with its own connections.
type process struct {
	w        *world
	name     string
	cfg      engine.Config
	pipeline *engine.Pipeline
	cancel   context.CancelFunc
	started  time.Time
	// startedAt is what a query saw of the source when the run started.
	startedAt int

	dead, stopping, returned bool
	err                      error
	// frozen, if set, is closed when the process wakes.
	frozen chan struct{}
	// fuse counts the calls until strike.
	fuse   int
	strike func()

	// open counts snapshots, streams, stagers and transactions.
	open int
	// troubled names the systems and tables whose calls have failed, and
	// refused the tables with a fault that only the user can mend.
	troubled, refused map[string]bool
	overBudget        bool
	discoveries       []time.Time
}

var (
	errDead  = errors.New("the process is dead")
	errDown  = errors.New("connection refused")
	errReset = errors.New("connection reset")
	errLost  = errors.New("the reply was lost")
)

type rules struct{ excluded string }

func (r rules) Selects(n change.Name) bool { return n.Table != r.excluded }

func (rules) Shape(s *change.Schema) (*change.Schema, error) { return s, nil }

// connect returns a process that has not started.
func (w *world) connect() *process {
	w.mu.Lock()
	defer w.mu.Unlock()
	pr := &process{w: w, name: fmt.Sprint("run", len(w.processes)), troubled: map[string]bool{}, refused: map[string]bool{}}
	w.processes = append(w.processes, pr)
	pr.cfg = engine.Config{
		Name: "sim", Source: &source{pr, w.db}, Rules: rules{}, Load: w.load, Once: w.once, Retries: w.retries,
		Memory: w.memory, HoldLog: w.holdLog, Workers: w.workers, Log: slog.New(tracer{pr: pr}),
	}
	if w.wrapSource != nil {
		pr.cfg.Source = w.wrapSource(pr.cfg.Source)
	}
	for _, s := range w.stores {
		var t connector.Target = &target{process: pr, store: s, writing: map[change.Name]*txn{}, turn: make(chan struct{}, 1)}
		if w.wrapTarget != nil {
			t = w.wrapTarget(t)
		}
		if s.forgetful {
			t = forgetful{t}
		} else if s.journal {
			t = journal{t}
		}
		pr.cfg.Targets = append(pr.cfg.Targets, engine.Destination{Address: s.name, Target: t, Interval: w.interval})
	}
	return pr
}

func (pr *process) start() *process {
	w := pr.w
	w.mu.Lock()
	defer w.mu.Unlock()
	ctx, cancel := context.WithCancel(context.Background())
	pr.pipeline, pr.cancel, pr.started, pr.startedAt = engine.New(pr.cfg), cancel, time.Now(), w.db.visible()
	w.note("%s starts", pr.name)
	go func() {
		err := pr.pipeline.Run(ctx)
		w.locked(func() {
			w.note("%s returns %v", pr.name, err)
			pr.returned, pr.err = true, err
			w.checkReturn(pr)
		})
	}()
	return pr
}

// kill is kill -9: no call of the process has any effect from now on.
func (pr *process) kill() {
	pr.w.note("%s is killed", pr.name)
	pr.dead = true
	pr.wake()
	if pr.cancel != nil {
		pr.cancel()
	}
}

func (pr *process) freeze() {
	pr.w.note("%s freezes", pr.name)
	pr.frozen = make(chan struct{})
}

func (pr *process) wake() {
	if pr.strike = nil; pr.frozen != nil {
		close(pr.frozen)
		pr.frozen = nil
	}
}

// tick burns the fuse.
func (pr *process) tick() {
	if pr.fuse--; pr.fuse <= 0 && pr.strike != nil {
		strike := pr.strike
		pr.strike = nil
		strike()
	}
}

// reach takes w.mu once the process is awake and the system answers. It says why the call fails, if it does.
func (pr *process) reach(ctx context.Context, sys *system) error {
	for {
		pr.w.mu.Lock()
		frozen, hung := pr.frozen, sys.hung
		switch {
		case pr.dead:
			return errDead
		case frozen != nil:
			pr.w.mu.Unlock()
			<-frozen
		case ctx.Err() != nil:
			return ctx.Err()
		case sys.down:
			return errDown
		case hung == nil:
			return nil
		default:
			pr.w.mu.Unlock()
			select {
			case <-hung:
			case <-ctx.Done():
			}
		}
	}
}

// call is a round trip to a system. effect runs under w.mu, unless the call fails first.
func (pr *process) call(ctx context.Context, sys *system, op string, effect func() error) (err error) {
	w, label := pr.w, pr.name+sys.name+op
	var delay time.Duration
	w.locked(func() {
		if pr.returned {
			w.violate(leak, "%s calls %s after Run has returned", pr.name, op)
		}
		delay = time.Duration(100_000 + w.draw(label, 3_000_000))
		if sys != &w.db.system && w.byChance(label, w.stalling) {
			delay *= 4000
		}
		pr.tick()
	})
	sleep(ctx, delay)
	err = pr.reach(ctx, sys)
	defer w.mu.Unlock()
	if err == nil && w.byChance(label, w.failing) {
		err = errReset
	} else if err == nil {
		err = effect()
	}
	if err != nil && !pr.dead {
		pr.troubled[sys.name] = true
		w.note("%s %s %s: %v", pr.name, sys.name, op, err)
	}
	return err
}

// write is a call whose reply may be lost, or may find the process dead or frozen.
func (pr *process) write(ctx context.Context, sys *system, op string, effect func() error) error {
	if err := pr.call(ctx, sys, op, effect); err != nil {
		return err
	}
	w := pr.w
	w.locked(pr.tick)
	err := pr.reach(context.Background(), &system{})
	defer w.mu.Unlock()
	if err == nil && w.byChance(pr.name+sys.name+op, w.losing) {
		w.note("%s %s %s: %v", pr.name, sys.name, op, errLost)
		w.seen["lost reply"]++
		pr.troubled[sys.name], err = true, errLost
	}
	return err
}

func sleep(ctx context.Context, d time.Duration) {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-ctx.Done():
	}
}
