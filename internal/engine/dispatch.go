package engine

import (
	"context"
	"log/slog"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// dispatch starts a load for the lanes that need one, and sends the others to the log.
func (p *Pipeline) dispatch(ctx context.Context, c *catalog, lanes []*lane) error {
	retained := make(map[change.Name]bool, len(p.retained))
	for _, t := range p.retained {
		retained[t.Name] = true
	}
	groups := map[route][]*lane{}
	for _, l := range lanes {
		route, err := p.decide(ctx, c, l, retained[l.name])
		if change.ClassOf(err) == change.Passing && err != nil {
			return err
		} else if err != nil {
			p.release(err, l)
			continue
		}
		groups[route] = append(groups[route], l)
	}
	if lanes := groups[lookAgain]; len(lanes) > 0 {
		p.release(errLookAgain, lanes...)
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	for route, state := range map[route]State{toLog: CatchingUp, toLoad: Loading, toReload: Loading} {
		lanes := groups[route]
		for _, l := range lanes {
			l.phase, l.state = held, state
		}
		switch {
		case len(lanes) == 0:
		case route == toLog:
			p.spawn(func() { p.follow(lanes) })
		default:
			p.spawn(func() { p.load(lanes, route == toLoad) })
		}
	}
	// With no table to follow, the log must still be read, or it would grow for ever.
	if p.main == nil && p.activeJobs.Load() == 0 && !p.floor.IsZero() && !p.cfg.Once && !p.anyRecovering() {
		p.spawn(func() { p.follow(nil) })
	}
	return nil
}

func (p *Pipeline) anyRecovering() bool {
	for _, b := range p.branches {
		for _, l := range b.lanes {
			if l.state == Recovering && b.dead == nil {
				return true
			}
		}
	}
	return false
}

// route is what a lane needs next.
type route uint8

const (
	lookAgain route = iota
	toLog           // follow the log from its position
	toLoad          // load at a cut, then follow the log
	toReload        // load with no cut, and again later
)

func (p *Pipeline) decide(ctx context.Context, c *catalog, l *lane, retained bool) (route, error) {
	table, ok := c.tables[l.name]
	reloaded := table.Capture == connector.ByReload || p.cfg.Load == Initial
	if !ok || !reloaded && !retained {
		return lookAgain, nil
	}
	if table.Fault != nil {
		return 0, table.Fault
	}
	schema, err := l.shape(table.Schema)
	if err != nil {
		return 0, err
	}
	p.mu.Lock()
	first := l.schema == nil
	l.table, l.seen, l.schema = table, c.readAt, schema
	checkpoint, floor := l.copy.Checkpoint, p.floor
	p.mu.Unlock()
	if first {
		l.announce()
	}
	if reloaded {
		return toReload, nil
	}

	reason := l.reload
	switch {
	case reason != "":
	case l.copy.Damage != "":
		reason = l.copy.Damage
	case l.position.IsZero() && p.cfg.Load == Incremental && (checkpoint == nil || checkpoint.Load == nil && schema.Extends(checkpoint.Schema)):
		p.mu.Lock()
		defer p.mu.Unlock()
		l.position = floor
		return toLog, nil
	case l.position.IsZero():
		return toLoad, nil
	case checkpoint == nil:
		if p.cfg.Load == Incremental && !l.position.Before(floor) {
			return toLog, nil
		}
		return toLoad, nil
	case checkpoint.Partial && p.cfg.Load != Incremental:
		reason = "it holds only the rows that have changed"
	case l.position.Before(floor):
		reason = "the source's log no longer reaches back to the copy, so changes may be missing"
	default:
		if reason, err = p.drift(ctx, checkpoint.Schema, schema); err != nil || reason == "" {
			return toLog, err
		}
	}
	if checkpoint != nil || l.version.Commits > 0 || l.copy.Damage != "" {
		l.branch.log.Warn("reloading", l.attr(), slog.String("reason", reason))
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if l.position = (change.Position{}); l.cut.IsZero() {
		l.reload = reason
	}
	return toLoad, nil
}

// announce tells what is unusual about a table, once in a run.
func (l *lane) announce() {
	for _, notice := range l.table.Notices {
		l.branch.log.Warn(notice, l.attr())
	}
	if l.table.Capture == connector.ByReload && l.branch.p.cfg.Load != Initial {
		attrs := []slog.Attr{l.attr(), slog.String("reason", l.table.Why)}
		if l.table.Fix != "" {
			attrs = append(attrs, slog.String("fix", l.table.Fix))
		}
		l.branch.log.LogAttrs(context.Background(), slog.LevelWarn, "the table cannot stream, and is kept current by reloading", attrs...)
	}
}
