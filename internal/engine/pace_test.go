package engine_test

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/engine"
)

func TestATargetThatHangsDuringALoadIsLeftBehind(t *testing.T) {
	direct(t, 2, func(f fixture) {
		f.chunkTime = time.Second
		f.start()
		time.Sleep(1500 * time.Millisecond)
		f.locked(func() { f.stores[1].hung = make(chan struct{}) })
		time.Sleep(30 * time.Second)
		f.set("a", "1")
		f.expectExact("a", "b")
		f.locked(f.stores[1].heal)
		f.eventually("the second target has caught up", time.Minute, func() bool { return f.stores[1].current("a", f.db.head()) })
	})
}

func slowCommits(ctx context.Context, _ connector.Target, txn connector.Txn, steps []connector.Step) []error {
	sleep(ctx, 7*time.Second)
	return txn.Commit(ctx, steps)
}

func TestSlowTargetsStillFinish(t *testing.T) {
	for _, c := range []struct {
		name   string
		slow   int
		noSide bool
	}{{"one of two", 1, false}, {"both", 2, false}, {"one, with no side stream", 1, true}} {
		t.Run(c.name, func(t *testing.T) {
			direct(t, 2, func(f fixture) {
				f.noSide, f.memory = c.noSide, 0
				f.must(f.runOnce().err)
				for i := range 20 {
					f.set("a", strconv.Itoa(i))
				}
				pr := f.runOnce(func(cfg *engine.Config) {
					for i := range c.slow {
						cfg.Targets[i].Target = commitsOf{cfg.Targets[i].Target, slowCommits}
					}
				})
				f.must(pr.err)
				f.expectStates(pr.pipeline.Report(), engine.Paused, engine.Paused, engine.Paused, engine.Paused)
				f.expectExact("a")
			})
		})
	}
}

// gauge measures the rows that the source has delivered and the target has not taken.
type gauge struct{ now, most atomic.Int64 }

type gaugedSink struct {
	connector.Sink
	*gauge
}

func (s gaugedSink) Batches(table string) ([]*change.Batch, error) {
	batches, err := s.Sink.Batches(table)
	s.most.Store(max(s.most.Load(), s.now.Add(1)))
	return batches, err
}

type gaugedTarget struct {
	connector.Target
	*gauge
}

type gaugedTxn struct {
	connector.Txn
	*gauge
}

func (t gaugedTarget) Begin(ctx context.Context) (connector.Txn, error) {
	txn, err := t.Target.Begin(ctx)
	return gaugedTxn{txn, t.gauge}, err
}

func (x gaugedTxn) Write(ctx context.Context, b *change.Batch) error {
	sleep(ctx, time.Second)
	defer x.now.Add(-int64(b.Len()))
	return x.Txn.Write(ctx, b)
}

func TestAHugeTransactionStaysWithinMemory(t *testing.T) {
	direct(t, 1, func(f fixture) {
		const rowBytes, rows = 10_000, 2000
		f.must(f.runOnce().err)
		body := strings.Repeat("x", rowBytes)
		f.write(func(tx *transaction) {
			for i := range rows {
				tx.update([]string{"a", "b"}[i%2], i%8, 0, bodyColumn, body)
			}
		})
		g, commits := new(gauge), f.stores[0].commits
		f.must(f.runOnce(func(c *engine.Config) {
			c.Source = sinksOf{c.Source, func(s connector.Sink) connector.Sink { return gaugedSink{s, g} }}
			c.Targets[0].Target = gaugedTarget{c.Targets[0].Target, g}
		}).err)
		f.expectExact("a", "b")
		if most := g.most.Load() * rowBytes; most > f.memory || most < f.memory/4 || f.stores[0].commits != commits+2 {
			t.Fatalf("%d bytes were on their way at once, of %d allowed, in %d commits", most, f.memory, f.stores[0].commits-commits)
		}
	})
}

// A lost reply leaves one table's checkpoint at the reader's position, and an idle table's before it.
func TestTablesThatCommitTogetherRecoverTogether(t *testing.T) {
	direct(t, 1, func(f fixture) {
		f.stores[0].together = true
		var lose, failSide atomic.Bool
		f.start(func(c *engine.Config) {
			c.Source = sideFailing{c.Source, &failSide}
			c.Targets[0].Target = commitsOf{c.Targets[0].Target, func(ctx context.Context, _ connector.Target, txn connector.Txn, steps []connector.Step) []error {
				if errs := txn.Commit(ctx, steps); !lose.Swap(false) {
					return errs
				}
				return slices.Repeat([]error{errLost}, len(steps))
			}}
		})
		time.Sleep(time.Second)
		lose.Store(true)
		failSide.Store(true)
		f.set("a", "1")
		time.Sleep(time.Second)
		f.write(func(tx *transaction) {
			tx.update("a", 0, 0, nColumn, "2")
			tx.update("b", 0, 0, nColumn, "2")
		})
		time.Sleep(time.Second)
		f.locked(func() {
			if s := f.stores[0]; s.current("a", f.db.head()) != s.current("b", f.db.head()) {
				t.Error("a reader sees half a transaction")
			}
		})
		failSide.Store(false)
		f.expectExact("a", "b")
	})
}

type sideFailing struct {
	connector.Source
	failing *atomic.Bool
}

func (s sideFailing) Stream(ctx context.Context, from change.Position, side bool, sink connector.Sink) error {
	if side && s.failing.Load() {
		return errReset
	}
	return s.Source.Stream(ctx, from, side, sink)
}

func TestCatchingUpBesideASingleWriter(t *testing.T) {
	direct(t, 1, func(f fixture) {
		f.stores[0].serial, f.interval, f.chunkTime = true, 2*time.Second, time.Second
		f.start()
		f.expectExact("a", "b")
		f.write(func(tx *transaction) { tx.rewrite("b") })
		large := strings.Repeat("x", 300_000) // so that the main reader always has a transaction open
		for i := range 3000 {
			f.write(func(tx *transaction) {
				tx.update("a", 0, 0, bodyColumn, large)
				tx.update("b", 0, 0, nColumn, strconv.Itoa(i))
			})
			time.Sleep(4 * time.Millisecond)
		}
		f.expectExact("a", "b")
	})
}
