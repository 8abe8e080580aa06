package compare

import (
	"bytes"
	"context"
	"math/rand/v2"

	"github.com/zeebo/xxh3"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

const (
	fanOut = 16
	// entryBytes is what a held row costs beyond its cells.
	entryBytes = 64
)

// join matches two sides by identity. It holds as many different rows of have
// as fit, and parts the rest of both sides by hash, to be joined in turn. Each
// round settles some identities for good, so no skew can keep it from ending.
type join struct {
	schema  *change.Schema
	scratch Scratch
	report  Report

	held   *change.Batch
	index  map[xxh3.Uint128]int
	copies []int64 // of each held row, not yet matched

	missing, extra, wanted, had *change.Batch
}

func newJoin(s *change.Schema, scratch Scratch, report Report) *join {
	return &join{
		schema: s, scratch: scratch, report: report, held: change.NewBatch(s), index: map[xxh3.Uint128]int{},
		missing: change.NewBatch(s), extra: change.NewBatch(s), wanted: change.NewBatch(s), had: change.NewBatch(s),
	}
}

// round is one level of a join.
type round struct {
	*join
	identity hasher
	// parts is nil while all of have is held.
	parts []struct{ want, have *Spool }
	// doubles holds the rows of have whose key is held already.
	doubles *Spool
}

func (j *join) run(ctx context.Context, want, have func(connector.Emit) error) error {
	j.held.Truncate(0)
	j.copies = j.copies[:0]
	clear(j.index)
	r := &round{join: j, identity: hasher{columns: j.schema.Identity(), seed: rand.Uint64()}, doubles: newPart(j.schema, j.scratch)}
	defer r.close()
	if err := have(eachRow(ctx, r.hold)); err != nil {
		return err
	}
	if err := want(eachRow(ctx, r.match)); err != nil {
		return err
	}
	unmatched := func(b *change.Batch, row int) error { return j.note(j.extra, b, row) }
	if err := r.doubles.Read(eachRow(ctx, unmatched)); err != nil {
		return err
	}
	for row, copies := range j.copies {
		for range copies {
			if err := unmatched(j.held, row); err != nil {
				return err
			}
		}
	}
	for _, part := range r.parts {
		if err := j.run(ctx, part.want.Read, part.have.Read); err != nil {
			return err
		}
		part.want.Close()
		part.have.Close()
	}
	return nil
}

func newPart(s *change.Schema, scratch Scratch) *Spool {
	return NewSpool(s, Scratch{scratch.Dir, min(scratch.Memory/(2*fanOut), connector.BatchBytes/4)})
}

func eachRow(ctx context.Context, do func(*change.Batch, int) error) connector.Emit {
	return func(b *change.Batch) error {
		for row := range b.Len() {
			if err := do(b, row); err != nil {
				return err
			}
		}
		return ctx.Err()
	}
}

func (r *round) hold(b *change.Batch, row int) error {
	h := r.identity.hash(b, row)
	at, known := r.index[h]
	switch {
	case known && len(r.schema.Key) > 0:
		return r.doubles.addRange(b, row, row+1)
	case known:
		r.copies[at]++
		return nil
	case r.parts == nil && r.held.Len() > 0 && int64(r.held.Size()+entryBytes*r.held.Len()) > r.scratch.Memory:
		r.parts = make([]struct{ want, have *Spool }, fanOut)
		for i := range r.parts {
			r.parts[i].want, r.parts[i].have = newPart(r.schema, r.scratch), newPart(r.schema, r.scratch)
		}
	}
	if r.parts != nil {
		return r.parts[h.Lo%fanOut].have.addRange(b, row, row+1)
	}
	r.index[h], r.copies = r.held.Len(), append(r.copies, 1)
	r.held.AppendRange(b, row, row+1)
	return nil
}

func (r *round) match(b *change.Batch, row int) error {
	h := r.identity.hash(b, row)
	at, known := r.index[h]
	if !known && r.parts != nil {
		return r.parts[h.Lo%fanOut].want.addRange(b, row, row+1)
	}
	if !known || r.copies[at] == 0 {
		return r.note(r.missing, b, row)
	}
	r.copies[at]--
	if Equal(b, row, r.held, at) {
		return nil
	}
	appendInsert(r.had, r.held, at)
	return r.note(r.wanted, b, row)
}

func (r *round) close() {
	r.doubles.Close()
	for _, part := range r.parts {
		part.want.Close()
		part.have.Close()
	}
}

// Equal reports whether row i of a and row j of b, which have one shape, hold the same cells.
func Equal(a *change.Batch, i int, b *change.Batch, j int) bool {
	for c := range a.Columns {
		v, w := &a.Columns[c], &b.Columns[c]
		if v.States[i] != w.States[j] || !bytes.Equal(v.Cell(i), w.Cell(j)) {
			return false
		}
	}
	return true
}

func appendInsert(dst, src *change.Batch, row int) {
	dst.AppendRange(src, row, row+1)
	dst.Ops[dst.Len()-1] = change.Insert
}

func (j *join) note(dst, src *change.Batch, row int) error {
	appendInsert(dst, src, row)
	return j.flush(connector.BatchBytes)
}

// flush reports the differences of each kind that take more than limit bytes.
func (j *join) flush(limit int) (err error) {
	if j.missing.Size() > limit {
		err = j.report.Missing(j.missing)
		j.missing.Truncate(0)
	}
	if err == nil && j.extra.Size() > limit {
		err = j.report.Extra(j.extra)
		j.extra.Truncate(0)
	}
	if err == nil && j.wanted.Size()+j.had.Size() > limit {
		err = j.report.Different(j.wanted, j.had)
		j.wanted.Truncate(0)
		j.had.Truncate(0)
	}
	return err
}
