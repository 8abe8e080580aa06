package kafka

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/compare"
	"github.com/tailrace/tailrace/internal/connector"
)

// These start what stands for the position in the ids of a load's events. The
// second is for those that end rows of an earlier shape, which a scan passes over.
const (
	loadPlace = "load-"
	gonePlace = "gone-"
)

// load is one Replace.
type load struct {
	*txn
	ctx    context.Context
	w      *tableWrite
	schema *change.Schema
	staged compare.Side
	// origin's Ordinal counts the load's rows so far.
	origin change.Origin
}

func (x *txn) Replace(ctx context.Context, s *change.Schema, staged []connector.Staged) error {
	if x.writes[s.Name] != nil {
		return errors.New("a load must be a transaction's first write to its table")
	}
	x.staged = append(x.staged, staged...)
	l := &load{txn: x, ctx: ctx, schema: s, w: &tableWrite{name: s.Name}}
	rows, err := l.open(staged)
	if err != nil {
		return err
	}
	if !x.loading {
		select {
		case x.loads <- struct{}{}:
			x.loading = true
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	old, err := x.state(ctx, s.Name, 0)
	held, damage := false, ""
	if err == nil && old != nil {
		if held, err = x.holds(ctx, old); err == nil {
			damage, err = x.damage(ctx, s.Name, old)
		}
	}
	if err != nil {
		return err
	}
	x.writes[s.Name] = l.w
	if old != nil && damage == "" && s.Extends(old.Checkpoint.Schema) {
		err = l.sendDifferences(old)
	} else {
		err = l.sendAll(old, held && old.Topic == x.topicOf(s.Name))
	}
	l.w.state.Rows = rows
	return err
}

// open makes sure of the staged files, and returns how many rows they have.
func (l *load) open(staged []connector.Staged) (rows int64, err error) {
	var handles []*handle
	l.origin.Time = time.Now()
	for _, text := range staged {
		h, err := connector.Decode[handle]([]byte(text))
		if err == nil {
			_, err = os.Stat(l.path(h))
		}
		if err != nil {
			return 0, errStageLost(err)
		}
		if handles, rows = append(handles, h), rows+h.Rows; !h.Load.Time.IsZero() {
			l.origin.Txn = h.Load
		}
	}
	l.staged = compare.Side{Repeatable: true, Read: func(emit connector.Emit) error { return l.readStaged(l.schema, handles, emit) }}
	return rows, nil
}

// sender returns a function that sends the rows of a batch with one operation.
func (l *load) sender(o *outlet, state *tableState, op change.Op, kind string) connector.Emit {
	place := fmt.Sprint(kind, l.origin.Time.UnixMicro())
	var own change.Batch
	return func(b *change.Batch) error {
		own = change.Batch{Schema: b.Schema, Columns: b.Columns, Ops: own.Ops[:0], Origins: append(own.Origins[:0], l.origin)}
		for range b.Len() {
			own.Ops = append(own.Ops, op)
		}
		l.origin.Ordinal += int64(b.Len())
		return l.put(l.ctx, l.w, o, len(state.Since), &own, place)
	}
}

// sendDifferences sends the rows that the topic lacks or has otherwise, and deletes those that have vanished.
func (l *load) sendDifferences(old *tableState) error {
	l.w.state = *old
	o, err := l.outlet(l.ctx, l.schema, &l.w.state)
	if err != nil {
		return err
	}
	read := l.sender(o, old, change.Insert, loadPlace)
	have := compare.Side{Read: func(emit connector.Emit) error { return l.scan(l.ctx, old, l.schema, emit) }}
	return compare.Diff(l.ctx, l.schema, l.staged, have, l.scratch(), compare.Report{
		Missing: read, Extra: l.sender(o, old, change.Delete, loadPlace),
		Different: func(want, _ *change.Batch) error { return read(want) },
	})
}

// sendAll starts the table afresh. If its topic holds the old rows, those that no new row replaces are ended first.
func (l *load) sendAll(old *tableState, held bool) error {
	state, err := l.bind(l.ctx, l.schema, old)
	if err != nil {
		return err
	}
	l.w.state = *state
	o, err := l.outlet(l.ctx, l.schema, &l.w.state)
	if err == nil && held {
		err = l.endOldRows(old)
	}
	if err != nil {
		return err
	}
	return l.staged.Read(l.sender(o, state, change.Insert, loadPlace))
}

// endOldRows writes in the old shape, and for the old partitions, so that each key has the bytes and the place that it had.
func (l *load) endOldRows(old *tableState) error {
	was := old.Checkpoint.Schema
	o, err := l.newOutlet(l.ctx, was, old)
	if err != nil {
		return err
	}
	if len(was.Key) == 0 {
		return l.sender(o, old, change.Truncate, gonePlace)(rearranged(&change.Batch{Ops: make([]change.Op, 1)}, nil, was, nil))
	}
	remove := l.sender(o, old, change.Delete, gonePlace)
	scan := func(emit connector.Emit) error { return l.scan(l.ctx, old, was, emit) }
	keys := keysOf(was)
	if !keys.SameShape(keysOf(l.schema)) {
		// The records that this sends must not be read, and in a transaction would be waited for.
		rows := compare.NewSpool(was, l.scratch())
		defer rows.Close()
		if err := scan(rows.Add); err != nil {
			return err
		}
		return rows.Read(remove)
	}
	onlyKeys := func(read func(connector.Emit) error) func(connector.Emit) error {
		return func(emit connector.Emit) error {
			return read(func(b *change.Batch) error { return emit(rearranged(b, b.Schema.Key, keys, keys.Key)) })
		}
	}
	want, have := compare.Side{Read: onlyKeys(l.staged.Read), Repeatable: true}, compare.Side{Read: onlyKeys(scan)}
	return compare.Diff(l.ctx, keys, want, have, l.scratch(), compare.Report{
		Missing: func(*change.Batch) error { return nil },
		Extra:   func(b *change.Batch) error { return remove(rearranged(b, keys.Key, was, was.Key)) },
	})
}

// keysOf returns a schema of the key's columns, with no more of each than a record's key depends on.
func keysOf(s *change.Schema) *change.Schema {
	keys := &change.Schema{Name: s.Name}
	for i, c := range s.Key {
		keys.Columns, keys.Key = append(keys.Columns, change.Column{Name: s.Columns[c].Name, Type: s.Columns[c].Type}), append(keys.Key, i)
	}
	return keys
}

// rearranged returns rows of s that share the columns from of b as their columns to, and are Null in the rest.
func rearranged(b *change.Batch, from []int, s *change.Schema, to []int) *change.Batch {
	out := change.NewBatch(s)
	out.Ops = b.Ops
	for i, c := range to {
		out.Columns[c] = b.Columns[from[i]]
	}
	for c := range out.Columns {
		for len(out.Columns[c].States) < b.Len() {
			out.Columns[c].AppendEmpty(change.Null)
		}
	}
	return out
}
