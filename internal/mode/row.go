package mode

import (
	"bytes"
	"encoding/binary"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/spec"
)

// op is a value of the column _tr_op.
type op byte

const (
	loaded    op = 'L'
	inserted  op = 'I'
	updated   op = 'U'
	deleted   op = 'D'
	truncated op = 'T'
	resynced  op = 'R'
)

// stamp is what our columns tell of a change.
type stamp struct {
	// time is in microseconds. In history it also names the transaction.
	time int64
	seq  int64
	tx   string
}

// row points at the cells of a row in the source's shape. The zero row is none.
type row struct {
	b *change.Batch
	i int
	// kept says where the values of Unchanged cells are.
	kept []cell
	// stored is the physical batch that b is a view of, if the row was read from the table.
	stored *change.Batch
}

type cell struct {
	*change.Vector
	i int
}

func (r row) exists() bool { return r.b != nil }

func (r row) cell(c int) cell {
	if r.kept != nil {
		return r.kept[c]
	}
	return cell{&r.b.Columns[c], r.i}
}

// filled returns r with the values of old in its Unchanged cells.
func (r row) filled(old row) (row, error) {
	if !r.b.HasUnchanged(r.i) {
		return r, nil
	} else if !old.exists() {
		return r, change.Faultf(change.Reload, "%s was updated, and the copy lacks the values that it kept", r.b.DescribeRow(r.i))
	}
	kept := make([]cell, len(r.b.Columns))
	for c := range kept {
		if kept[c] = r.cell(c); kept[c].States[r.i] == change.Unchanged {
			kept[c] = old.cell(c)
		}
	}
	r.kept = kept
	return r, nil
}

func (r row) equal(other row) bool {
	for c := range r.b.Columns {
		if a, b := r.cell(c), other.cell(c); a.States[a.i] != b.States[b.i] || !bytes.Equal(a.Cell(a.i), b.Cell(b.i)) {
			return false
		}
	}
	return true
}

func (c cell) appendTo(v *change.Vector) {
	if c.States[c.i] == change.Present {
		v.Append(c.Cell(c.i))
	} else {
		v.AppendEmpty(c.States[c.i])
	}
}

// writer builds physical rows, and passes them on in batches.
type writer struct {
	*layout
	out  *change.Batch
	sink connector.Emit
	// err is the sink's first failure, after which rows are dropped.
	err error
}

func newWriter(l *layout, sink connector.Emit) *writer {
	return &writer{layout: l, out: change.NewBatch(l.physical), sink: sink}
}

// cells gives the row under way the cells of r, at the positions of Values or Olds.
func (w *writer) cells(r row, positions []int) {
	for c, at := range positions {
		r.cell(c).appendTo(&w.out.Columns[at])
	}
}

func (w *writer) number(column spec.Added, n int64) {
	if at := w.at(column); at >= 0 {
		v := &w.out.Columns[at]
		v.Data = binary.LittleEndian.AppendUint64(v.Data, uint64(n))
		v.Seal()
	}
}

// mark fills the columns of soft-delete and audit.
func (w *writer) mark(o op, s stamp) {
	w.out.Columns[w.at(spec.Op)].Append([]byte{byte(o)})
	w.number(spec.Time, s.time)
	w.number(spec.Seq, s.seq)
	if at := w.at(spec.Tx); at >= 0 && s.tx != "" {
		v := &w.out.Columns[at]
		v.Data = append(v.Data, s.tx...)
		v.Seal()
	}
}

// end closes a row. The cells that it lacks are those of base, if that was read from the table, or NULL.
func (w *writer) end(o change.Op, base row) {
	rows := w.out.Len()
	for c := range w.out.Columns {
		switch v := &w.out.Columns[c]; {
		case len(v.States) > rows:
		case base.stored != nil:
			cell{&base.stored.Columns[c], base.i}.appendTo(v)
		default:
			v.AppendEmpty(change.Null)
		}
	}
	if w.out.Ops = append(w.out.Ops, o); w.out.Size() >= connector.BatchBytes {
		_ = w.flush() // kept in err
	}
}

func (w *writer) flush() error {
	if w.err == nil && w.out.Len() > 0 {
		w.err = w.sink(w.out)
	}
	w.out.Truncate(0)
	return w.err
}
