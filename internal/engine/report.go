package engine

import (
	"context"
	"errors"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// Report returns the state of the run. It may be called at any time.
func (p *Pipeline) Report() Report {
	p.mu.Lock()
	defer p.mu.Unlock()
	r := Report{Pipeline: p.cfg.Name, Log: p.backlog, Tables: []TableReport{}}
	for _, b := range p.branches {
		for _, l := range b.sortedLanes() {
			r.Tables = append(r.Tables, l.report())
		}
	}
	return r
}

func (l *lane) report() TableReport {
	t := TableReport{
		Target: l.branch.Address, Table: l.name.String(), State: l.state, Capture: l.table.Capture,
		Rows: l.copy.Rows, Loaded: l.loaded.Load(), Expected: l.table.Rows, Changes: l.changes, Mapped: l.copy.Mapped,
		Note: l.table.Why, Fix: l.table.Fix,
	}
	if !l.asOf.IsZero() && l.state != Dropped {
		t.LagSeconds = max(0, time.Since(l.asOf).Round(time.Millisecond).Seconds())
	}
	if l.reload != "" && l.state != Stopped && !l.asOf.IsZero() {
		t.Note = "reloading: " + l.reload
	}
	err := l.err
	if l.branch.dead != nil {
		t.State, err = Stopped, l.branch.dead
	}
	if err != nil {
		t.Error, t.Fix = err.Error(), change.FixOf(err)
	}
	return t
}

// Status returns a pipeline's state as its targets and its source tell it. It changes nothing.
func Status(ctx context.Context, cfg Config) (Report, error) {
	p := New(cfg)
	c, err := discover(ctx, cfg.Source, cfg.Rules.Selects)
	if err != nil {
		return Report{}, err
	}
	var earliest change.Position
	for _, b := range p.branches {
		if err := b.survey(ctx, c); err != nil {
			if len(p.branches) == 1 || ctx.Err() != nil {
				return Report{}, err
			}
			b.restore(new(connector.Record), c) // the other targets are still worth showing
			b.dead = err
		}
		for _, l := range b.lanes {
			if l.state == Streaming || l.state == Paused {
				earliest = change.Earlier(earliest, l.position)
			}
		}
	}
	if p.backlog, err = cfg.Source.Backlog(ctx, earliest); err != nil {
		return Report{}, err
	}
	r := p.Report()
	for i, t := range r.Tables {
		if !p.backlog.Pending && p.backlog.Holder != "" && (t.State == Streaming || t.State == Paused) {
			r.Tables[i].LagSeconds = 0
		}
	}
	return r, nil
}

// survey makes the lanes from what the target holds, without claiming it.
func (b *branch) survey(ctx context.Context, c *catalog) error {
	stored, err := b.Target.Record(ctx)
	if err != nil {
		return err
	} else if stored == nil {
		stored = new(connector.Record)
	}
	b.restore(stored, c)
	for _, e := range stored.Tables {
		if l := b.lanes[e.Name]; l != nil {
			if l.state = State(e.State); e.Error != "" {
				l.err = &change.Fault{Class: change.StopTable, Err: errors.New(e.Error), Fix: e.Fix}
			}
		}
	}
	lanes := b.sortedLanes()
	copies, errs := b.inspectAll(ctx, lanes)
	for i, l := range lanes {
		if isPassing(errs[i]) {
			return errs[i]
		} else if errs[i] != nil {
			l.state, l.err = Stopped, errs[i]
			continue
		}
		if l.observe(copies[i]); l.copy.Damage != "" {
			l.reload = l.copy.Damage
		}
		checkpoint := l.copy.Checkpoint
		switch {
		case l.resyncing() && l.state != Loading && l.state != Dropped:
			l.state, l.err, l.reload = Pending, nil, resyncReason
		case l.state == Stopped, l.state == Dropped:
		case checkpoint != nil && checkpoint.Load != nil:
			l.state = Loading
			l.loaded.Store(checkpoint.Load.Rows)
		case l.reload != "" && l.state != Loading:
			l.state = Pending
		case l.state == Pending && !l.position.IsZero(): // the record was saved before the load ended
			l.state = CatchingUp
		}
	}
	return nil
}
