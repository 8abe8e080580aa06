package mode

import (
	"bytes"
	"cmp"
	"context"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/compare"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/spec"
)

// work is one table's part of a transaction.
type work struct {
	txn *txn
	// ctx is that of the call under way.
	ctx context.Context
	// base is what the work builds on.
	base     *stored
	settings spec.Apply
	counters
	// writer is nil for a table that is merged.
	*writer
	recorder
	window
	// wholeOld is set while the changes bring their old rows.
	wholeOld bool

	// source is the transaction of the last change, and current its stamp.
	source  *change.Txn
	current stamp
	// changing is set until a load has put the table under its present settings.
	changing, replaced bool
	// untimed is a load with no rows, whose time only the commit tells.
	untimed *change.Schema
	// held is the memory that txn has counted, and failed an error that the caller has not had yet.
	held   int64
	failed error
}

// use starts writing in a layout. Nothing is held in another.
func (w *work) use(l *layout) {
	w.writer = newWriter(l, func(b *change.Batch) error { return w.txn.pass(w.ctx, b) })
	w.recorder, w.window = newRecorder(w.writer), window{}
	w.wholeOld = l.Source.WholeOld || len(l.Source.Key) == 0
}

// adopt goes on with a schema that extends the table's.
func (w *work) adopt(s *change.Schema) error {
	switch {
	case w.writer == nil:
		w.use(newLayout(w.settings, s))
	case s == w.Source:
	case !s.Extends(w.Source):
		return change.Faultf(change.Reload, "its key has changed, or a column was dropped, renamed or given another type")
	default:
		if err := w.drain(); err != nil {
			return err
		}
		w.use(w.extend(s))
	}
	return nil
}

// enter makes t the transaction of the changes that follow.
func (w *work) enter(t change.Txn) {
	if w.source != nil && w.source.At.At == t.At.At && w.source.Time.Equal(t.Time) {
		return
	} else if w.source == nil {
		w.source = new(change.Txn)
	}
	*w.source = t
	w.Clock = max(w.Clock+1, t.Time.UnixMicro())
	w.current = stamp{time: t.Time.UnixMicro(), tx: cmp.Or(t.ID, t.At.At)}
	if w.Mode == spec.History {
		w.current = stamp{time: w.Clock}
	}
}

// stamp returns the stamp of a change that takes that many rows in audit.
func (w *work) stamp(rows int64) stamp {
	s := w.current
	s.seq, w.Seq = w.Seq+1, w.Seq+rows
	return s
}

var errNoOrigins = change.Faultf(change.StopTable, "rows came without their transactions, which an apply mode needs")

// take records a batch from the log.
func (w *work) take(b *change.Batch) error {
	if err := w.adopt(b.Schema); err != nil {
		return err
	} else if b.Len() > 0 && len(b.Origins) == 0 {
		return errNoOrigins
	}
	w.Logged = true
	for n, origin := range b.Origins {
		end := b.Len()
		if n+1 < len(b.Origins) {
			end = b.Origins[n+1].Row
		}
		w.enter(origin.Txn)
		for i := origin.Row; i < end; i++ {
			if err := w.change(b, i); err != nil {
				return err
			}
		}
	}
	return nil
}

// change records row i of b at once if it can, and otherwise holds it in the window.
func (w *work) change(b *change.Batch, i int) error {
	o, keyed := b.Ops[i], len(w.Source.Key) > 0
	switch {
	case w.Mode == spec.Append && o == change.Insert:
		w.cells(row{b: b, i: i}, w.Values)
		w.end(change.Insert, row{})
		return w.err
	case w.Mode == spec.Append, o == change.Before:
		return nil
	case o == change.Truncate:
		return w.truncate()
	}
	first, brings := firstRow(b, i), w.bringsOld(b, i)
	moves := first != i && (!keyed || !sameKey(b, first, i))
	s := w.stamp(1)
	if moves {
		w.Seq++
	}
	switch {
	case !keyed && w.Mode != spec.Audit:
		return w.holdKeyless(b, i, s)
	case w.needsOld(o, moves, brings), o == change.Update && !brings && b.HasUnchanged(i), w.holds(b, i), moves && w.holds(b, first):
		w.hold(b, i, s)
		return nil
	}
	from, to := &w.lives[0], &w.lives[0]
	if clear(w.lives[:]); moves {
		from = &w.lives[1]
	}
	err := w.apply(b, i, s, from, to)
	w.finish(to)
	return err
}

func sameKey(b *change.Batch, i, j int) bool {
	for _, c := range b.Schema.Key {
		if v := &b.Columns[c]; v.States[i] != v.States[j] || !bytes.Equal(v.Cell(i), v.Cell(j)) {
			return false
		}
	}
	return true
}

// drain passes on all that is held.
func (w *work) drain() error {
	if w.writer == nil {
		return nil
	} else if err := w.resolve(len(w.events)); err != nil {
		return err
	}
	return w.flush()
}

func (w *work) truncate() error {
	if err := w.drain(); err != nil {
		return err
	}
	s := w.stamp(1)
	if w.Mode != spec.Audit {
		return w.sweep(func(row) (stamp, bool, bool) { return s, true, true })
	}
	w.Truncated = s.seq
	w.marker(truncated, s)
	return w.err
}

// marker writes an audit row that belongs to no key.
func (w *writer) marker(o op, s stamp) {
	w.mark(o, s)
	w.end(change.Insert, row{})
}

// scan reads the physical table, with all that the work has written.
func (w *work) scan(emit connector.Emit) error {
	finder, err := w.finder()
	if err != nil {
		return err
	}
	return finder.Scan(w.ctx, w.physical, emit)
}

func (w *work) finder() (connector.Finder, error) {
	if err := w.flush(); err != nil {
		return nil, err
	}
	inner, err := w.txn.begin()
	if finder, ok := inner.(connector.Finder); ok || err != nil {
		return finder, err
	}
	return nil, change.Faultf(change.StopTable, "this target cannot read its rows back, which the mode %s needs", w.Mode).WithFix("use the mode merge")
}

// sweep reads the whole table, and ends the live rows that choose picks. Of those, the ones that it does not keep are erased.
func (w *work) sweep(choose func(r row) (s stamp, picked, keep bool)) error {
	// The table cannot be written while it is read.
	spool := compare.NewSpool(w.physical, w.txn.scratch(8))
	defer spool.Close()
	later, keyed := newWriter(w.layout, spool.Add), len(w.Source.Key) > 0
	recorder := newRecorder(later)
	err := w.scan(func(b *change.Batch) error {
		view := w.view(b)
		for i := range b.Len() {
			r := row{b: view, i: i, stored: b}
			if !w.live(b, i) {
				continue
			}
			s, picked, keep := choose(r)
			if picked && !keyed {
				later.end(change.Delete, r)
			}
			if picked && keep {
				l := &w.lives[0]
				*l = w.resume(r)
				if l.written = keyed; keyed || w.Mode != spec.History || l.from < s.time {
					recorder.remove(l, s, r, r)
					recorder.finish(l)
				}
			}
		}
		return later.err
	})
	if err = cmp.Or(err, later.flush()); err != nil {
		return err
	}
	return spool.Read(w.sink)
}
