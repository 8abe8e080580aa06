package engine_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/engine"
)

// TestSabotage shows that the simulation can fail. Each case breaks one
// guarantee between the engine and the fakes, and some seed must report that.
func TestSabotage(t *testing.T) {
	source := func(wrap func(connector.Source) connector.Source) func(*settings) {
		return func(s *settings) { s.wrapSource = wrap }
	}
	snapshot := func(wrap func(connector.Snapshot) connector.Snapshot) func(*settings) {
		return source(func(s connector.Source) connector.Source { return snapshotsOf{s, wrap} })
	}
	sink := func(wrap func(connector.Sink) connector.Sink) func(*settings) {
		return source(func(s connector.Source) connector.Source { return sinksOf{s, wrap} })
	}
	target := func(wrap func(connector.Target) connector.Target) func(*settings) {
		return func(s *settings) { s.wrapTarget = wrap }
	}
	commit := func(f commitFunc) func(*settings) {
		return target(func(t connector.Target) connector.Target { return commitsOf{t, f} })
	}
	inspect := func(f func(*connector.Copy)) func(*settings) {
		return target(func(t connector.Target) connector.Target { return inspectionsOf{t, f} })
	}
	for _, c := range []struct {
		name, want string
		sabotage   func(*settings)
	}{
		{"a commit ignores the expected checkpoint", inexact, commit(ignoreExpected)},
		{"a commit ignores a later epoch", unfenced, commit(ignoreEpoch)},
		{"a checkpoint is stored apart from the rows", inexact, commit(checkpointApart)},
		{"tables commit one by one", outOfStep, commit(oneByOne)},
		{"a load's progress is forgotten", unresumed, inspect(func(c *connector.Copy) { c.Checkpoint.Load = nil })},
		{"a digest is forgotten", idleCommit, inspect(func(c *connector.Copy) { c.Checkpoint.Digest = change.Digest{} })},
		{"damage is hidden", stalled, inspect(func(c *connector.Copy) { c.Damage = "" })},
		{"damage is imagined", needless, inspect(func(c *connector.Copy) {
			if c.Checkpoint.Commits == 7 {
				c.Damage = "imagined"
			}
		})},
		{"a target does not give up a call", slowToStop, target(func(t connector.Target) connector.Target { return deaf{t} })},
		{"a lookup returns nothing", inexact, snapshot(func(s connector.Snapshot) connector.Snapshot { return noLookup{s} })},
		{"a cut is late", inexact, snapshot(func(s connector.Snapshot) connector.Snapshot { return lateCut{s} })},
		{"a snapshot stays open", leak, snapshot(func(s connector.Snapshot) connector.Snapshot { return neverClosed{s} })},
		{"a commit splits a transaction", inexact, sink(func(s connector.Sink) connector.Sink { return &splitting{Sink: s} })},
		{"changes come from another transaction", gap, sink(func(s connector.Sink) connector.Sink { return misplaced{s} })},
		{"an acknowledgement goes too far", early, source(func(s connector.Source) connector.Source { return eager{s} })},
		{"an acknowledgement is ignored", unbounded, source(func(s connector.Source) connector.Source { return hoarding{s} })},
		{"a rewrite is not admitted", inexact, source(func(s connector.Source) connector.Source { return secretive{s} })},
		{"the catalog is read in a loop", spinning, source(func(s connector.Source) connector.Source { return restless{s} })},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			others := map[string]int{}
			for seed := range uint64(300) {
				w := simulate(t, seed, func(s *settings) {
					s.load, s.once, s.retries, s.stalling = engine.Both, false, engine.Forever, 0
					for i := range s.targets {
						s.targets[i].forgetful, s.targets[i].journal = false, c.want == gap
					}
					c.sabotage(s)
				})
				if v := w.violation; v != nil && v.kind == c.want {
					t.Logf("seed %d: %s: %.200s", seed, v.kind, v.detail)
					return
				} else if v != nil {
					others[v.kind]++
				}
			}
			t.Errorf("no seed reports that %s; they report %v", c.want, others)
		})
	}
}

type commitFunc func(context.Context, connector.Target, connector.Txn, []connector.Step) []error

type commitsOf struct {
	connector.Target
	commit commitFunc
}

type txnOf struct {
	connector.Txn
	commitsOf commitsOf
}

func (t commitsOf) Begin(ctx context.Context) (connector.Txn, error) {
	txn, err := t.Target.Begin(ctx)
	return txnOf{txn, t}, err
}

func (x txnOf) Commit(ctx context.Context, steps []connector.Step) []error {
	return x.commitsOf.commit(ctx, x.commitsOf.Target, x.Txn, slices.Clone(steps))
}

func ignoreExpected(ctx context.Context, t connector.Target, txn connector.Txn, steps []connector.Step) []error {
	for i, step := range steps {
		if c, err := t.Inspect(ctx, step.Next.Schema.Name); err == nil && c.Checkpoint != nil {
			steps[i].Expected = c.Checkpoint.Version
		}
	}
	return txn.Commit(ctx, steps)
}

func ignoreEpoch(ctx context.Context, t connector.Target, txn connector.Txn, steps []connector.Step) []error {
	if r, err := t.Record(ctx); err == nil && r != nil {
		for _, step := range steps {
			step.Next.Epoch = r.Epoch
		}
	}
	return txn.Commit(ctx, steps)
}

// checkpointApart commits the rows under the old position, and then the new position.
func checkpointApart(ctx context.Context, t connector.Target, txn connector.Txn, steps []connector.Step) []error {
	step := steps[0]
	c, err := t.Inspect(ctx, step.Next.Schema.Name)
	if len(steps) > 1 || err != nil || c.Checkpoint == nil || c.Checkpoint.Generation != step.Next.Generation || step.Next.Load != nil {
		return txn.Commit(ctx, steps)
	}
	first := *step.Next
	first.Position = c.Checkpoint.Position
	if errs := txn.Commit(ctx, []connector.Step{{Expected: step.Expected, Next: &first}}); errs[0] != nil {
		return errs
	}
	if txn, err = t.Begin(ctx); err != nil {
		return []error{err}
	}
	step.Next.Commits++
	return txn.Commit(ctx, []connector.Step{{Expected: first.Version, Next: step.Next}})
}

func oneByOne(ctx context.Context, _ connector.Target, x connector.Txn, steps []connector.Step) (errs []error) {
	defer x.Rollback()
	for _, step := range steps {
		errs = append(errs, x.(*txn).commit(ctx, "Commit", []connector.Step{step}))
	}
	return errs
}

type inspectionsOf struct {
	connector.Target
	distort func(*connector.Copy)
}

func (t inspectionsOf) Inspect(ctx context.Context, name change.Name) (connector.Copy, error) {
	c, err := t.Target.Inspect(ctx, name)
	if c.Checkpoint != nil {
		t.distort(&c)
	}
	return c, err
}

type deaf struct{ connector.Target }

func (t deaf) Inspect(ctx context.Context, name change.Name) (connector.Copy, error) {
	if ctx.Err() != nil {
		time.Sleep(time.Minute)
	}
	return t.Target.Inspect(ctx, name)
}

type snapshotsOf struct {
	connector.Source
	wrap func(connector.Snapshot) connector.Snapshot
}

func (s snapshotsOf) Snapshot(ctx context.Context, tables []change.Name, cut bool) (connector.Snapshot, error) {
	snapshot, err := s.Source.Snapshot(ctx, tables, cut)
	return s.wrap(snapshot), err
}

type noLookup struct{ connector.Snapshot }

func (noLookup) Lookup(context.Context, *change.Batch, connector.Emit) error { return nil }

type lateCut struct{ connector.Snapshot }

func (s lateCut) Cut() change.Position {
	cut := s.Snapshot.Cut()
	if !cut.IsZero() {
		cut.At = fmt.Sprintf("%08d", indexOf(cut)+1)
	}
	return cut
}

type neverClosed struct{ connector.Snapshot }

func (neverClosed) Close() error { return nil }

type sinksOf struct {
	connector.Source
	wrap func(connector.Sink) connector.Sink
}

func (s sinksOf) Stream(ctx context.Context, from change.Position, side bool, sink connector.Sink) error {
	return s.Source.Stream(ctx, from, side, s.wrap(sink))
}

// splitting calls Commit before each change.
type splitting struct {
	connector.Sink
	at change.Position
}

func (s *splitting) Begin(txn change.Txn) error {
	s.at = txn.At
	return s.Sink.Begin(txn)
}

func (s *splitting) Batches(table string) ([]*change.Batch, error) {
	if err := s.Commit(s.at); err != nil {
		return nil, err
	}
	return s.Sink.Batches(table)
}

// misplaced gives each transaction an earlier position than its own, though later than the one before.
type misplaced struct{ connector.Sink }

func (s misplaced) Begin(txn change.Txn) error {
	txn.At.At = fmt.Sprintf("%08d+", indexOf(txn.At)-1)
	return s.Sink.Begin(txn)
}

type eager struct{ connector.Source }

func (s eager) Acknowledge(ctx context.Context, _ change.Position) error {
	head, err := s.Head(ctx)
	if err != nil {
		return err
	}
	return s.Source.Acknowledge(ctx, head)
}

type hoarding struct{ connector.Source }

func (hoarding) Acknowledge(context.Context, change.Position) error { return nil }

type secretive struct{ connector.Source }

func (secretive) Unlogged(context.Context, *change.Schema, *change.Schema) (string, error) {
	return "", nil
}

type restless struct{ connector.Source }

func (s restless) Discover(ctx context.Context, want func(change.Name) bool) (tables []connector.Table, err error) {
	for range 200 {
		tables, err = s.Source.Discover(ctx, want)
	}
	return tables, err
}
