package engine

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

const (
	// pollEvery is the least time between looks at the catalog and the targets.
	// It grows so that looking takes no more than 1/pollShare of the time.
	pollEvery = 2 * time.Second
	pollShare = 100
	// stopWait is how long a stop waits for the source's transaction to end,
	// and stopLimit how long for a target's commit.
	stopWait  = 3 * time.Second
	stopLimit = 30 * time.Second
)

// Pipeline is one run of a pipeline.
//
// Each table in each target is a lane. A lane is held by one goroutine at a
// time: a load, or a reader of the log. Whatever goes wrong, the holder
// releases it, and the next round recovers it from what the target holds. A
// start after a crash is the same path.
type Pipeline struct {
	cfg      Config
	id       string
	branches []*branch
	wake     chan struct{}
	workers  chan struct{}

	// ctx ends when the run stops. The main reader and commits go on a little longer, under lasting.
	ctx, lasting context.Context
	fail         context.CancelCauseFunc
	jobs         sync.WaitGroup
	readers      sync.WaitGroup

	// These belong to the goroutine that runs the rounds.
	retained       map[change.Name]*change.Schema
	unacknowledged change.Position
	setback        setback

	// mu guards the fields below, and those of lanes and branches.
	mu   sync.Mutex
	main *reader
	// unread counts the failures of a main reader that had no lane to count them.
	unread setback
	// floor is the earliest position that the source is sure to have, and reached a recent one of the main reader.
	floor, reached change.Position
	// head is where a run with Once ends.
	head change.Position
	// recognised is the position that the source last answered for.
	recognised change.Position
	backlog    connector.Backlog
}

// New returns a pipeline that has not started.
func New(cfg Config) *Pipeline {
	cfg.Once = cfg.Once || cfg.Load == Initial
	p := &Pipeline{cfg: cfg, id: rand.Text(), wake: make(chan struct{}, 1), workers: make(chan struct{}, cfg.Workers)}
	for _, d := range cfg.Targets {
		b := &branch{Destination: d, p: p, lanes: map[change.Name]*lane{}, log: cfg.Log}
		if len(cfg.Targets) > 1 {
			b.log = cfg.Log.With(slog.String("target", d.Address))
		}
		p.branches = append(p.branches, b)
	}
	return p
}

// Run copies until ctx ends or, with Once, until it has caught up. Tables that
// stop are in the report; the error is for what stops the whole pipeline.
func (p *Pipeline) Run(ctx context.Context) error {
	var abort context.CancelFunc
	p.lasting, abort = context.WithCancel(context.WithoutCancel(ctx))
	defer abort()
	p.ctx, p.fail = context.WithCancelCause(ctx)
	for _, b := range p.branches {
		b.online, b.hangUp = context.WithCancelCause(p.lasting)
	}

	// The quickest of the last rounds is the cost of looking. The others also set up, or waited.
	var took [3]time.Duration
	for i := 0; p.ctx.Err() == nil && (p.setback.failures > 0 || !p.finished()); i++ {
		started := time.Now()
		wait := p.retryOrStop(p.round(p.ctx))
		if took[i%len(took)] = time.Since(started); wait == 0 {
			wait = min(p.nextDue(), max(pollEvery, min(pollShare*slices.Min(took[:]), time.Minute)))
		}
		p.awaitRound(wait)
	}
	err := context.Cause(p.ctx)
	if ctx.Err() != nil && errors.Is(err, context.Cause(ctx)) {
		err = nil
	}
	defer time.AfterFunc(stopLimit, abort).Stop()
	p.fail(nil)
	if stopErr := p.stop(); err == nil {
		err = stopErr
	}
	return err
}

// retryOrStop returns how long to wait after a failed round, or 0 after a good one.
func (p *Pipeline) retryOrStop(err error) time.Duration {
	switch {
	case err == nil:
		p.setback = setback{}
	case p.ctx.Err() != nil:
	case change.ClassOf(err) == change.Passing && p.setback.note(p.cfg.Retries):
		logFault(p.cfg.Log, slog.LevelWarn, "the source failed; trying again", err)
		return time.Until(p.setback.retryAt)
	default:
		p.fail(err)
	}
	return 0
}

func (p *Pipeline) awaitRound(d time.Duration) {
	timer := time.NewTimer(d)
	defer timer.Stop()
	wake := p.wake
	if p.setback.failures > 0 {
		wake = nil
	}
	select {
	case <-timer.C:
	case <-wake:
	case <-p.ctx.Done():
	}
}

// nudge starts the next round now.
func (p *Pipeline) nudge() {
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

// nextDue returns the time until a lane or a target is to be tried.
func (p *Pipeline) nextDue() time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	next := time.Hour
	if p.logIsUnread() && p.unread.retryAt.After(time.Now()) {
		next = time.Until(p.unread.retryAt)
	}
	for _, b := range p.branches {
		if b.dead != nil || b.busy {
			continue
		}
		if b.setback.failures > 0 {
			next = min(next, time.Until(b.setback.retryAt))
			continue
		}
		for _, l := range b.lanes {
			if l.phase == released {
				next = min(next, time.Until(l.retryAt))
			}
		}
	}
	return max(next, time.Millisecond)
}

// finished reports whether a run with Once has caught up, or nothing is left that can run.
func (p *Pipeline) finished() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	var live, stopped int
	var dead []error
	for _, b := range p.branches {
		if b.dead != nil {
			dead = append(dead, b.dead)
			continue
		}
		if b.epoch == 0 || b.setback.failures > 0 {
			return false
		}
		for _, l := range b.lanes {
			switch {
			case l.state == Stopped:
				stopped++
			case l.state == Dropped:
			case !p.cfg.Once, l.phase != resting && (l.state != Streaming || l.position.Before(p.head)):
				live++
			}
		}
	}
	if live > 0 || !p.cfg.Once && stopped == 0 && len(dead) == 0 {
		return false
	}
	if p.cfg.Once && len(dead) == 0 && !p.logIsNeeded() && p.reached.Before(p.head) {
		return false // or no run would ever free the log
	}
	if len(dead) > 0 {
		p.fail(errors.Join(dead...))
	} else if !p.cfg.Once {
		p.fail(change.Faultf(change.StopJob, "every table has stopped"))
	}
	return true
}

// stop commits what has been read, saves the records, and tells the source.
func (p *Pipeline) stop() error {
	p.jobs.Wait()
	p.mu.Lock()
	main := p.main
	p.mu.Unlock()
	endStream := func() {}
	if main != nil {
		ctx, cancel := context.WithTimeout(p.lasting, stopWait)
		defer cancel()
		if resume, ok := main.pause(ctx); ok {
			// The stream stays open, so that it can carry the acknowledgement.
			main.drain()
			endStream = func() { main.cancel(); resume() }
		} else {
			main.cancel()
			<-main.done
		}
	}
	var closing sync.WaitGroup
	errs := make([]error, len(p.branches))
	for i, b := range p.branches {
		closing.Go(func() { errs[i] = b.close(p.lasting) })
	}
	closing.Wait()
	if ackErr := p.acknowledge(p.lasting); ackErr != nil {
		logFault(p.cfg.Log, slog.LevelWarn, "the source keeps its log until the next run", ackErr)
	}
	endStream()
	p.readers.Wait()
	for _, b := range p.branches {
		b.park() // a slow target may have released its lanes only now
	}
	ctx, cancel := context.WithTimeout(p.lasting, stopWait)
	defer cancel()
	_ = p.measureBacklog(ctx) // the last measure stands
	return errors.Join(errs...)
}
