package engine

import (
	"context"
	"errors"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// committer writes what a feed brings into one target, and commits at its marks.
type committer struct {
	*feed
	p *Pipeline
	// ctx lasts as long as the target answers.
	ctx context.Context
	// writes has an entry for each seat that has joined and not left.
	writes map[*seat]*write
	txn    connector.Txn
	begun  time.Time
	// reached is the last mark that was committed.
	reached change.Position
}

// write is what a seat has in the open transaction.
type write struct {
	view
	dirty   bool
	changes int64
}

// run returns the lanes that are left when the feed ends. They are at their last commit.
func (c *committer) run() []*lane {
	for {
		m, laterMark, ok := c.pop()
		if !ok {
			break
		}
		c.handle(m, laterMark)
		c.budget.Release(m.cost)
	}
	c.rollback()
	if c.evicted.Load() {
		c.dropAll(errTooSlow)
	}
	var lanes []*lane
	for s := range c.writes {
		lanes = append(lanes, s.lane)
	}
	return lanes
}

func (c *committer) handle(m message, laterMark bool) {
	if c.txn == nil {
		c.ctx = c.branch.calls()
	}
	w := c.writes[m.seat]
	switch {
	case m.kind == join:
		l := m.seat.lane
		checkpoint := l.copy.Checkpoint
		c.writes[m.seat] = &write{view: l.view, dirty: checkpoint == nil || checkpoint.Position.IsZero() || !checkpoint.Schema.Equal(l.schema)}
	case c.ctx.Err() != nil:
		c.dropAll(context.Cause(c.ctx))
	case m.kind == mark:
		// A target that is behind folds several commits into one, but not for ever.
		if !laterMark || c.txn != nil && time.Since(c.begun) >= max(time.Second, c.branch.Interval) {
			c.commit(m.position, m.asOf)
		}
	case w == nil:
	case m.kind == leave:
		c.drop(m.seat, m.err)
	case m.kind == reshape:
		w.view, w.dirty = *m.view, w.dirty || !w.schema.Equal(m.view.schema)
	default:
		w.dirty = true
		if err := c.apply(m, w); err != nil {
			c.drop(m.seat, err)
		}
	}
	if m.batch != nil && isLarge(m.batch) && m.batch.Size() < 4*connector.BatchBytes {
		batchPool.Put(m.batch)
	}
}

func (c *committer) begin() error {
	if c.txn != nil {
		return nil
	}
	txn, err := c.branch.Target.Begin(c.ctx)
	if err == nil {
		c.txn, c.begun = txn, time.Now()
	}
	return ofTarget(err)
}

func (c *committer) apply(m message, w *write) error {
	if err := c.begin(); err != nil {
		return err
	}
	for _, op := range m.batch.Ops {
		if op != change.Before {
			w.changes++
		}
	}
	if _, forgetful := c.branch.Target.(connector.Forgetful); forgetful || m.seat.lane.partial() {
		return c.writeWhole(m.seat.lane, m.batch)
	}
	return ofTarget(c.txn.Write(c.ctx, m.batch))
}

func (c *committer) commit(position change.Position, asOf time.Time) {
	var steps []connector.Step
	var seats []*seat
	for s, w := range c.writes {
		if w.dirty {
			step := s.lane.next()
			next := step.Next
			next.Schema, next.Position, next.AsOf = w.schema, change.Later(s.lane.position, position), laterTime(s.lane.asOf, asOf)
			next.Partial, next.Digest = s.lane.partial(), change.Digest{}
			steps, seats = append(steps, step), append(seats, s)
		}
	}
	if len(steps) == 0 {
		c.rollback()
	} else if err := c.begin(); err != nil {
		c.dropAll(err)
		return
	} else {
		started := time.Now()
		errs := c.txn.Commit(c.ctx, steps)
		c.commitTook.Store(int64(time.Since(started)))
		c.txn = nil
		c.settle(seats, steps, errs)
	}
	c.advance(position, asOf)
}

func (c *committer) settle(seats []*seat, steps []connector.Step, errs []error) {
	c.p.mu.Lock()
	for i, s := range seats {
		if w := c.writes[s]; errs[i] == nil {
			s.lane.committed(steps[i].Next)
			s.lane.changes += w.changes
			w.dirty, w.changes = false, 0
		}
	}
	c.p.mu.Unlock()
	// A table's own fault goes first: the passing errors that it causes in the others would hide it.
	for _, passing := range []bool{false, true} {
		for i, s := range seats {
			if errs[i] != nil && isPassing(errs[i]) == passing && c.writes[s] != nil {
				c.drop(s, ofTarget(errs[i]))
			}
		}
	}
}

// advance moves every seated lane, none of which has anything uncommitted, to a mark.
func (c *committer) advance(position change.Position, asOf time.Time) {
	p := c.p
	p.mu.Lock()
	defer p.mu.Unlock()
	main, news := c.reader == p.main && !c.evicted.Load(), c.reached.Before(p.head) && !position.Before(p.head)
	c.reached = position
	for s, w := range c.writes {
		l := s.lane
		if l.position.Before(position) || l.old() {
			l.setback, l.letGo = setback{}, false
		}
		l.view, l.position, l.asOf = w.view, change.Later(l.position, position), laterTime(l.asOf, asOf)
		// A lane that is ahead of the reader is not in step yet.
		if main && l.state != Streaming && !position.Before(l.position) {
			l.state, l.err, news = Streaming, nil, true
		}
	}
	if news {
		p.nudge()
	}
}

// drop releases a seat's lane. Where tables commit together, a passing failure
// takes them all, so that none gets ahead of the others.
func (c *committer) drop(s *seat, err error) {
	if c.ctx.Err() != nil {
		c.dropAll(context.Cause(c.ctx))
		return
	}
	if isPassing(err) && !errors.Is(err, errLookAgain) && c.branch.Target.Together() {
		c.dropAll(err)
		return
	}
	if c.txn != nil {
		c.txn.Abandon(s.lane.name)
	}
	s.gone.Store(true)
	delete(c.writes, s)
	c.seated.Add(-1)
	c.p.release(err, s.lane)
}

func (c *committer) dropAll(err error) {
	c.rollback()
	var lanes []*lane
	for s := range c.writes {
		s.gone.Store(true)
		lanes = append(lanes, s.lane)
	}
	clear(c.writes)
	c.seated.Add(-int32(len(lanes)))
	c.p.release(err, lanes...)
}

func (c *committer) rollback() {
	if c.txn != nil {
		c.txn.Rollback()
		c.txn = nil
	}
}
