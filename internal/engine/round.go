package engine

import (
	"context"
	"slices"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

const (
	// slowTarget is how long one target of several may keep the others waiting.
	slowTarget = 5 * time.Second
	// noAnswer is how long a target may take to read its record before it counts as hung.
	noAnswer = 20 * time.Second
)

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
	p.tendBranches(c)

	p.mu.Lock()
	lanes, unread := p.inspectedLanes(), p.logIsUnread() && !p.unread.retryAt.After(time.Now())
	var confirmed bool
	for _, b := range p.branches {
		confirmed, b.confirmed = confirmed || b.confirmed, false
	}
	p.mu.Unlock()
	if !confirmed || ctx.Err() != nil {
		// The run may have been superseded, and so changes nothing in the source.
		return p.measureBacklog(ctx)
	}
	if len(lanes) > 0 || unread || p.needsRetain(c) {
		if c, err = p.prepareSource(ctx, c); err != nil {
			return err
		}
	}
	if err := p.dispatch(ctx, c, lanes); err != nil {
		return err
	}
	p.mu.Lock()
	if unread && p.logIsUnread() {
		p.startMain(nil, change.Position{})
	}
	p.watchDrift(c)
	p.mu.Unlock()
	if err := p.acknowledge(ctx); err != nil {
		return err
	}
	return p.measureBacklog(ctx)
}

// tendBranches tends the targets that are due. It goes on without one that is
// slow or has been failing, if there are others, and that one starts a round when it is ready.
func (p *Pipeline) tendBranches(c *catalog) {
	var awaited []chan struct{}
	patience, giveUp := context.WithCancel(context.Background())
	defer giveUp()
	p.mu.Lock()
	others := slices.ContainsFunc(p.branches, (*branch).up)
	for _, b := range p.branches {
		if b.dead != nil || b.busy || b.setback.retryAt.After(time.Now()) {
			continue
		}
		b.busy = true
		done := make(chan struct{})
		if b.setback.failures == 0 || !others {
			awaited = append(awaited, done)
		}
		p.jobs.Go(func() {
			defer close(done)
			b.tend(c)
			p.mu.Lock()
			defer p.mu.Unlock()
			if patience.Err() != nil && (b.setback.failures > 0 || p.cfg.Once || len(p.inspectedLanes()) > 0) {
				p.nudge()
			}
		})
	}
	p.mu.Unlock()
	if len(p.branches) > 1 {
		defer time.AfterFunc(slowTarget, giveUp).Stop()
	}
	for _, done := range awaited {
		select {
		case <-done:
		case <-patience.Done():
		}
	}
}

// inspectedLanes returns the lanes that wait for a decision. It needs p.mu.
func (p *Pipeline) inspectedLanes() (lanes []*lane) {
	for _, b := range p.branches {
		for _, l := range b.sortedLanes() {
			if l.phase == inspected && b.dead == nil {
				lanes = append(lanes, l)
			}
		}
	}
	return lanes
}
