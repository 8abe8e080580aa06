package postgres

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector/postgres/codec"
)

// plan turns the rows of one layout into rows of one schema.
type plan struct {
	schema *change.Schema
	stamp  *stamp
	// misfit says why it cannot.
	misfit string
	// columns has an entry for each of the layout's, which are the schema's first.
	columns   []plannedColumn
	needsText bool
}

type plannedColumn struct {
	binary, text codec.Decoder
	identity     bool
}

func newPlan(l *layout, s *change.Schema, types *codec.Types, validate bool) *plan {
	p := &plan{schema: s, stamp: stampOf(s)}
	if p.misfit = p.compare(l, types); p.misfit != "" {
		return p
	}
	identity := s.Identity()
	for i, c := range l.columns {
		to := s.Columns[i].Type
		binary, known := types.Binary(c.oid, to)
		text := types.Text(c.oid, to)
		if validate {
			binary, text = validating(binary, to), validating(text, to)
		}
		p.columns = append(p.columns, plannedColumn{binary, text, slices.Contains(identity, i)})
		p.needsText = p.needsText || !known
	}
	return p
}

func (p *plan) compare(l *layout, types *codec.Types) (misfit string) {
	if p.stamp == nil {
		return whyUnknownStamp
	}
	for i, c := range l.columns {
		if i >= len(p.schema.Columns) || c.name != p.schema.Columns[i].Name || !p.stamp.Columns[i].holds(c.oid, c.typmod) {
			return fmt.Sprintf("the log has a column %q that the copy lacks, or has with another type", c.name)
		}
	}
	switch {
	case slices.ContainsFunc(p.schema.Key, func(i int) bool { return i >= len(l.columns) }):
		return whyIdentity
	case !p.stamp.keepsFacts(typeFacts(types, p.stamp.Columns)):
		return whyRetyped
	case !p.stamp.Partitioned:
		return p.compareIdentity(l)
	}
	return ""
}

const whyIdentity = "its replica identity has changed"

// compareIdentity checks that the relation which holds a row logs enough of the old one.
func (p *plan) compareIdentity(l *layout) (misfit string) {
	lacks := func(key int) bool {
		return !slices.ContainsFunc(l.columns, func(c logColumn) bool { return c.identity && c.name == p.schema.Columns[key].Name })
	}
	if !l.fullIdentity && (len(p.schema.Key) == 0 || p.schema.WholeOld || slices.ContainsFunc(p.schema.Key, lacks)) {
		return whyIdentity
	}
	return ""
}

// misfitFrom also checks the partition that a change came from, if that is known.
// One that came and went between two discoveries shows nowhere else.
func (p *plan) misfitFrom(partition *layout) string {
	if p.misfit != "" || partition == nil {
		return p.misfit
	}
	if _, known := p.stamp.Partitions[partition.oid]; !known {
		return "the log has rows of a partition that the copy does not know"
	}
	return p.compareIdentity(partition)
}

const whyNoIdentity = "the log lacks a value that identifies a row"

// apply appends a change to b. The change's Unchanged cells have been filled
// from its old row where possible.
func (p *plan) apply(b *change.Batch, m *message) error {
	switch {
	case m.kind == 'I':
		return p.append(b, change.Insert, m.new)
	case m.kind == 'D':
		return p.append(b, change.Delete, m.old)
	case len(p.schema.Key) == 0 && len(m.old) < len(m.new):
		return reload(p.schema, whyNoIdentity)
	case p.schema.WholeOld && len(m.old) < len(m.new):
		return reload(p.schema, whyIdentity)
	case len(p.schema.Key) == 0 || p.schema.WholeOld || len(m.old) > 0 && p.keyChanged(m):
		if err := p.append(b, change.Before, m.old); err != nil {
			return err
		}
	}
	return p.append(b, change.Update, m.new)
}

func (p *plan) keyChanged(m *message) bool {
	return slices.ContainsFunc(p.schema.Key, func(i int) bool { return !bytes.Equal(m.old[i].data, m.new[i].data) })
}

func (p *plan) append(b *change.Batch, op change.Op, row []cell) error {
	var bad badCell
	whole, keyed := op == change.Insert || op == change.Update || p.schema.WholeOld, len(p.schema.Key) > 0
	for i, c := range row {
		v, column := &b.Columns[i], &p.columns[i]
		switch {
		case !whole && !column.identity:
			v.AppendEmpty(change.Null)
		case c.kind == binaryCell && column.binary != nil:
			bad.decode(v, i, column.binary, c.data)
		case c.kind == textCell:
			bad.decode(v, i, column.text, c.data)
		case c.kind == nullCell && (!keyed || !column.identity):
			v.AppendEmpty(change.Null)
		case c.kind == unchangedCell && op == change.Update && !column.identity:
			v.AppendEmpty(change.Unchanged)
		default:
			return reload(p.schema, whyNoIdentity)
		}
	}
	for i := len(row); i < len(b.Columns); i++ {
		b.Columns[i].AppendEmpty(change.Null)
	}
	b.Ops = append(b.Ops, op)
	return bad.fault(b)
}

func reload(s *change.Schema, why string) error {
	return change.Faultf(change.Reload, "%s needs a reload: %s", s.Name, why)
}
