package kafka

import (
	"context"
	"hash/maphash"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/compare"
)

const (
	fanOut = 16
	// heldBytes is what a held row costs beyond its cells.
	heldBytes = 96
)

// fold finds the rows that a series of Inserts and Deletes leaves. It holds as
// many as fit, and parts the changes to all others by hash, to be folded in turn.
type fold struct {
	schema        *change.Schema
	scratch       compare.Scratch
	identity, all []int
	seed          maphash.Seed

	held  map[string]heldRow
	bytes int64
	// parts is nil while every row is held.
	parts []*compare.Spool
	key   []byte
	one   *change.Batch
}

// heldRow has no cells in a table with no key, where its identity holds them.
type heldRow struct {
	cells  []byte
	copies int64
}

func newFold(s *change.Schema, scratch compare.Scratch) *fold {
	return &fold{
		schema: s, scratch: scratch, identity: s.Identity(), all: s.All(), seed: maphash.MakeSeed(),
		held: map[string]heldRow{}, one: change.NewBatch(s),
	}
}

func (f *fold) reset() {
	for _, part := range f.parts {
		part.Close()
	}
	f.held, f.bytes, f.parts = map[string]heldRow{}, 0, nil
}

func (f *fold) apply(b *change.Batch) error {
	for row, op := range b.Ops {
		f.key = b.AppendIdentity(f.key[:0], row, f.identity)
		old, held := f.held[string(f.key)]
		if !held && f.parts != nil {
			if err := f.spill(b, row); err != nil {
				return err
			}
			continue
		}
		if held {
			f.bytes -= int64(heldBytes + len(f.key) + len(old.cells))
		}
		next := heldRow{copies: old.copies + 1}
		switch keyed := len(f.schema.Key) > 0; {
		case keyed && op == change.Insert:
			next = heldRow{b.AppendIdentity(nil, row, f.all), 1}
		case op == change.Delete:
			next.copies = old.copies - 1
		}
		size := int64(heldBytes + len(f.key) + len(next.cells))
		// A row that is not held can start its changes anew in a part, as long as it had no other copies.
		crowded := next.copies == 1 && op == change.Insert && f.bytes > 0 && f.bytes+size > f.scratch.Memory
		if next.copies > 0 && !crowded {
			f.held[string(f.key)], f.bytes = next, f.bytes+size
			continue
		}
		if delete(f.held, string(f.key)); crowded {
			if err := f.spill(b, row); err != nil {
				return err
			}
		}
	}
	return nil
}

// spill keeps the change whose identity is f.key.
func (f *fold) spill(b *change.Batch, row int) error {
	for len(f.parts) < fanOut {
		f.parts = append(f.parts, compare.NewSpool(f.schema, compare.Scratch{Dir: f.scratch.Dir, Memory: min(f.scratch.Memory/fanOut/2, 64<<10)}))
	}
	f.one.Truncate(0)
	f.one.AppendRange(b, row, row+1)
	return f.parts[maphash.Bytes(f.seed, f.key)%fanOut].Add(f.one)
}

// drain passes on the rows, and holds none afterwards.
func (f *fold) drain(ctx context.Context, out batcher) error {
	for key, row := range f.held {
		if len(f.schema.Key) == 0 {
			row.cells = []byte(key)
		}
		for range row.copies {
			if err := out.add(row.cells); err != nil {
				return err
			}
		}
	}
	f.held = nil
	for _, part := range f.parts {
		inner := newFold(f.schema, f.scratch)
		err := part.Read(inner.apply)
		if part.Close(); err == nil {
			err = inner.drain(ctx, out)
		}
		if inner.reset(); err != nil {
			return err
		}
	}
	return ctx.Err()
}
