package engine

import (
	"errors"
	"log/slog"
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
	p.startMain(lanes)
	return p.main, true
}

// startMain needs p.mu.
func (p *Pipeline) startMain(lanes []*lane) {
	lanes, from := p.startOf(lanes)
	r, head := p.newReader(p.lasting, from), p.head
	r.atBoundary = func(idle bool) error {
		if idle {
			p.mu.Lock()
			p.reached = r.through
			p.mu.Unlock()
		}
		return r.serve(head)
	}
	p.main, p.reached = r, change.Position{}
	p.readers.Go(func() {
		defer close(r.done)
		for _, l := range lanes {
			r.seat(l)
		}
		kept, err := r.run(false)
		p.mu.Lock()
		defer p.mu.Unlock()
		p.main, p.recognised, kept = nil, change.Position{}, append(kept, r.rewind...)
		switch {
		case errors.Is(err, errRewind) && p.ctx.Err() == nil:
			p.startMain(kept)
		case p.ctx.Err() != nil:
		case len(kept) == 0 && change.ClassOf(err) == change.Passing:
			logFault(p.cfg.Log, slog.LevelWarn, "reading the log failed; trying again", err)
		default:
			p.releaseLocked(err, kept...)
		}
	})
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
func (r *reader) seatCurrent(lanes []*lane) (behind []*lane) {
	for _, l := range lanes {
		if l.position.Before(r.through) {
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
	side := p.newReader(p.ctx, from)
	var resume func()
	goal, lap := *main.passed.Load(), time.Now()
	side.atBoundary = func(idle bool) error {
		if resume == nil && !side.through.Before(goal) {
			if !idle && time.Since(lap) > time.Second {
				goal, lap = *main.passed.Load(), time.Now()
				return nil
			}
			side.drain()
			var ok bool
			if resume, ok = main.pause(p.ctx); !ok {
				return errCaughtUp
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
	lanes, err := side.run(true)
	if resume != nil {
		defer resume()
		if errors.Is(err, errCaughtUp) {
			return main.seatCurrent(lanes)
		}
	}
	switch {
	case errors.Is(err, errCaughtUp):
		return lanes
	case errors.Is(err, connector.ErrNoSideStream):
		return p.rewind(main, lanes)
	default:
		p.release(err, lanes...)
		return nil
	}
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
