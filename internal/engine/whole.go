package engine

import (
	"slices"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// lookupRows bounds the rows, of unknown size, that are read from the source at once.
const lookupRows = 64

// writeWhole writes a batch to a copy that may lack the old rows. An Unchanged
// cell gets its value from an earlier change in the batch, or else from the
// source as it is now; the changes that follow in the log leave the same result.
func (c *committer) writeWhole(l *lane, b *change.Batch) error {
	write := func(b *change.Batch) error { return ofTarget(c.txn.Write(c.ctx, b)) }
	if !b.AnyUnchanged() {
		return write(b)
	}
	f := &filler{in: b, out: change.NewBatch(b.Schema), found: change.NewBatch(b.Schema), write: write, dropLost: l.mirrors()}
	f.trace()
	snapshot := &lazySnapshot{c: c, b: b}
	defer snapshot.close()
	for from := 0; from < b.Len(); {
		keys, to := f.nextKeys(from)
		if err := f.read(keys, snapshot); err != nil {
			return err
		} else if err := f.emit(from, to); err != nil {
			return err
		}
		from = to
	}
	return f.flush()
}

// filler copies a batch with its Unchanged cells filled in.
type filler struct {
	in, out *change.Batch
	write   connector.Emit
	// dropLost deletes a row that is no longer in the source. Otherwise its cells stay Unchanged.
	dropLost bool

	// givers holds, for each column and row, the row that has the cell's value, or -1.
	givers [][]int32
	// last holds, for each row, the last change to the same row in the batch.
	last []int

	found   *change.Batch
	foundAt map[string]int
	origin  int
}

func identity(b *change.Batch, row int) string {
	return string(b.AppendIdentity(nil, row, b.Schema.Key))
}

// trace follows each row through the batch, across changes of its key.
func (f *filler) trace() {
	b, latest := f.in, map[string]int{}
	previous, old := make([]int, b.Len()), -1
	f.last = make([]int, b.Len())
	for row, op := range b.Ops {
		key := identity(b, row)
		if at, ok := latest[key]; row == 0 || b.Ops[row-1] != change.Before {
			if old = -1; ok {
				old = at
			}
		}
		previous[row], f.last[row] = -1, row
		if op == change.Update {
			previous[row] = old
		}
		if latest[key] = row; op == change.Delete || op == change.Before {
			delete(latest, key)
		}
	}
	for row := b.Len() - 1; row >= 0; row-- {
		if previous[row] >= 0 {
			f.last[previous[row]] = f.last[row]
		}
	}
	for _, v := range b.Columns {
		givers := make([]int32, b.Len())
		for row, state := range v.States {
			if givers[row] = int32(row); state == change.Unchanged && previous[row] < 0 {
				givers[row] = -1
			} else if state == change.Unchanged {
				givers[row] = givers[previous[row]]
			}
		}
		f.givers = append(f.givers, givers)
	}
}

func (f *filler) lacks(row int) bool {
	return slices.ContainsFunc(f.givers, func(givers []int32) bool { return givers[row] < 0 })
}

// nextKeys returns the keys to read for the rows that start at from, and where those rows end.
func (f *filler) nextKeys(from int) (keys *change.Batch, to int) {
	keys = change.NewBatch(f.in.Schema)
	asked := map[int]bool{}
	for to = from; to < f.in.Len() && keys.Len() < lookupRows; to++ {
		if f.lacks(to) && !asked[f.last[to]] {
			asked[f.last[to]] = true
			keys.AppendDelete(f.in, f.last[to])
		}
	}
	return keys, to
}

func (f *filler) read(keys *change.Batch, snapshot *lazySnapshot) error {
	if keys.Len() == 0 {
		return nil
	}
	f.found.Reshape(f.in.Schema)
	f.foundAt = map[string]int{}
	return snapshot.lookup(keys, func(b *change.Batch) error {
		for row := range b.Len() {
			f.foundAt[identity(b, row)] = f.found.Len() + row
		}
		f.found.AppendRange(b, 0, b.Len())
		return nil
	})
}

func (f *filler) emit(from, to int) error {
	in, out := f.in, f.out
	for row := from; row < to; row++ {
		if out.Size() >= connector.BatchBytes && (row == 0 || in.Ops[row-1] != change.Before) {
			if err := f.flush(); err != nil {
				return err
			}
		}
		for f.origin+1 < len(in.Origins) && in.Origins[f.origin+1].Row <= row {
			f.origin++
		}
		if o := in.Origins[f.origin]; out.Len() == 0 || o.Row == row {
			out.Origins = append(out.Origins, o.From(row, out.Len()))
		}
		at, found := f.foundAt[identity(in, f.last[row])]
		if f.dropLost && !found && f.lacks(row) {
			if n := out.Len(); n > 0 && out.Ops[n-1] == change.Before {
				out.Ops[n-1] = change.Delete
			}
			out.AppendDelete(in, row)
			continue
		}
		for c := range out.Columns {
			switch giver := int(f.givers[c][row]); {
			case giver >= 0:
				out.Columns[c].AppendRange(&in.Columns[c], giver, giver+1)
			case found:
				out.Columns[c].AppendRange(&f.found.Columns[c], at, at+1)
			default:
				out.Columns[c].AppendEmpty(change.Unchanged)
			}
		}
		out.Ops = append(out.Ops, in.Ops[row])
	}
	return nil
}

func (f *filler) flush() error {
	defer f.out.Reshape(f.in.Schema)
	return f.write(f.out)
}

// lazySnapshot is opened by the first lookup for a batch, and shows all of its transactions.
type lazySnapshot struct {
	c        *committer
	b        *change.Batch
	snapshot connector.Snapshot
}

func (s *lazySnapshot) open() (connector.Snapshot, error) {
	p, ctx, names := s.c.p, s.c.ctx, []change.Name{s.b.Schema.Name}
	awaiter, ok := p.cfg.Source.(connector.Awaiter)
	if !ok {
		return p.snapshotCovering(ctx, names, s.b.Origins[len(s.b.Origins)-1].At)
	} else if err := awaiter.AwaitVisible(ctx, s.b.Origins); err != nil {
		return nil, err
	}
	return p.cfg.Source.Snapshot(ctx, names, false)
}

func (s *lazySnapshot) lookup(keys *change.Batch, emit connector.Emit) error {
	if s.snapshot == nil {
		snapshot, err := s.open()
		if err != nil {
			return err
		}
		s.snapshot = snapshot
		if now := snapshot.Tables(); len(now) == 0 || now[0].ID != s.b.Schema.ID {
			return errLookAgain
		}
	}
	return s.snapshot.Lookup(s.c.ctx, keys, emit)
}

func (s *lazySnapshot) close() {
	if s.snapshot != nil {
		_ = s.snapshot.Close() // it has only been read
	}
}
