package engine

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// slowTarget is how long one target of several may keep the others waiting.
const slowTarget = 5 * time.Second

// catalog is the source's selected tables, as they were no earlier than readAt.
type catalog struct {
	list   []connector.Table
	tables map[change.Name]connector.Table
	readAt time.Time
}

func discover(ctx context.Context, source connector.Source, want func(change.Name) bool) (*catalog, error) {
	c := &catalog{readAt: time.Now(), tables: map[change.Name]connector.Table{}}
	var err error
	c.list, err = source.Discover(ctx, want)
	for _, t := range c.list {
		c.tables[t.Name] = t
	}
	return c, err
}

// logged returns the tables whose changes come from the log.
func (c *catalog) logged() []connector.Table {
	return slices.DeleteFunc(slices.Clone(c.list), func(t connector.Table) bool { return t.Capture == connector.ByReload })
}

// round compares the source, the targets and the lanes, and starts what is needed.
func (p *Pipeline) round(ctx context.Context) error {
	p.mu.Lock()
	if p.main == nil { // no open connection vouches for the server
		p.recognised = change.Position{}
	}
	p.mu.Unlock()
	c, err := discover(ctx, p.cfg.Source, p.cfg.Rules.Selects)
	if err != nil {
		return err
	}
	p.tendBranches(ctx, c)

	lanes, latest, claimed := p.inspectedLanes()
	if !claimed || ctx.Err() != nil {
		return nil
	}
	if len(lanes) > 0 || p.needsRetain(c) {
		if c, err = p.prepareSource(ctx, c, latest); err != nil {
			return err
		}
	}
	if err := p.dispatch(ctx, c, lanes); err != nil {
		return err
	}
	p.watchDrift(c)
	if err := p.acknowledge(ctx); err != nil {
		return err
	}
	return p.measureBacklog(ctx)
}

func (p *Pipeline) tendBranches(ctx context.Context, c *catalog) {
	var tending sync.WaitGroup
	p.mu.Lock()
	for _, b := range p.branches {
		if b.dead == nil && !b.busy && !b.setback.retryAt.After(time.Now()) {
			b.busy = true
			tending.Add(1)
			p.jobs.Go(func() {
				defer tending.Done()
				b.tend(ctx, c)
			})
		}
	}
	p.mu.Unlock()
	done := make(chan struct{})
	p.jobs.Go(func() {
		tending.Wait()
		close(done)
	})
	var patience <-chan time.Time
	if len(p.branches) > 1 {
		patience = time.After(slowTarget)
	}
	select {
	case <-done:
	case <-patience:
	}
}

// inspectedLanes returns the lanes that wait for a decision, the latest position
// in any target, and whether any target is ours to write.
func (p *Pipeline) inspectedLanes() (lanes []*lane, latest change.Position, claimed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, b := range p.branches {
		claimed = claimed || b.epoch != 0 && b.dead == nil
		latest = change.Later(latest, b.record.Position)
		for _, l := range b.sortedLanes() {
			latest = change.Later(latest, change.Later(l.position, l.cut))
			if l.phase == inspected {
				lanes = append(lanes, l)
			}
		}
	}
	return lanes, latest, claimed
}

// recognise makes sure that the source is the server, with the history, that the targets have copied.
func (p *Pipeline) recognise(ctx context.Context, latest change.Position) error {
	p.mu.Lock()
	known := !change.Later(p.recognised, p.reachedOnline()).Before(latest)
	p.mu.Unlock()
	if known {
		return nil
	}
	if err := p.cfg.Source.Recognise(ctx, latest); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.recognised = change.Later(p.recognised, latest)
	return nil
}

// reachedOnline returns what the main reader's connection, if it is open, has itself seen.
func (p *Pipeline) reachedOnline() change.Position {
	if p.main == nil {
		return change.Position{}
	}
	return p.reached
}

func (p *Pipeline) needsRetain(c *catalog) bool {
	return p.cfg.Load != Initial && !slices.EqualFunc(c.logged(), p.retained, func(a, b connector.Table) bool { return a.Equal(b.Schema) })
}

// prepareSource has the log retained before any row is read, and returns the catalog as it is after that.
func (p *Pipeline) prepareSource(ctx context.Context, c *catalog, latest change.Position) (*catalog, error) {
	if err := p.recognise(ctx, latest); err != nil {
		return nil, err
	}
	logged := c.logged()
	if p.cfg.Load == Initial || len(logged) == 0 && latest.IsZero() && p.floor.IsZero() {
		return c, nil
	}
	earliest, err := p.cfg.Source.Retain(ctx, logged)
	if err != nil {
		return nil, err
	}
	head := p.head
	if p.cfg.Once && head.IsZero() {
		if head, err = p.cfg.Source.Head(ctx); err != nil {
			return nil, err
		}
	}
	p.mu.Lock()
	p.floor, p.head = change.Later(p.floor, earliest), head
	p.mu.Unlock()
	after, err := discover(ctx, p.cfg.Source, p.cfg.Rules.Selects)
	if err != nil {
		return nil, err
	}
	// A table that has changed since the first look is retained by the next round.
	p.retained = slices.DeleteFunc(after.logged(), func(t connector.Table) bool {
		before, ok := c.tables[t.Name]
		return !ok || before.Capture != t.Capture || before.ID != t.ID || !before.SameShape(t.Schema)
	})
	return after, nil
}
