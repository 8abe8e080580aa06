package engine

import (
	"cmp"
	"context"
	"log/slog"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// dispatch starts a load for the lanes that need one, and sends the others to the log.
func (p *Pipeline) dispatch(ctx context.Context, c *catalog, lanes []*lane) error {
	groups := map[route][]*lane{}
	for _, l := range lanes {
		route, err := p.decide(ctx, c, l)
		if isPassing(err) {
			return err
		} else if err != nil {
			p.release(err, l)
			continue
		}
		groups[route] = append(groups[route], l)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.releaseLocked(errLookAgain, groups[lookAgain]...)
	start := func(lanes []*lane, state State, job func([]*lane)) {
		for _, l := range lanes {
			l.phase, l.state = held, state
		}
		if len(lanes) > 0 {
			p.jobs.Go(func() { job(lanes) })
		}
	}
	start(groups[toLog], CatchingUp, p.follow)
	start(groups[toLoad], Loading, func(lanes []*lane) { p.load(lanes, true) })
	start(groups[toReload], Loading, func(lanes []*lane) { p.load(lanes, false) })
	return nil
}

// route is what a lane needs next.
type route uint8

const (
	lookAgain route = iota
	toLog           // follow the log from its position
	toLoad          // load at a cut, then follow the log
	toReload        // load with no cut, and again later
)

func (p *Pipeline) decide(ctx context.Context, c *catalog, l *lane) (route, error) {
	table, ok := c.tables[l.name]
	reloaded := table.Capture == connector.ByReload || p.cfg.Load == Initial
	if !ok || !reloaded && !p.isRetained(table) {
		return lookAgain, nil
	}
	if table.Fault != nil {
		return 0, table.Fault
	}
	schema, err := l.branch.shape(table.Schema, l.text)
	if err != nil {
		return 0, err
	}
	p.mu.Lock()
	first, resyncing := l.schema == nil || l.table.Capture != table.Capture, l.resyncing()
	l.view = view{table: table, seen: c.readAt, schema: schema}
	checkpoint, floor, begun := l.copy.Checkpoint, p.floor, !l.branch.record.Position.IsZero()
	p.mu.Unlock()
	if first {
		l.announce()
	}
	if reloaded && !resyncing && l.keepsPast() && checkpoint != nil && !checkpoint.Position.IsZero() {
		return 0, l.needsResync(cmp.Or(table.Why, "it is to be loaded, and not to follow the log"))
	} else if reloaded && !resyncing && l.keepsPast() && (l.reload == restoredReason || l.copy.Damage != "") {
		return 0, l.needsResync(cmp.Or(l.copy.Damage, l.reload))
	} else if reloaded {
		return toReload, nil
	}

	reason := l.reload
	switch {
	case resyncing:
		reason = resyncReason
	case reason != "":
	case l.copy.Damage != "":
		reason = l.copy.Damage
	case !l.position.IsZero() && l.position.Before(floor):
		reason = "the source's log no longer reaches back to the copy, so changes may be missing"
	case p.cfg.Load == Incremental && (checkpoint == nil || l.loadedEarlier() && (!begun || !l.position.IsZero())):
		return toLog, p.startPartial(ctx, l, begun)
	case l.position.IsZero(), checkpoint == nil:
		return toLoad, nil
	case checkpoint.Partial && p.cfg.Load != Incremental:
		reason = "it holds only the rows that have changed"
	default:
		if reason, err = p.drift(ctx, checkpoint.Schema, schema); err != nil || reason == "" {
			return toLog, err
		}
	}
	if checkpoint != nil || l.commits > 0 || l.copy.Damage != "" {
		if l.keepsPast() && !resyncing {
			return 0, l.needsResync(reason)
		}
		l.branch.log.Warn("reloading", l.attr(), slog.String("reason", reason))
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if l.position = (change.Position{}); l.cut.IsZero() {
		l.reload = reason
	}
	return toLoad, nil
}

// needsResync is the fault of a copy that keeps the past, where a mirror would reload.
func (l *lane) needsResync(reason string) error {
	return change.Faultf(change.StopTable, "the copy needs a reload, which cannot bring back the changes in between: %s", reason).
		WithFix("to go on from the source's present rows, run `tailrace resync` on the pipeline with --table %s", l.name)
}

// loadedEarlier reports whether a copy is the result of `load: initial`, which the
// log is to carry on from. One that was kept by reloading has to stay exact instead.
func (l *lane) loadedEarlier() bool {
	c := l.copy.Checkpoint
	return c.Position.IsZero() && c.Load == nil && c.Digest.Rows == 0 && l.copy.Rows > 0 &&
		c.Schema.ID == l.schema.ID && l.schema.Extends(c.Schema)
}

// startPartial gives a lane that is not to be loaded its first position: where the
// log starts, or its end if the pipeline has begun without this table.
func (p *Pipeline) startPartial(ctx context.Context, l *lane, begun bool) (err error) {
	var start change.Position
	if begun && l.position.IsZero() {
		if start, err = p.cfg.Source.Head(ctx); err != nil {
			return err
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	l.position = change.Later(l.position, change.Later(start, p.floor))
	return nil
}

// announce tells what is unusual about a table, once in a run and whenever its capture changes.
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
