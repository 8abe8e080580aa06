package engine_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/engine"
)

// The ways in which a guarantee is broken.
const (
	inexact     = "a copy differs from the source"
	outOfStep   = "tables that are in step are at different positions"
	early       = "the source is acknowledged too far"
	needless    = "a table is reloaded with no cause"
	unresumed   = "finished chunks are read again"
	idleCommit  = "an idle table gets a commit"
	stalled     = "a healthy table does not catch up"
	unbounded   = "the retained log is not bounded"
	harm        = "a run does harm"
	unfenced    = "a superseded run goes on"
	slowToStop  = "Run does not return"
	leak        = "a run leaves something behind"
	spinning    = "a run is in a busy loop"
	misuse      = "the engine breaks a contract"
	gap         = "a copy that keeps the past misses a change, or has it twice"
	unexplained = "a run or a table stops with no cause"
)

type violation struct{ kind, detail string }

func (w *world) violate(kind, format string, args ...any) {
	if w.violation == nil {
		w.violation = &violation{kind, fmt.Sprintf(format, args...)}
		w.note("VIOLATION: %s: %s", kind, w.violation.detail)
	}
}

// everything stands for every table's name.
const everything = "*"

// cause notes that a table's copies may be reloaded.
func (w *world) cause(name string) {
	for _, s := range w.stores {
		s.cause(name)
	}
}

func (s *store) cause(name string) {
	if s.causes[name] = time.Now(); s.upsets[name].Before(time.Now()) {
		s.upsets[name] = time.Now()
	}
}

// upset notes that a table's unfinished loads may start afresh.
func (w *world) upset(name string, at time.Time) {
	for _, s := range w.stores {
		if s.upsets[name].Before(at) {
			s.upsets[name] = at
		}
	}
}

func happened(events map[string]time.Time, name string, since time.Time) bool {
	return !events[name].Before(since) || !events[everything].Before(since)
}

// outdated reports whether a table has changed in a way that the log cannot bring to a copy with this schema.
func outdated(t *table, s *change.Schema) bool {
	return t == nil || t.id != s.ID || t.stamp() != gravePart(s) || slices.ContainsFunc(s.Columns, func(c change.Column) bool {
		return c.ID <= t.lastColumn && !slices.ContainsFunc(t.columns, func(x change.Column) bool { return x.ID == c.ID })
	})
}

// line prints the values of a row. A column that is NULL is as good as one not added yet.
func line(columns []change.Column, cells []string) string {
	var b strings.Builder
	b.Grow(32)
	for i, cell := range cells {
		if cell != null {
			b.WriteByte(byte('A' + columns[i].ID))
			b.WriteByte('=')
			b.WriteString(cell)
			b.WriteByte(' ')
		}
	}
	return b.String()
}

// equal reports whether a copy holds the source's rows at a position.
func (db *database) equal(name string, c *copyState, at int) bool {
	t := db.log[at].tables[name]
	verdict, known := c.verdicts[t]
	if !known {
		verdict = t != nil && (c.unknowable || len(db.difference(name, c, at)) == 0)
		c.verdicts[t] = verdict
	}
	return verdict
}

// difference returns the rows that a copy has too often or too seldom.
func (db *database) difference(name string, c *copyState, at int) map[string]int {
	t := db.log[at].tables[name]
	surplus, optional := make(map[string]int, len(t.rows)), map[string]bool{}
	for _, cells := range c.rows {
		surplus[line(c.checkpoint.Schema.Columns, cells)]++
	}
	for _, r := range t.rows {
		text := line(t.columns, r.cells)
		surplus[text]--
		if c.checkpoint.Partial && (r.written <= c.since || !t.keyed) {
			optional[text] = true
		}
	}
	maps.DeleteFunc(surplus, func(text string, n int) bool {
		return n == 0 || n < 0 && optional[text] || c.ahead && t.keyed && db.changesAfter(name, text, at)
	})
	return surplus
}

// changesAfter reports whether a line's key changes after a position.
func (db *database) changesAfter(name, text string, at int) bool {
	key, _, _ := strings.Cut(strings.TrimPrefix(text, "B="), " ")
	return slices.ContainsFunc(db.log[at+1:], func(e entry) bool {
		return e.tables[name] == nil || e.tables[name].rewritten > at || e.tables[name].published != db.log[at].tables[name].published || slices.ContainsFunc(e.events, func(ev event) bool {
			return ev.table.name == name && (ev.before == nil && ev.after == nil || ev.before != nil && ev.before[idColumn] == key || ev.after != nil && ev.after[idColumn] == key)
		})
	})
}

// checkAt demands that a copy equals the source at a position, unless a reload is due anyway.
func (s *store) checkAt(kind, name string, c *copyState, at int) {
	db := s.w.db
	if at > db.head() {
		s.w.violate(kind, "%s of %s is at %d, after the end of the log", name, s.name, at)
	} else if c.damage == "" && !outdated(db.log[at].tables[name], c.checkpoint.Schema) && !db.equal(name, c, at) {
		s.w.violate(kind, "at %d, %s of %s has these rows too often or too seldom: %v", at, name, s.name, db.difference(name, c, at))
	}
}

// matchesSince reports whether a copy equals the source at one position or another from first on.
func (db *database) matchesSince(name string, c *copyState, first int) bool {
	for at := first; at <= db.head(); at++ {
		if db.equal(name, c, at) {
			return true
		}
	}
	return false
}

func (x *txn) checkSteps(steps []connector.Step) {
	for name, w := range x.works {
		if w.failed || !slices.ContainsFunc(steps, func(s connector.Step) bool { return s.Next.Schema.Name == name }) {
			x.w.violate(misuse, "%s is written and has no step, or failed and was not abandoned", name)
		}
	}
}

// checkCommit judges a table's new state, and notes in it what later checks need.
func (x *txn) checkCommit(name string, was, now *copyState, w *work) {
	next, at := now.checkpoint, indexOf(now.checkpoint.Position)
	if was == nil {
		was = &copyState{checkpoint: &connector.Checkpoint{Schema: next.Schema}}
	}
	last := was.checkpoint
	switch {
	case x.owner != x.process:
		x.w.violate(unfenced, "%s commits %s after %s has claimed %s", x.process.name, name, x.owner.name, x.name)
	case next.Commits <= last.Commits, (w == nil || !w.replaced) && !next.Schema.Extends(last.Schema):
		x.w.violate(misuse, "the checkpoint of %s does not follow from the last", name)
	case at != 0 && at < indexOf(last.Position) && next.Generation == last.Generation:
		x.w.violate(inexact, "%s goes back from %d to %d", name, indexOf(last.Position), at)
	case at != 0 && next.Position.Proof != x.w.db.server, at != 0 && !last.Position.IsZero() && last.Position.Proof != next.Position.Proof && last.Generation == next.Generation:
		x.w.violate(inexact, "%s mixes the rows of two servers", name)
	case next.Load != nil && w != nil:
		x.w.violate(inexact, "readers see an unfinished load of %s", name)
	case next.Load != nil, next.Generation != last.Generation:
		x.checkLoad(name, was, now, w)
	case w == nil && !last.Position.IsZero() && next.Schema.Equal(last.Schema):
		x.w.violate(idleCommit, "%s of %s", name, x.name)
	case last.Position.IsZero():
		// Nothing tells a new copy what has changed with no event since the position that it starts from.
		now.unknowable = outdated(x.w.db.log[min(at, x.w.db.head())].tables[name], next.Schema)
		if now.since, now.loadedAt = at, x.process.started; !next.Partial || x.process.cfg.Load != engine.Incremental {
			x.w.violate(inexact, "%s follows the log with no load to start from", name)
		}
	}
	if at != 0 {
		x.checkAt(inexact, name, now, at)
	}
	if x.journal && !last.Position.IsZero() {
		x.checkJournal(name, was, next, w)
	}
}

// checkJournal demands each change once and in order, and no load unless the user has asked for it.
func (x *txn) checkJournal(name string, was *copyState, next *connector.Checkpoint, w *work) {
	if next.Generation != was.checkpoint.Generation {
		if x.resyncs[name].IsZero() {
			x.w.violate(gap, "%s of %s is reloaded unasked", name, x.name)
		}
		return
	}
	var want, got []int
	for at := indexOf(was.checkpoint.Position) + 1; at <= min(indexOf(next.Position), x.w.db.head()); at++ {
		for _, ev := range x.w.db.log[at].events {
			if ev.table.id == next.Schema.ID {
				want = append(want, at)
			}
		}
	}
	for i := 0; w != nil && i < len(w.origins); i++ {
		o := w.origins[i]
		if got = append(got, indexOf(o.At)); i > 0 && o.At == w.origins[i-1].At && o.Ordinal <= w.origins[i-1].Ordinal {
			x.w.violate(gap, "the changes of transaction %s to %s are not numbered in order", o.At.At, name)
		}
	}
	if !slices.Equal(got, want) {
		x.w.violate(gap, "%s of %s gets changes of the transactions %v, and not %v", name, x.name, got, want)
	}
}

func (x *txn) checkLoad(name string, was, now *copyState, w *work) {
	db, last, next := x.w.db, was.checkpoint, now.checkpoint
	staged, todo, cut := now.live, 0, next.Position
	if next.Load != nil {
		staged, todo, cut = next.Load.Staged, len(next.Load.Todo), next.Load.Cut
	}
	if last.Load != nil && slices.Contains(staged, last.Load.Staged[0]) {
		if len(staged)+todo != len(last.Load.Staged)+len(last.Load.Todo) {
			x.w.violate(unresumed, "the chunks of %s in %s do not add up", name, x.name)
		} else if next.Load == nil && last.Load.Cut != cut {
			x.w.seen["resumed load"]++
		}
	} else {
		if last.Load != nil && !cut.IsZero() && !happened(x.upsets, name, was.loadingAt) {
			x.w.violate(unresumed, "%s of %s", name, x.name)
		}
		if now.loadingAt = db.cutAt[indexOf(cut)]; now.loadingAt.Before(was.replacedAt) {
			now.loadingAt = was.replacedAt
		}
	}
	if !last.Position.IsZero() && !cut.IsZero() && (!last.Partial || x.process.cfg.Load == engine.Incremental) {
		if x.w.seen["reload"]++; !happened(x.causes, name, was.loadedAt) {
			x.w.violate(needless, "%s of %s", name, x.name)
		}
	}
	if next.Load != nil {
		return
	}
	now.loadedAt, now.replacedAt, now.unknowable = now.loadingAt, time.Now(), false
	switch {
	case w == nil || !w.replaced || next.Partial:
		x.w.violate(inexact, "a load of %s ends without replacing its rows", name)
	case !cut.IsZero():
	case !db.matchesSince(name, now, x.process.startedAt):
		x.w.violate(inexact, "%s of %s is not the source at any one time", name, x.name)
	case x.process.cfg.Load != engine.Initial && last.Generation > 0 && last.Position.IsZero() && last.Load == nil && was.damage == "" && x.resyncs[name].IsZero() &&
		last.Schema.Equal(next.Schema) && slices.Equal(sorted(was.rows), sorted(now.rows)):
		x.w.violate(idleCommit, "%s of %s is replaced by the same rows", name, x.name)
	}
}

func sorted(rows [][]string) (lines []string) {
	for _, cells := range rows {
		lines = append(lines, strings.Join(cells, " "))
	}
	slices.Sort(lines)
	return lines
}

// checkInStep demands that a commit of streamed changes leaves behind no table
// that is streaming, or that was at the last such commit and has had only passing errors since.
func (x *txn) checkInStep(steps []connector.Step) {
	if !x.together || x.process.pipeline == nil {
		return
	}
	states := map[string]engine.State{}
	for _, t := range x.process.pipeline.Report().Tables {
		if t.Target == x.name {
			states[strings.TrimPrefix(t.Table, "main.")] = t.State
		}
	}
	i := slices.IndexFunc(steps, func(s connector.Step) bool {
		return x.works[s.Next.Schema.Name] != nil && states[tableOf(s)] == engine.Streaming
	})
	if i < 0 {
		return
	}
	kept := func(name string) bool {
		return x.states[name] == engine.Streaming && states[name] != engine.Stopped && !x.process.refused[name] &&
			!happened(x.causes, name, x.statesAt) && x.tables[name].replacedAt.Before(x.statesAt)
	}
	for name, state := range states {
		if c := x.tables[name]; c != nil && !happened(x.causes, name, c.loadedAt) && (state == engine.Streaming || kept(name) && kept(tableOf(steps[i]))) {
			x.checkAt(outOfStep, name, c, max(indexOf(steps[i].Next.Position), indexOf(c.checkpoint.Position)))
		}
	}
	x.states, x.statesAt = states, time.Now()
}

// checkRecord demands that the record carries a table forward only over a stretch with no changes.
func (t *target) checkRecord(r *connector.Record) {
	if t.record != nil && (r.Epoch < t.record.Epoch || r.Epoch == t.record.Epoch && r.Run != t.record.Run) {
		t.w.violate(unfenced, "%s overwrites the record of epoch %d", t.process.name, t.record.Epoch)
	}
	t.checkPromise(t.process, r)
	for _, e := range r.Tables {
		if c := t.tables[e.Name.Table]; c != nil && c.checkpoint.Version == e.Version && e.Reload == "" && !c.checkpoint.Position.IsZero() && !e.Position.IsZero() {
			t.checkAt(inexact, e.Name.Table, c, indexOf(e.Position))
		}
	}
}

// durable returns the position from which a table needs the log, or 0 if it does not.
func durable(c *connector.Checkpoint, r *connector.Record) int {
	if c.Load != nil {
		return indexOf(c.Load.Cut)
	}
	at := indexOf(c.Position)
	for _, e := range r.Tables {
		if e.Name == c.Schema.Name && e.Version == c.Version && at != 0 {
			at = max(at, indexOf(e.Position))
		}
	}
	return at
}

// checkAcknowledgement demands that every target has promised to do without the log up to a position, or has the right to let go.
func (w *world) checkAcknowledgement(pr *process, at int) {
	for _, s := range w.stores {
		if s.record == nil || indexOf(s.record.Position) < at {
			if w.seen["target lets go"]++; !pr.overBudget || !pr.troubled[s.name] || s.journal {
				w.violate(early, "%d is past the record of %s", at, s.name)
			}
			s.cause(everything)
		}
	}
}

// checkPromise demands that every copy can do without the log up to a record's position, or has the right to let go.
func (s *store) checkPromise(pr *process, r *connector.Record) {
	w, at := s.w, indexOf(r.Position)
	if s.record != nil && at <= indexOf(s.record.Position) {
		return
	}
	for name, c := range s.tables {
		need, loading := durable(c.checkpoint, r), c.checkpoint.Load != nil
		switch {
		case need == 0, need >= at, !pr.cfg.Rules.Selects(nameOf(name)):
		case pr.overBudget && !s.journal && (pr.refused[name] || pr.troubled[s.name] || pr.troubled[w.db.name]):
			w.seen["table lets go"]++
			s.cause(name)
		case loading && !happened(s.upsets, name, c.loadingAt), !loading && !happened(s.causes, name, c.loadedAt):
			w.violate(early, "%d is past %s of %s, which is at %d", at, name, s.name, need)
		}
	}
}
