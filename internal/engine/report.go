package engine

import (
	"context"
	"errors"
	"slices"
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
		if t.Note = "reloading: " + l.reload; l.state == Pending {
			t.Note = "will be reloaded: " + l.reload
		}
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

// Superseded reports whether a run ended because the pipeline is no longer its own.
func Superseded(err error) bool { return errors.Is(err, errSuperseded) }

// Status returns a pipeline's state as its targets and its source tell it. It changes nothing.
func Status(ctx context.Context, cfg Config) (Report, error) {
	p := New(cfg)
	c, err := discover(ctx, cfg.Source, cfg.Rules.Selects)
	if err != nil {
		return Report{}, err
	}
	var earliest change.Position
	abandoned := false
	for _, b := range p.branches {
		if err := b.survey(ctx, c); err != nil {
			if len(p.branches) == 1 || ctx.Err() != nil {
				return Report{}, err
			}
			b.restore(new(connector.Record), c) // the other targets are still worth showing
			b.dead = err
		}
		if b.silent() && b.active() {
			abandoned = true
			b.idle()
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
	for _, b := range p.branches {
		if err := b.compare(ctx); err != nil {
			return Report{}, err
		}
	}
	r := p.Report()
	r.Abandoned = abandoned
	for i, t := range r.Tables {
		if !p.backlog.Pending && p.backlog.Holder != "" && (t.State == Streaming || t.State == Paused) {
			r.Tables[i].LagSeconds = 0
		}
	}
	return r, nil
}

// silent reports whether the record is older than a live run lets it get. Rounds are up to a minute apart.
func (b *branch) silent() bool {
	return !b.record.Saved.IsZero() && time.Since(b.record.Saved) > max(heartbeat, b.Interval)+90*time.Second
}

// running reports whether only a run under way keeps a table in this state.
func (s State) running() bool {
	return s == Loading || s == CatchingUp || s == Streaming || s == Recovering
}

func (b *branch) active() bool {
	return slices.ContainsFunc(b.sortedLanes(), func(l *lane) bool { return l.state.running() })
}

// idle gives the lanes the states that their run would have left them in, had it stopped in order.
func (b *branch) idle() {
	for _, l := range b.lanes {
		if !l.state.running() {
			continue
		}
		follows := l.state != Loading && l.reload == "" && !l.position.IsZero()
		if l.state = Pending; follows {
			l.state = Paused
		}
	}
}

// compare shows what a run would find: that the source is another, or that its log is gone.
func (b *branch) compare(ctx context.Context) error {
	lost := b.p.backlog.Lost || b.p.backlog.Holder == ""
	if b.dead != nil || b.active() && !lost {
		return nil // the run vouches for the server, and asking may take a reader of its log
	}
	latest := b.record.Position
	for _, l := range b.lanes {
		latest = change.Later(latest, l.position)
	}
	if err := b.p.recognise(ctx, latest); isPassing(err) {
		return err
	} else if err != nil {
		b.dead = err
		return nil
	}
	const gone = "the source no longer retains the log that the copy needs"
	for _, l := range b.lanes {
		switch {
		case !lost, l.position.IsZero(), l.state != Streaming && l.state != Paused && l.state != CatchingUp && l.state != Recovering:
		case l.keepsPast():
			l.state, l.err = Stopped, l.needsResync(gone)
		default:
			l.state, l.err, l.reload = Pending, nil, gone
		}
	}
	return nil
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
