package mode

import (
	"fmt"
	"math/bits"
	"slices"
	"strings"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/spec"
)

// layout tells where a source's columns and ours are in the physical table. The
// rest of its columns are retired: they keep their values and get no new ones.
// It is never changed once shared.
type layout struct {
	spec.Apply
	Source *change.Schema `json:"source"`
	// Values holds the position of each source column, and Olds, if it is asked for, that of its old value.
	Values []int `json:"values"`
	Olds   []int `json:"olds,omitempty"`

	physical *change.Schema
	// own holds the positions of our columns in the order of ownKinds, or -1.
	own [len(ownKinds)]int
}

// ownKinds holds the types of our columns, in the order of spec.Added. The IDs
// of these count down from -1, and those of old values and retired columns from firstSpareID.
var ownKinds = [...]change.Kind{change.String, change.TimestampTZ, change.Int64, change.String, change.String, change.TimestampTZ, change.TimestampTZ}

const firstSpareID = -100

// at returns the position of one of our columns, or -1.
func (l *layout) at(column spec.Added) int { return l.own[bits.TrailingZeros8(uint8(column))] }

// attach completes a layout with its physical schema.
func (l *layout) attach(physical *change.Schema) {
	l.physical = physical
	for i := range l.own {
		l.own[i] = slices.IndexFunc(physical.Columns, func(c change.Column) bool { return c.ID == -1-i })
	}
}

// newLayout returns the layout of a table that has no past.
func newLayout(settings spec.Apply, s *change.Schema) *layout {
	l := &layout{Apply: settings, Source: s, Values: s.All()}
	p := physicalOf(s, s.Columns)
	for i, kind := range ownKinds {
		if column := spec.Added(1 << i); settings.Added()&column != 0 {
			addColumn(p, change.Column{Name: settings.Prefix + column.String(), ID: -1 - i, Type: change.Type{Kind: kind}})
		}
	}
	l.attach(p)
	l.addOlds(s.Columns)
	if len(s.Key) > 0 && l.Mode != spec.Append {
		p.Key = slices.Clone(s.Key)
		if version := max(l.at(spec.Seq), l.at(spec.ValidFrom)); version >= 0 {
			p.Key, p.Versioned = append(p.Key, version), true
		}
	}
	return l
}

// physicalOf returns a schema for the table of s, with those columns and no key.
func physicalOf(s *change.Schema, columns []change.Column) *change.Schema {
	p := *s
	p.Columns, p.Key, p.WholeOld, p.Stamp = slices.Clone(columns), nil, false, ""
	return &p
}

// addColumn returns the position of a new last column, whose name gets a number if it is taken.
func addColumn(p *change.Schema, c change.Column) int {
	for n, name := 2, c.Name; slices.ContainsFunc(p.Columns, func(d change.Column) bool { return strings.EqualFold(d.Name, c.Name) }); n++ {
		c.Name = fmt.Sprintf("%s_%d", name, n)
	}
	p.Columns = append(p.Columns, c)
	return len(p.Columns) - 1
}

// addSpare is addColumn for a column that is not the source's.
func addSpare(p *change.Schema, c change.Column) int {
	c.ID = firstSpareID - len(p.Columns)
	return addColumn(p, c)
}

func (l *layout) addOlds(columns []change.Column) {
	if l.Added()&spec.Old == 0 {
		return
	}
	for _, c := range columns {
		c.Name += "_old"
		l.Olds = append(l.Olds, addSpare(l.physical, c))
	}
}

// extend returns the layout for a schema that extends the source's.
func (l *layout) extend(s *change.Schema) *layout {
	if s == l.Source {
		return l
	}
	next, p := *l, physicalOf(s, l.physical.Columns)
	p.Key, p.Versioned = l.physical.Key, l.physical.Versioned
	next.Source, next.physical, next.Values, next.Olds = s, p, slices.Clone(l.Values), slices.Clone(l.Olds)
	for _, positions := range [][]int{l.Values, l.Olds} {
		for c, at := range positions {
			column := s.Columns[c] // whose native type may have changed
			column.Name, column.ID = p.Columns[at].Name, p.Columns[at].ID
			p.Columns[at] = column
		}
	}
	for _, c := range s.Columns[len(l.Values):] {
		next.Values = append(next.Values, addColumn(p, c))
		next.addOlds([]change.Column{c})
	}
	return &next
}

// view returns the source's columns of physical rows. It shares their cells.
func (l *layout) view(stored *change.Batch) *change.Batch {
	b := &change.Batch{Schema: l.Source, Ops: stored.Ops, Columns: make([]change.Vector, len(l.Values))}
	for c, at := range l.Values {
		b.Columns[c] = stored.Columns[at]
	}
	return b
}

// op returns the operation in a physical row of a mode that has one.
func (l *layout) op(stored *change.Batch, i int) op {
	if cell := stored.Columns[l.at(spec.Op)].Cell(i); len(cell) == 1 {
		return op(cell[0])
	}
	return 0
}

// live reports whether the source has a physical row, as far as that row alone tells.
func (l *layout) live(stored *change.Batch, i int) bool {
	switch l.Mode {
	case spec.History:
		return stored.Columns[l.at(spec.ValidTo)].States[i] != change.Present
	case spec.Append:
		return true
	default:
		o := l.op(stored, i)
		return o == loaded || o == inserted || o == updated
	}
}
