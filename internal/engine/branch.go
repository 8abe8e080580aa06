package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// branch is one target with its lanes. Pipeline.mu guards it.
type branch struct {
	Destination
	p     *Pipeline
	log   *slog.Logger
	lanes map[change.Name]*lane

	// epoch is 0 until the branch is claimed. record is the last one saved, at savedAt.
	epoch   int64
	record  connector.Record
	savedAt time.Time

	// online ends, and with it the calls under way, when the target stops answering.
	online context.Context
	hangUp context.CancelCauseFunc

	// busy is set while a goroutine tends the branch.
	busy bool
	// confirmed is set when that has found the run still in charge, until a round takes note.
	confirmed bool
	setback   setback
	// dead is why the run has given up on this target.
	dead error
	// letGo is set while the target is down and retains the log no more.
	letGo bool
	// alarmedAt is when the user was last told that it cannot.
	alarmedAt time.Time
}

// tend does a round's work on the target: it claims it, inspects its tables, and saves its record.
func (b *branch) tend(c *catalog) {
	p := b.p
	ctx, cancel := context.WithCancelCause(p.ctx)
	p.jobs.Go(func() { b.probe(ctx, cancel) })
	err := b.tendOnce(ctx, c)
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	cancel(nil)
	p.mu.Lock()
	defer p.mu.Unlock()
	b.busy = false
	_, refused := errors.AsType[refusal](err)
	switch {
	case err == nil:
		b.setback, b.confirmed = setback{}, true
	case p.ctx.Err() != nil:
	case refused && isPassing(err) && b.setback.note(p.cfg.Retries):
		b.setback.since = time.Now() // the target is not what is stuck
		logFault(b.log, slog.LevelWarn, "the source failed; trying again", err)
	case refused, errors.Is(err, errSuperseded):
		p.fail(err)
	case isPassing(err) && b.setback.note(p.cfg.Retries):
		logFault(b.log, slog.LevelWarn, "the target failed; trying again", err)
	default:
		b.track(c) // so that the report shows its tables, even if it has never answered
		if b.dead = err; len(p.branches) > 1 {
			b.dead = fmt.Errorf("%s: %w", b.Address, err)
			logFault(b.log, slog.LevelError, "target stopped", err)
		}
		p.nudge()
	}
}

var errNoAnswer = fmt.Errorf("the target has not answered for %s", noAnswer)

// probe tells a target that is slow from one that hangs, and ends all calls of the
// latter: a load or a reader that it shares with other targets may be waiting for one.
func (b *branch) probe(ctx context.Context, cancel context.CancelCauseFunc) {
	for sleep(ctx, slowTarget) {
		timer := time.AfterFunc(noAnswer, func() {
			b.p.mu.Lock()
			defer b.p.mu.Unlock()
			b.hangUp(errNoAnswer)
			cancel(errNoAnswer)
		})
		_, _ = b.Target.Record(ctx) // even an error is an answer
		timer.Stop()
	}
}

// calls returns the context for calls that write.
func (b *branch) calls() context.Context {
	b.p.mu.Lock()
	defer b.p.mu.Unlock()
	return b.online
}

// up reports whether the target was ours, and answered, when it was last tended.
func (b *branch) up() bool {
	return b.epoch != 0 && b.dead == nil && b.setback.failures == 0
}

func (b *branch) tendOnce(ctx context.Context, c *catalog) error {
	if b.epoch == 0 {
		if err := b.claim(ctx, c); err != nil {
			return err
		}
	} else if err := b.save(ctx, false); err != nil {
		return err
	}
	b.p.mu.Lock()
	if b.letGo = false; b.online.Err() != nil {
		b.online, b.hangUp = context.WithCancelCause(b.p.lasting)
	}
	b.track(c)
	var due, watched []*lane
	for _, l := range b.sortedLanes() {
		if l.phase == released && !l.retryAt.After(time.Now()) {
			due = append(due, l)
		} else if l.state == Streaming {
			watched = append(watched, l)
		}
	}
	b.p.mu.Unlock()
	b.inspect(ctx, due)
	b.watch(ctx, watched)
	return nil
}

// track gives each table in the catalog a lane, and notes those that have left it.
func (b *branch) track(c *catalog) {
	for name, table := range c.tables {
		l := b.lanes[name]
		if l == nil {
			l = &lane{branch: b, name: name, state: Pending, view: view{table: table}}
			if b.record.Serial > 0 {
				l.reload = "it is new in the source, or newly selected"
			}
			b.lanes[name] = l
		}
		if l.state == Dropped {
			l.phase, l.state = released, Pending
		}
		if l.phase == released && l.state == Loaded && table.Capture != l.table.Capture {
			l.retryAt = time.Now() // it can stream now, and need not wait for its next reload
		}
	}
	for name, l := range b.lanes {
		if _, ok := c.tables[name]; !ok && (l.phase == released || l.phase == resting) && l.state != Dropped && l.seen.Before(c.readAt) {
			l.phase, l.state, l.err = resting, Dropped, nil
			b.log.Warn("the table is gone from the source; its copy stays", l.attr())
		}
	}
}

// inspectAll reads many tables, a few at a time.
func (b *branch) inspectAll(ctx context.Context, lanes []*lane) ([]connector.Copy, []error) {
	copies, errs := make([]connector.Copy, len(lanes)), make([]error, len(lanes))
	var group errgroup.Group
	group.SetLimit(8)
	for i, l := range lanes {
		group.Go(func() error {
			copies[i], errs[i] = b.Target.Inspect(ctx, l.name)
			return nil
		})
	}
	_ = group.Wait()
	return copies, errs
}

// inspect reads what the target holds of released lanes.
func (b *branch) inspect(ctx context.Context, lanes []*lane) {
	copies, errs := b.inspectAll(ctx, lanes)
	b.p.mu.Lock()
	defer b.p.mu.Unlock()
	passing := slices.IndexFunc(errs, isPassing)
	if passing >= 0 && b.Target.Together() {
		b.p.releaseLocked(errs[passing], lanes...)
		return
	}
	for i, l := range lanes {
		if errs[i] != nil {
			b.p.releaseLocked(ofTarget(errs[i]), l)
			continue
		}
		l.observe(copies[i])
		l.phase, l.letGo = inspected, false
	}
}

// watch notices a streaming table that someone has changed in the target, even if it is idle.
func (b *branch) watch(ctx context.Context, lanes []*lane) {
	b.p.mu.Lock()
	commits := make([]int64, len(lanes))
	for i, l := range lanes {
		commits[i] = l.version.Commits
	}
	b.p.mu.Unlock()
	copies, errs := b.inspectAll(ctx, lanes)
	b.p.mu.Lock()
	defer b.p.mu.Unlock()
	var suspects []*lane
	for i, l := range lanes {
		switch c := copies[i]; {
		case l.resyncing():
			suspects = append(suspects, l)
		case isPassing(errs[i]):
		case errs[i] != nil, c.Damage != "", c.Checkpoint == nil, c.Checkpoint.Commits < commits[i]:
			suspects = append(suspects, l)
		default:
			l.copy.Rows, l.copy.Mapped = c.Rows, c.Mapped
		}
	}
	b.p.recheck(suspects, func(r *reader, s *seat) { r.unseat(s, errLookAgain) })
}

func (b *branch) sortedLanes() []*lane {
	return slices.SortedFunc(maps.Values(b.lanes), func(x, y *lane) int {
		return cmp.Or(cmp.Compare(x.name.Schema, y.name.Schema), cmp.Compare(x.name.Table, y.name.Table))
	})
}

// park gives the lanes the states in which the run leaves them.
func (b *branch) park() {
	b.p.mu.Lock()
	defer b.p.mu.Unlock()
	for _, l := range b.lanes {
		if l.phase != resting && l.state != Loaded {
			if l.state = Pending; l.reload == "" && !l.position.IsZero() {
				l.state = Paused
			}
		}
	}
}

// close counts the rows, and saves the last record.
func (b *branch) close(ctx context.Context) error {
	b.park()
	b.p.mu.Lock()
	lanes, reachable := b.sortedLanes(), b.up() && !errors.Is(context.Cause(b.p.ctx), errSuperseded)
	b.p.mu.Unlock()
	if !reachable {
		return nil
	}
	copies, errs := b.inspectAll(ctx, lanes)
	b.p.mu.Lock()
	for i, l := range lanes {
		if errs[i] == nil {
			l.copy.Rows, l.copy.Mapped = copies[i].Rows, copies[i].Mapped
		}
	}
	b.p.mu.Unlock()
	err := b.save(ctx, true)
	if isPassing(err) {
		// The tables have their own checkpoints, so this costs only retained log.
		logFault(b.log, slog.LevelWarn, "the pipeline's record was not saved", err)
		return nil
	}
	return err
}
