package engine_test

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/tailrace/tailrace/internal/engine"
)

// checkPace is called at each look at the catalog, of which a round takes one to three.
func (w *world) checkPace(pr *process) {
	const most, within = 150, 5 * time.Second
	pr.discoveries = append(pr.discoveries, time.Now())
	if n := len(pr.discoveries); n > most && time.Since(pr.discoveries[n-most]) < within {
		w.violate(spinning, "%s has read the catalog %d times in %s", pr.name, most, within)
	}
}

// checkReturn judges a run that has just ended.
func (w *world) checkReturn(pr *process) {
	if pr.open != 0 {
		w.violate(leak, "%s has %d snapshots, streams, stagers or transactions open", pr.name, pr.open)
	}
	if pr.dead || w.directed {
		return
	}
	report := pr.pipeline.Report()
	superseded := slices.ContainsFunc(w.stores, func(s *store) bool { return s.owner != nil && s.owner != pr })
	exhausted := pr.cfg.Retries != engine.Forever && (len(pr.troubled) > 0 || happened(w.stores[0].upsets, everything, pr.started))
	anyStopped := false
	for _, t := range report.Tables {
		name := strings.TrimPrefix(t.Table, "main.")
		s := w.store(t.Target)
		c, from := s.tables[name], w.db.log[pr.startedAt].tables[name]
		switch {
		case t.State == engine.Stopped:
			awaitsResync := s.journal && (c == nil || happened(s.causes, name, c.loadedAt))
			if anyStopped = true; !pr.refused[name] && !exhausted && !superseded && !awaitsResync {
				w.violate(unexplained, "%s of %s: %s", name, s.name, t.Error)
			}
		case pr.err != nil, pr.stopping, superseded, from == nil, t.State == engine.Dropped:
		case c == nil || c.damage != "" || !w.db.matchesSince(name, c, pr.startedAt):
			if !happened(s.causes, name, pr.started) || c != nil && !happened(s.causes, name, c.loadedAt) {
				w.violate(inexact, "%s has ended with %s of %s older than its start, at %d", pr.name, name, s.name, pr.startedAt)
			}
		}
	}
	switch {
	case pr.err != nil && !superseded && !exhausted && (pr.cfg.Once || !anyStopped):
		w.violate(unexplained, "%s: %v", pr.name, pr.err)
	case pr.err == nil && !pr.stopping && !pr.cfg.Once:
		w.violate(unexplained, "%s has ended by itself", pr.name)
	case pr.err == nil && !pr.stopping:
		w.checkOnePoint(pr)
	}
}

// checkOnePoint demands that a run with Once leaves all the tables that follow the log at one position.
func (w *world) checkOnePoint(pr *process) {
	for _, s := range w.stores {
		var at int
		for _, e := range s.record.Tables {
			if s.owner != pr || e.State != string(engine.Paused) || w.stalling > 0 {
				continue
			}
			if at = cmp.Or(at, indexOf(e.Position)); at != indexOf(e.Position) && !happened(s.causes, e.Name.Table, pr.started) {
				w.violate(outOfStep, "%s has left %s at %d and %d", pr.name, s.name, at, indexOf(e.Position))
			}
		}
	}
}
