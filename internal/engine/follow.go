package engine

import (
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// follow brings lanes into the main reader, which it starts if there is none.
// Those that are behind it first catch up on a side stream, so that the others
// need not wait. This is the one path for a table that has just loaded, a table
// that failed, and a target that was down.
func (p *Pipeline) follow(lanes []*lane) {
	for p.ctx.Err() == nil {
		main, started := p.mainReader(lanes)
		if started {
			return
		}
		resume, ok := main.pause(p.ctx)
		if !ok {
			select {
			case <-main.done:
			case <-p.ctx.Done():
			}
			continue
		}
		lanes = main.seatCurrent(lanes)
		resume()
		if len(lanes) == 0 {
			return
		}
		if lanes = p.catchUp(main, lanes); len(lanes) == 0 {
			return
		}
	}
	p.release(p.ctx.Err(), lanes...)
}

// mainReader returns the main reader. If there is none, it starts one with the lanes.
func (p *Pipeline) mainReader(lanes []*lane) (r *reader, started bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.main != nil {
		return p.main, false
	}
	p.startMain(lanes, change.Position{})
	return p.main, true
}

// startMain starts the main reader, which has been as far as replay before. It needs p.mu.
func (p *Pipeline) startMain(lanes []*lane, replay change.Position) {
	lanes, from := p.startOf(lanes)
	r, latest := p.newReader(p.lasting, from, p.cfg.Memory), p.latest()
	var toldAt time.Time
	r.atBoundary = func(idle bool) error {
		if idle || r.atHead() || time.Since(toldAt) > 100*time.Millisecond {
			p.noteReached(r)
			toldAt = time.Now()
		}
		return r.serve()
	}
	p.main, p.reached, r.head, r.replay = r, change.Position{}, p.head, replay
	p.readers.Go(func() {
		defer close(r.done)
		for _, l := range lanes {
			r.seat(l)
		}
		err := p.recognise(r.ctx, latest)
		if err == nil {
			err = p.cfg.Source.Stream(r.ctx, from, false, r)
		}
		p.mainEnded(r, err)
	})
}

func (p *Pipeline) noteReached(r *reader) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.reached.Before(r.through) && r.atHead() {
		p.nudge()
	}
	if p.reached = r.through; p.unread.old() {
		p.unread = setback{}
	}
}

func (p *Pipeline) mainEnded(r *reader, err error) {
	kept := append(r.end(), r.rewind...)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.main, p.recognised = nil, change.Position{}
	switch class := change.ClassOf(err); {
	case p.ctx.Err() != nil:
	case errors.Is(err, errRewind):
		p.startMain(kept, change.Later(r.replay, r.through))
	case len(kept) > 0:
		r.releaseAfter(err, kept)
	case (class == change.Passing || class == change.Reload) && p.unread.note(p.cfg.Retries):
		logFault(p.cfg.Log, slog.LevelWarn, "reading the log failed; trying again", err)
		p.nudge()
	default:
		p.fail(err)
	}
}

// startOf returns the lanes that the log can still serve, and where a stream for them starts. It needs p.mu.
func (p *Pipeline) startOf(lanes []*lane) (served []*lane, from change.Position) {
	for _, l := range lanes {
		if l.position.Before(p.floor) {
			p.releaseLocked(errLookAgain, l)
		} else {
			served, from = append(served, l), change.Earlier(from, l.position)
		}
	}
	return served, change.Later(from, p.floor)
}

// seatCurrent seats the lanes that are not behind a paused reader, and returns the others.
// Where tables commit together they stay together, since an idle one may only seem to be behind.
func (r *reader) seatCurrent(lanes []*lane) (behind []*lane) {
	late := map[*branch]bool{}
	for _, l := range lanes {
		late[l.branch] = late[l.branch] || l.position.Before(r.through) && l.branch.Target.Together()
	}
	for _, l := range lanes {
		if l.position.Before(r.through) || late[l.branch] {
			behind = append(behind, l)
		} else {
			r.seat(l)
		}
	}
	return behind
}

var errCaughtUp = errors.New("the side stream has caught up")

// catchUp reads the log for lanes until they can join main, which waits only
// for the last stretch. It returns those that still need a reader.
func (p *Pipeline) catchUp(main *reader, lanes []*lane) []*lane {
	p.mu.Lock()
	lanes, from := p.startOf(lanes)
	p.mu.Unlock()
	if len(lanes) == 0 {
		return nil
	}
	// There may be several side readers, and the main one has most of the budget.
	side := p.newReader(p.ctx, from, p.cfg.Memory/4)
	var resume func()
	goal, lap := p.lastReached(), time.Now()
	side.atBoundary = func(idle bool) error {
		if side.empty() {
			return errCaughtUp
		}
		if resume == nil && !side.through.Before(goal) {
			if !idle && time.Since(lap) > time.Second {
				goal, lap = p.lastReached(), time.Now()
				return nil
			}
			side.drain()
			var ok bool
			if resume, ok = main.pause(p.ctx); !ok {
				return errCaughtUp
			}
			// An open transaction of main's could hold a lock that the side waits for.
			for _, f := range main.feeds {
				if slices.ContainsFunc(side.feeds, func(s *feed) bool { return s.branch == f.branch }) {
					main.mark(f)
				}
			}
			goal = main.through
		}
		if resume != nil && !side.through.Before(goal) {
			side.drain()
			return errCaughtUp
		}
		return nil
	}
	for _, l := range lanes {
		side.seat(l)
	}
	err := p.cfg.Source.Stream(side.ctx, from, true, side)
	lanes = side.end()
	if resume != nil {
		defer resume()
		if errors.Is(err, errCaughtUp) {
			return main.seatCurrent(lanes)
		}
	}
	switch {
	case errors.Is(err, errCaughtUp), len(lanes) == 0 && isPassing(err):
		return lanes
	case errors.Is(err, connector.ErrNoSideStream):
		return p.rewind(main, lanes)
	default:
		p.mu.Lock()
		defer p.mu.Unlock()
		side.releaseAfter(err, lanes)
		return nil
	}
}

// releaseAfter releases the lanes of a stream that has failed. If that was
// for a gap in the log, those that are ahead may be past it. It needs p.mu.
func (r *reader) releaseAfter(err error, lanes []*lane) {
	var failed, ahead []*lane
	for _, l := range lanes {
		if change.ClassOf(err) == change.Reload && r.through.Before(l.position) {
			ahead = append(ahead, l)
		} else {
			failed = append(failed, l)
		}
	}
	r.p.releaseLocked(err, failed...)
	r.p.releaseLocked(errLookAgain, ahead...)
}

func (p *Pipeline) lastReached() change.Position {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.reached
}

// rewind has main start again from the lanes' position. The others skip what they have.
func (p *Pipeline) rewind(main *reader, lanes []*lane) []*lane {
	resume, ok := main.pause(p.ctx)
	if !ok {
		return lanes
	}
	defer resume()
	main.drain()
	main.rewind = lanes
	return nil
}
