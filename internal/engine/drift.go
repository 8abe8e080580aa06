package engine

import (
	"context"
	"log/slog"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// drift says why the log cannot carry a copy from one schema to another, or returns "" if it can.
func (p *Pipeline) drift(ctx context.Context, was, now *change.Schema) (string, error) {
	switch {
	case was.Equal(now):
		return "", nil
	case was.ID != now.ID:
		return "the table was replaced by another of the same name", nil
	case !now.Extends(was):
		return "its key has changed, or a column was dropped, renamed or given another type", nil
	default:
		return p.cfg.Source.Unlogged(ctx, was, now)
	}
}

// watchDrift finds the streaming tables whose catalog entries have changed, even if no row follows. It needs p.mu.
func (p *Pipeline) watchDrift(c *catalog) {
	var changed []*lane
	for _, b := range p.branches {
		for _, l := range b.lanes {
			if l.state != Streaming {
				continue
			}
			if t, ok := c.tables[l.name]; !ok || t.Fault != nil || t.Capture != l.table.Capture || !t.Equal(l.table.Schema) || b.dead != nil {
				changed = append(changed, l)
			}
		}
	}
	p.recheck(changed, func(r *reader, s *seat) { r.reconcile(s, c) })
}

// recheck has f act on lanes of the main reader, between two transactions. It needs p.mu.
func (p *Pipeline) recheck(lanes []*lane, f func(*reader, *seat)) {
	wanted := map[*lane]bool{}
	for _, l := range lanes {
		if l.state == Streaming && !l.rechecked && p.main != nil {
			l.rechecked, wanted[l] = true, true
		}
	}
	if len(wanted) == 0 {
		return
	}
	r := p.main
	p.jobs.Go(func() {
		if resume, ok := r.pause(p.ctx); ok {
			for _, l := range lanes {
				if s := r.seatOf[l]; wanted[l] && s != nil && !s.gone.Load() {
					f(r, s)
				}
			}
			resume()
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		for l := range wanted {
			l.rechecked = false
		}
	})
}

// Drifted implements connector.Sink.
func (r *reader) Drifted(table string) error {
	seats := r.seats[table]
	if len(seats) == 0 {
		return nil
	}
	c, err := discover(r.ctx, r.p.cfg.Source, func(n change.Name) bool { return n == seats[0].lane.name })
	if err != nil {
		return err
	}
	for _, s := range seats {
		if !s.gone.Load() {
			r.reconcile(s, c)
		}
	}
	return nil
}

// reconcile gives a seat the catalog's schema if the log can carry the copy there, and otherwise unseats it.
func (r *reader) reconcile(s *seat, c *catalog) {
	l, p := s.lane, r.p
	p.mu.Lock()
	dead := l.branch.dead
	p.mu.Unlock()
	table, ok := c.tables[l.name]
	switch {
	case dead != nil:
		r.unseat(s, ofTarget(dead))
		return
	case c.readAt.Before(s.seen):
		return
	case !ok, table.Fault != nil, table.Capture == connector.ByReload:
		r.unseat(s, errLookAgain)
		return
	}
	schema, err := l.branch.shape(table.Schema, s.text)
	var reason string
	if err == nil {
		reason, err = p.drift(r.ctx, s.schema, schema)
	}
	if reason != "" {
		err = change.Faultf(change.Reload, "%s", reason)
	}
	if err != nil {
		r.unseat(s, err)
		return
	}
	for _, column := range schema.Columns[len(s.schema.Columns):] {
		l.branch.log.Info("adding a column", l.attr(), slog.String("column", column.Name))
	}
	r.send(s)
	s.schema, s.seen = schema, time.Now()
	s.feed.push(message{kind: reshape, seat: s, view: &view{table: table, seen: s.seen, schema: schema}})
}
