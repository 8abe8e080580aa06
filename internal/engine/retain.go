package engine

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// latest returns the furthest position that the run knows of. It needs p.mu.
func (p *Pipeline) latest() change.Position {
	latest := p.reached
	for _, b := range p.branches {
		latest = change.Later(latest, b.record.Position)
		for _, l := range b.lanes {
			latest = change.Later(latest, l.need())
		}
	}
	return latest
}

// recognise makes sure that the source is the server, with the history, that a position came from.
func (p *Pipeline) recognise(ctx context.Context, position change.Position) error {
	p.mu.Lock()
	known := position.IsZero() || position == p.recognised
	p.mu.Unlock()
	if known {
		return nil
	}
	if err := p.cfg.Source.Recognise(ctx, position); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.recognised = position
	return nil
}

// isRetained reports whether the log was last set up for a table as it is now.
func (p *Pipeline) isRetained(t connector.Table) bool {
	s := p.retained[t.Name]
	return s != nil && s.Equal(t.Schema)
}

func (p *Pipeline) needsRetain(c *catalog) bool {
	logged := c.logged()
	return p.cfg.Load != Initial &&
		(len(logged) != len(p.retained) || slices.ContainsFunc(logged, func(t connector.Table) bool { return !p.isRetained(t) }))
}

// prepareSource has the log retained before any row is read, and returns the catalog as it is after that.
func (p *Pipeline) prepareSource(ctx context.Context, c *catalog) (*catalog, error) {
	p.mu.Lock()
	latest, vouched := p.latest(), p.main != nil
	p.mu.Unlock()
	if !vouched {
		if err := p.recognise(ctx, latest); err != nil {
			return nil, err
		}
	}
	if p.cfg.Load == Initial || len(c.logged()) == 0 && latest.IsZero() && p.floor.IsZero() {
		return c, nil
	}
	// Retaining may change stamps. Only a second time tells that from another's change.
	c, err := p.retain(ctx, c)
	if err == nil && p.needsRetain(c) {
		c, err = p.retain(ctx, c)
	}
	return c, err
}

func (p *Pipeline) retain(ctx context.Context, c *catalog) (*catalog, error) {
	logged := c.logged()
	p.retained = nil // a failure may leave it half done
	earliest, err := p.cfg.Source.Retain(ctx, logged)
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	p.floor = change.Later(p.floor, earliest)
	needsHead := p.cfg.Once && p.head.IsZero()
	p.mu.Unlock()
	if needsHead {
		head, err := p.cfg.Source.Head(ctx)
		if err != nil {
			return nil, err
		}
		p.mu.Lock()
		p.head = head
		p.mu.Unlock()
	}
	p.retained = make(map[change.Name]*change.Schema, len(logged))
	for _, t := range logged {
		p.retained[t.Name] = t.Schema
	}
	return discover(ctx, p.cfg.Source, p.cfg.Rules.Selects)
}

// logIsNeeded reports whether any lane retains the log. It needs p.mu.
func (p *Pipeline) logIsNeeded() bool {
	return p.anyLane(func(l *lane) bool { return l.retains() && !l.branch.letGo })
}

// logIsUnread reports whether there is a log that no lane will read, and that would grow for ever. It needs p.mu.
func (p *Pipeline) logIsUnread() bool {
	return p.cfg.Load != Initial && p.main == nil && !p.logIsNeeded() && (!p.floor.IsZero() || !p.latest().IsZero())
}

func (p *Pipeline) anyLane(is func(*lane) bool) bool {
	for _, b := range p.branches {
		for _, l := range b.lanes {
			if is(l) {
				return true
			}
		}
	}
	return false
}

// acknowledge tells the source what is durable in every target.
func (p *Pipeline) acknowledge(ctx context.Context) error {
	p.mu.Lock()
	var durable change.Position
	for _, b := range p.branches {
		if !b.letGo {
			durable = change.Earlier(durable, change.Later(b.record.Position, p.floor))
		}
	}
	// Until Retain has set the floor, the source has not been checked.
	if !p.floor.IsZero() && p.floor.Before(durable) {
		p.floor, p.unacknowledged = durable, durable
	}
	p.mu.Unlock()
	if p.unacknowledged.IsZero() {
		return nil
	}
	err := p.cfg.Source.Acknowledge(ctx, p.unacknowledged)
	if err == nil {
		p.unacknowledged = change.Position{}
	}
	return err
}

// measureBacklog also makes what cannot advance let go of a log that has outgrown its budget.
func (p *Pipeline) measureBacklog(ctx context.Context) error {
	p.mu.Lock()
	position := change.Later(p.floor, p.reached)
	p.mu.Unlock()
	backlog, err := p.cfg.Source.Backlog(ctx, position)
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.backlog = backlog; backlog.Bytes <= p.cfg.HoldLog || p.floor.IsZero() || p.ctx.Err() != nil {
		return nil
	}
	flowing := p.anyLane(func(l *lane) bool { return l.state == Streaming })
	for _, b := range p.branches {
		if b.dead != nil || b.setback.stuck() {
			if !b.letGo && !p.floor.Before(b.record.Position) && slices.ContainsFunc(p.branches, (*branch).up) {
				b.letGo = b.mayLetGo(p.tableNames())
			}
			continue
		}
		for _, l := range b.lanes {
			stuck := l.state == Stopped || l.stuck() && flowing
			if stuck && l.retains() && !p.floor.Before(l.need()) {
				l.letGo = b.mayLetGo([]change.Name{l.name}, l.attr())
			}
		}
	}
	return nil
}

// mayLetGo reports whether a reload can make up for the log, and tells the user either way.
func (b *branch) mayLetGo(tables []change.Name, attrs ...slog.Attr) bool {
	const outgrown = "the retained log has outgrown hold_log"
	if journal, ok := b.Target.(connector.Journal); ok && slices.ContainsFunc(tables, journal.KeepsPast) {
		if time.Since(b.alarmedAt) > time.Minute {
			b.alarmedAt = time.Now()
			b.log.LogAttrs(b.p.ctx, slog.LevelError, outgrown+", and goes on growing, because this copy keeps the past",
				append(attrs, slog.String("fix", "mend what stopped it, resync it, or take it out of the pipeline"))...)
		}
		return false
	}
	b.log.LogAttrs(b.p.ctx, slog.LevelWarn, outgrown+"; letting go of it, which will cost a reload", attrs...)
	return true
}

// tableNames returns the tables of all targets, since one that has never answered has no lanes.
func (p *Pipeline) tableNames() (names []change.Name) {
	for _, b := range p.branches {
		names = slices.AppendSeq(names, maps.Keys(b.lanes))
	}
	return names
}
