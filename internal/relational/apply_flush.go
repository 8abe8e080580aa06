package relational

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tailrace/tailrace/internal/change"
)

const (
	savepoint = "SAVEPOINT _tailrace"
	release   = "RELEASE SAVEPOINT _tailrace"
	undo      = "ROLLBACK TO SAVEPOINT _tailrace"
)

// flush applies every window. What goes wrong is left in a work's err, or in x.broken.
func (x *txn) flush(ctx context.Context) {
	for _, w := range x.parentsFirst() {
		x.fail(w, x.open(ctx, w))
	}
	for x.broken == nil && x.attempt(ctx) {
	}
	for _, w := range x.works {
		// Only a table that is busy now keeps its buffers, or many could each keep a window's worth.
		if w.rows != nil && 4*(w.rows.Size()+entryBytes*w.rows.Len()) < x.held {
			w.window = window{}
			w.extend(w.layout.Schema)
		}
		w.clear()
		w.care, w.strayKeys = trusting, false
	}
	x.held = 0
}

// parentsFirst returns the works that have something to apply, each after those that it refers to.
func (x *txn) parentsFirst() (order []*work) {
	waiting := map[Place]*work{}
	for _, w := range x.order {
		if w.pending() && w.err == nil {
			waiting[w.layout.Place] = w
		}
	}
	var visit func(Place)
	visit = func(p Place) {
		if w := waiting[p]; w != nil {
			delete(waiting, p)
			for _, link := range w.links() {
				visit(link.Parent)
			}
			order = append(order, w)
		}
	}
	for _, w := range x.order {
		if w.layout != nil {
			visit(w.layout.Place)
		}
	}
	return order
}

// attempt applies the windows, or undoes that and reports whether to try again.
func (x *txn) attempt(ctx context.Context) (again bool) {
	works := x.parentsFirst()
	if len(works) == 0 {
		return false
	}
	var removals, additions []step
	for _, w := range works {
		if w.guard() != "" && w.care == trusting {
			if err := x.lookUp(ctx, w); err != nil {
				return true
			}
		}
		p := x.plan(w)
		if p.displaces && w.bound() {
			x.fail(w, x.lift(ctx, w))
			return true
		}
		removals, additions = append(p.removals, removals...), append(additions, p.additions...)
	}
	steps := append(removals, additions...)
	statements := plain(savepoint)
	for _, s := range steps {
		statements = append(statements, s.Statement)
	}
	done, err := x.run(ctx, statements)
	if err != nil && (done < 1 || x.db.Trouble(err) == Passing && change.ClassOf(err) == change.Passing) {
		x.spoil(err)
		return false
	}
	culprit := slices.IndexFunc(steps[:done-1], func(s step) bool { return s.Count < s.least })
	if culprit >= 0 {
		err = errShort
	} else if err != nil {
		culprit = done - 1
	} else {
		x.account(works, steps)
		return false
	}
	if err := exec(ctx, x.session, undo, x.DropScratch); err != nil {
		x.spoil(err)
		return false
	}
	x.recover(ctx, steps[:culprit+1], err)
	x.prelude = append(x.prelude, release)
	return true
}

func (x *txn) account(works []*work, steps []step) {
	x.prelude = append(x.prelude, release)
	for _, w := range works {
		if w.touched = true; w.emptied {
			w.gained, w.counted = 0, true
		}
	}
	for _, s := range steps {
		s.work.gained += s.gain * s.Count
	}
}

var errShort = errors.New("a statement has found too few rows")

// recover answers the failure of the last step with more care, or else gives up on its table.
func (x *txn) recover(ctx context.Context, steps []step, err error) {
	last := steps[len(steps)-1]
	w, short, trouble := last.work, errors.Is(err, errShort), x.db.Trouble(err)
	keyed := len(w.layout.Key) > 0
	switch {
	case w.bound() && (trouble == Dangling || short && last.Where != ""):
		x.fail(w, x.lift(ctx, w))
	case keyed && w.care == trusting && (short || trouble == Duplicate || trouble == BadData || trouble == Refused):
		_ = x.lookUp(ctx, w) // It has failed the work, if it has failed.
	case keyed && w.care == checking && trouble == Duplicate:
		w.care = circuitous
	case short:
		x.fail(w, change.Faultf(change.Reload, "the target's table %s lacks a row that the source has changed", w.layout.Quoted))
	case last.Verb == Plain, trouble == Missing, change.ClassOf(err) != change.Passing:
		x.fail(w, x.fault(w.layout, err))
	default:
		var before []*Statement
		for _, s := range steps[:len(steps)-1] {
			before = append(before, s.Statement)
		}
		if _, again := x.session.Run(ctx, before); again == nil {
			err = x.blame(ctx, x.session, w.layout, *last.Statement, err)
		}
		if failed := exec(ctx, x.session, undo, x.DropScratch); failed != nil {
			x.spoil(failed)
		}
		x.fail(w, x.fault(w.layout, err))
	}
}

func (x *txn) lookUp(ctx context.Context, w *work) error {
	err := x.begin(ctx)
	if err == nil {
		err = w.lookUp(ctx, x.session)
	}
	if err != nil {
		x.fail(w, x.fault(w.layout, err))
		x.spoil(err)
	}
	return err
}

func (w *work) links() []Link {
	if w.layout.Found == nil {
		return nil
	}
	return w.layout.Found.Links
}

// bound reports whether foreign keys limit what can be done to the table.
func (w *work) bound() bool { return !w.lifted && len(w.links()) > 0 }

func (w *work) guard() (where string) {
	for i := 0; w.bound() && i < len(w.links()); i++ {
		where += w.links()[i].Guard
	}
	return where
}

// lift drops a table's foreign keys until the commit. No other session sees them gone.
func (x *txn) lift(ctx context.Context, w *work) error {
	w.lifted = true
	for _, link := range w.links() {
		if slices.ContainsFunc(x.lifted, func(l Link) bool { return l.Drop == link.Drop }) {
			continue
		}
		// Restoring it once shows that the commit will be able to.
		if _, err := x.run(ctx, plain(link.Drop, link.Restore, link.Drop)); err != nil {
			if x.spoil(err); x.db.Trouble(err) == Passing {
				return err
			}
			return change.Faultf(change.StopTable, "a foreign key of %s stands in the way of its changes, and cannot be lifted: %w", w.layout.Quoted, err).WithFix("%s", link.Fix)
		}
		x.lifted = append(x.lifted, link)
	}
	return nil
}

// blame finds the row, and if it can the column, for which a statement has failed. The session's transaction must then be undone.
func (t *target) blame(ctx context.Context, session Session, l *Layout, s Statement, cause error) error {
	try := func(statements ...*Statement) error {
		_, err := session.Run(ctx, append(plain(savepoint+"_row"), statements...))
		if err != nil {
			_ = exec(ctx, session, undo+"_row") // If it fails, so does all that follows.
		}
		return err
	}
	part := func(from, to int) Statement {
		p := s
		if p.Rows, p.Keys = s.Rows[from:to], s.Keys[from:to]; s.Copies != nil {
			p.Copies = s.Copies[from:to]
		}
		return p
	}
	for len(s.Rows) > 1 {
		if half := part(0, len(s.Rows)/2); try(&half) != nil {
			s = half
		} else {
			s = part(len(s.Rows)/2, len(s.Rows))
		}
	}
	err := try(&s)
	if t.db.Trouble(err) != t.db.Trouble(cause) {
		return cause
	}
	row := int(s.Rows[0])
	if t.db.Trouble(err) == BadData {
		for _, f := range slices.Concat(s.Set, s.Match) {
			probe := Statement{Verb: Insert, Table: t.Scratch, Set: []*Field{f}, Batch: s.Batch, Rows: s.Rows, Keys: s.Rows}
			alone := plain(append([]string{t.DropScratch}, t.db.Scratch("SELECT "+f.Quoted+" FROM "+s.Table+" WHERE 1 = 0", nil)...)...)
			if err := try(append(alone, &probe)...); t.db.Trouble(err) == BadData {
				return l.badValue(s.Batch, row, f, err)
			}
		}
	}
	return t.fault(l, fmt.Errorf("%s: %w", s.Batch.DescribeRow(row), err))
}
