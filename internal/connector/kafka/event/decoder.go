package event

import (
	"bytes"
	"encoding/binary"
	"errors"

	"github.com/tailrace/tailrace/internal/change"
)

// Decoder reads the values that were written under its plan's schema, or under
// one that this extends. It is not safe for concurrent use.
type Decoder struct {
	*Plan
	// Widths gives the number of columns in each Avro schema, by its id.
	Widths map[uint32]int
	r      reader
}

var errMalformed = errors.New("it is not an event of this table")

// Decode appends a value's old row to b as a Delete, and its new row as an
// Insert. A truncate has neither.
func (d *Decoder) Decode(b *change.Batch, value []byte) error {
	r, rows, width := &d.r, b.Len(), len(d.columns)
	r.avro, r.data, r.failed = d.Format == Avro, value, false
	if d.Format == Flat {
		d.flat(b)
	} else {
		if r.avro && r.require(len(value) >= 5) {
			var known bool
			width, known = d.Widths[binary.BigEndian.Uint32(r.take(5)[1:])]
			r.require(known && width <= len(d.columns))
		} else if d.Schemas {
			_, r.data, _ = bytes.Cut(value, []byte(payloadLabel))
		}
		d.image(b, `{"before":`, change.Delete, width)
		d.image(b, `,"after":`, change.Insert, width)
	}
	if r.failed {
		b.Truncate(rows)
		return errMalformed
	}
	return nil
}

func (d *Decoder) flat(b *change.Batch) {
	r := &d.r
	r.syntax(`{"_tr_op":`)
	op := string(r.text())
	r.syntax(`,"_tr_time":`)
	r.text()
	r.accept(",")
	switch op {
	case "T":
	case "D":
		d.fields(b, change.Delete, len(d.columns))
	default:
		d.fields(b, change.Insert, len(d.columns))
	}
}

func (d *Decoder) image(b *change.Batch, label string, op change.Op, width int) {
	if d.r.syntax(label); d.r.present() {
		d.r.syntax("{")
		d.fields(b, op, width)
	}
}

func (d *Decoder) fields(b *change.Batch, op change.Op, width int) {
	r := &d.r
	for c := range d.columns {
		v, written := &b.Columns[c], c < width
		if !r.avro {
			if written = c == 0 || r.accept(","); written {
				r.syntax(d.columns[c].label)
			}
		}
		if written && r.present() {
			v.Data = d.columns[c].read(r, v.Data)
			v.Seal()
		} else {
			v.AppendEmpty(change.Null)
		}
	}
	r.syntax("}")
	b.Ops = append(b.Ops, op)
}
