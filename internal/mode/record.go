package mode

import (
	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/spec"
)

// life is what is known of one key while its changes are walked.
type life struct {
	// now is the row that the source has, if any.
	now row
	// op and stamp tell of the last change, while that is not recorded yet. Otherwise op is 0.
	op    op
	stamp stamp

	// last is the key's latest physical row: one that was read, or one to be written if dirty.
	last  row
	dirty bool
	// In history, last is valid since from and until now if open. It is in the table if written.
	from          int64
	open, written bool
}

// recorder is one mode's rule for turning a key's changes into physical rows.
type recorder interface {
	// needsOld reports whether a change must wait for the table's row even if it has no Unchanged cell.
	needsOld(o change.Op, moves, bringsOld bool) bool
	// put gives a key a row. old is the one that it was updated from, if that is known.
	put(l *life, o op, s stamp, r, old row)
	// remove takes a key's row away. named holds at least the key.
	remove(l *life, s stamp, named, old row)
	// finish writes what is left once a key's changes are walked.
	finish(l *life)
}

func newRecorder(w *writer) recorder {
	switch w.Mode {
	case spec.SoftDelete:
		return softDelete{w}
	case spec.History:
		return history{w}
	default:
		return audit{w}
	}
}

type softDelete struct{ *writer }

func (softDelete) needsOld(o change.Op, moves, _ bool) bool { return o == change.Delete || moves }

func (softDelete) put(l *life, o op, s stamp, r, _ row) {
	l.now, l.last, l.op, l.stamp = r, r, o, s
}

func (softDelete) remove(l *life, s stamp, named, _ row) {
	if !l.last.exists() {
		l.last = named // all that a copy which was never loaded can know
	} else if !l.now.exists() {
		return
	}
	l.now, l.op, l.stamp = row{}, deleted, s
}

func (m softDelete) finish(l *life) {
	if l.op != 0 {
		m.cells(l.last, m.Values)
		m.mark(l.op, l.stamp)
		m.end(change.Insert, l.last)
	}
}

type audit struct{ *writer }

func (m audit) needsOld(o change.Op, _, bringsOld bool) bool {
	return o != change.Insert && m.Olds != nil && !bringsOld
}

func (m audit) put(l *life, o op, s stamp, r, old row) {
	l.now = r
	m.cells(r, m.Values)
	m.write(o, s, old)
}

func (m audit) remove(l *life, s stamp, named, old row) {
	// Without Olds, old is known only by chance, and what is written must not depend on that.
	if l.now = (row{}); old.exists() && m.Olds != nil {
		named = old
	}
	m.cells(named, m.Values)
	m.write(deleted, s, old)
}

func (m audit) write(o op, s stamp, old row) {
	if old.exists() {
		m.cells(old, m.Olds)
	}
	m.mark(o, s)
	m.end(change.Insert, row{})
}

func (audit) finish(*life) {}

type history struct{ *writer }

func (history) needsOld(change.Op, bool, bool) bool { return true }

func (m history) put(l *life, o op, s stamp, r, _ row) {
	if s.time != l.stamp.time {
		m.settle(l)
	}
	l.now, l.op, l.stamp = r, o, s
}

func (m history) remove(l *life, s stamp, _, _ row) { m.put(l, deleted, s, row{}, row{}) }

// settle records the net effect of the last transaction that was walked.
func (m history) settle(l *life) {
	if l.op == 0 || l.open && l.now.exists() && l.now.equal(l.last) {
		return
	}
	l.op = 0
	// A transaction larger than the window meets its own version again.
	again := l.last.exists() && l.from == l.stamp.time && l.now.exists()
	if l.open && !again {
		m.number(spec.ValidTo, l.stamp.time)
		m.write(l)
	}
	if l.open, l.dirty = l.now.exists(), l.now.exists(); l.open {
		l.last, l.from, l.written = l.now, l.stamp.time, again
	}
}

func (m history) write(l *life) {
	m.cells(l.last, m.Values)
	m.number(spec.ValidFrom, l.from)
	if l.written {
		m.end(change.Update, l.last)
	} else {
		m.end(change.Insert, l.last)
	}
}

func (m history) finish(l *life) {
	if m.settle(l); l.dirty {
		m.write(l)
	}
}

// resume returns the life of a key whose latest physical row is r.
func (w *work) resume(r row) life {
	l := life{last: r, written: true, open: w.live(r.stored, r.i)}
	switch w.Mode {
	case spec.History:
		l.from = change.Int(r.stored.Columns[w.at(spec.ValidFrom)].Cell(r.i))
	case spec.Audit:
		l.open = l.open && change.Int(r.stored.Columns[w.at(spec.Seq)].Cell(r.i)) > w.Truncated
	}
	if l.open {
		l.now = r
	}
	return l
}

// apply records the change in row i of b. It takes a row from one key to another, or to the same.
func (w *work) apply(b *change.Batch, i int, s stamp, from, to *life) error {
	r, named, old := row{b: b, i: i}, row{b: b, i: firstRow(b, i)}, from.now
	if w.bringsOld(b, i) {
		old = named
	}
	switch b.Ops[i] {
	case change.Insert:
		w.put(to, inserted, s, r, row{})
	case change.Delete:
		w.remove(from, s, named, old)
	default:
		r, err := r.filled(old)
		if err != nil {
			return err
		}
		if from == to {
			w.put(to, updated, s, r, old)
			break
		}
		w.remove(from, s, named, old)
		s.seq++
		w.put(to, inserted, s, r, old)
	}
	return w.err
}

// bringsOld reports whether the change in row i comes with all of its old row.
func (w *work) bringsOld(b *change.Batch, i int) bool {
	return w.wholeOld && (b.Ops[i] == change.Delete || firstRow(b, i) != i)
}

// firstRow returns the Before row of the change in row i, or else i.
func firstRow(b *change.Batch, i int) int {
	if i > 0 && b.Ops[i-1] == change.Before {
		return i - 1
	}
	return i
}
