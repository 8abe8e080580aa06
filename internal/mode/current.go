package mode

import (
	"cmp"
	"context"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/compare"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/spec"
)

// current emits the rows that the source has, in its shape, from the physical rows that read gives.
func (s state) current(ctx context.Context, read func(connector.Emit) error, scratch compare.Scratch, emit connector.Emit) error {
	if s.Mode != spec.Audit {
		return read(s.pick(s.live, emit))
	}
	seq := s.at(spec.Seq)
	since := func(b *change.Batch, i int) bool { return change.Int(b.Columns[seq].Cell(i)) > s.Truncated }
	standing := s.pick(func(b *change.Batch, i int) bool { return since(b, i) && s.live(b, i) }, emit)
	if key := s.physical.Key; len(key) > 0 {
		return compare.Latest(ctx, s.physical, key[:len(key)-1], seq, read, scratch, standing)
	}
	// With no key, they are the rows that were added more often than removed.
	scratch.Memory /= 2
	small := compare.Scratch{Dir: scratch.Dir, Memory: scratch.Memory / 2}
	added, removed := compare.NewSpool(s.Source, small), compare.NewSpool(s.Source, small)
	defer added.Close()
	defer removed.Close()
	add := s.pick(func(b *change.Batch, i int) bool { return since(b, i) && s.live(b, i) }, added.Add)
	remove := s.pick(func(b *change.Batch, i int) bool { return since(b, i) && s.op(b, i) == deleted }, removed.Add)
	if err := read(func(b *change.Batch) error { return cmp.Or(add(b), remove(b)) }); err != nil {
		return err
	}
	return compare.Diff(ctx, s.Source, spooled(added), spooled(removed), scratch, compare.Report{Missing: emit, Extra: ignore})
}

func spooled(s *compare.Spool) compare.Side { return compare.Side{Read: s.Read, Repeatable: true} }

func ignore(*change.Batch) error { return nil }

// pick returns what passes the chosen physical rows to emit, in the source's shape.
func (l *layout) pick(chosen func(*change.Batch, int) bool, emit connector.Emit) connector.Emit {
	out := change.NewBatch(l.Source)
	return func(b *change.Batch) error {
		view, from := l.view(b), 0
		out.Truncate(0)
		for i := range b.Len() {
			if !chosen(b, i) {
				out.AppendRange(view, from, i)
				from = i + 1
			}
		}
		if out.AppendRange(view, from, b.Len()); out.Len() == 0 {
			return nil
		}
		return emit(out)
	}
}
