package lake

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/tailrace/tailrace/internal/change"
)

// A lake has no infinity. It becomes the end of the range that every reader takes.
const (
	firstDay     = -719162 // 0001-01-01
	lastDay      = 2932896 // 9999-12-31
	microsPerDay = 86400e6
)

// AsStored implements connector.Mapper.
func (*Target) AsStored(b *change.Batch) (*change.Batch, error) {
	b, _, err := mapInfinities(b)
	return b, err
}

// mapInfinities returns b, or a copy with its infinite dates and timestamps
// mapped, and how many of them will be stored.
func mapInfinities(b *change.Batch) (*change.Batch, int64, error) {
	out, mapped := b, int64(0)
	for c, column := range b.Schema.Columns {
		t := column.Type
		if t.Kind == change.List {
			t = *t.Elem
		}
		if t.Kind != change.Date && t.Kind != change.Timestamp && t.Kind != change.TimestampTZ {
			continue
		}
		for row := range b.Len() {
			if !eachInfinity(b.Columns[c].Cell(row), column.Type, func([]byte) {}) {
				continue
			}
			if slices.Contains(b.Schema.Key, c) {
				return nil, 0, b.BadValue(row, c, errors.New("a lake has no infinity, and a finite stand-in could be another row's key"))
			}
			if out == b {
				out = change.NewBatch(b.Schema)
				out.AppendRange(b, 0, b.Len())
			}
			eachInfinity(out.Columns[c].Cell(row), column.Type, func(value []byte) {
				makeFinite(value)
				if b.Ops[row] == change.Insert || b.Ops[row] == change.Update {
					mapped++
				}
			})
		}
	}
	return out, mapped, nil
}

// eachInfinity visits the infinite values in a cell, and reports whether there are any.
func eachInfinity(cell []byte, t change.Type, visit func(value []byte)) bool {
	found := false
	if t.Kind == change.List {
		for elem, present := range change.Elements(cell) {
			found = present && eachInfinity(elem, *t.Elem, visit) || found
		}
		return found
	}
	n := change.Int(cell)
	if len(cell) == 4 {
		found = n == change.DateInfinity || n == change.DateNegInfinity
	} else {
		found = n == change.TimestampInfinity || n == change.TimestampNegInfinity
	}
	if found {
		visit(cell)
	}
	return found
}

func makeFinite(value []byte) {
	day, micros := int64(firstDay), int64(firstDay*microsPerDay)
	if change.Int(value) > 0 {
		day, micros = lastDay, (lastDay+1)*microsPerDay-1
	}
	if len(value) == 4 {
		binary.LittleEndian.PutUint32(value, uint32(day))
	} else {
		binary.LittleEndian.PutUint64(value, uint64(micros))
	}
}
