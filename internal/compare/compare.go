// Package compare finds how two sets of rows differ, in bounded memory.
//
// A first reading of both sides sums the rows' hashes into buckets chosen by
// key. Only the rows of the buckets whose sums differ are joined, in a second
// reading, so the cost of a join follows the number of differences.
package compare

import (
	"context"
	"math/bits"
	"math/rand/v2"
	"sync"

	"github.com/zeebo/xxh3"
	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// Scratch is the room that may be used.
type Scratch struct {
	// Dir is a folder for files, made when the first is needed.
	Dir string
	// Memory is in bytes. A few batches are held beyond it.
	Memory int64
}

// maxHeld keeps a batch well within what its offsets can address.
const maxHeld = 1 << 30

// Side is one set of rows. Their Ops are ignored, and no cell is Unchanged.
type Side struct {
	// Read emits the rows in any order, from one goroutine or from several.
	Read func(connector.Emit) error
	// Repeatable is set if Read may be called again and gives the same rows.
	// Otherwise they are kept in a Spool for the second reading.
	Repeatable bool
}

// Report receives the differences as batches of Inserts, which are reused. Its
// functions are called one at a time, and never while the side have is being read.
type Report struct {
	// Missing gets rows that only want has, and Extra those that only have has.
	Missing, Extra connector.Emit
	// Different gets rows that have the same key, at the same places in the two batches.
	Different func(want, have *change.Batch) error
}

// Diff reports how have differs from want. Both hold rows in the columns of s.
// They are matched by its key or, if it has none, as multisets of whole rows.
// If a side holds a key more than once, one copy is matched and the others are
// Missing or Extra. Cells are equal if their bytes are.
func Diff(ctx context.Context, s *change.Schema, want, have Side, scratch Scratch, report Report) error {
	// Of the memory, a quarter is for sums, an eighth for each spool, and the rest for the join.
	sums := newSums(s, scratch.Memory/4)
	group, summing := errgroup.WithContext(ctx)
	for sign, side := range map[int]*Side{1: &want, -1: &have} {
		read, keep := side.Read, func(*change.Batch) error { return nil }
		if !side.Repeatable {
			spool := NewSpool(s, Scratch{scratch.Dir, scratch.Memory / 8})
			defer spool.Close()
			side.Read, keep = spool.Read, spool.Add
		}
		group.Go(func() error {
			return read(func(b *change.Batch) error {
				if err := summing.Err(); err != nil {
					return err
				}
				sums.add(b, uint64(sign))
				return keep(b)
			})
		})
	}
	if err := group.Wait(); err != nil || !sums.settle() {
		return err
	}
	j := newJoin(s, Scratch{scratch.Dir, min(scratch.Memory/4, maxHeld)}, report)
	if err := j.run(ctx, sums.suspects(want.Read), sums.suspects(have.Read)); err != nil {
		return err
	}
	return j.flush(0)
}

// hasher hashes some columns of rows.
type hasher struct {
	columns []int
	seed    uint64
	buf     []byte
}

func (h *hasher) hash(b *change.Batch, row int) xxh3.Uint128 {
	h.buf = b.AppendIdentity(h.buf[:0], row, h.columns)
	return xxh3.Hash128Seed(h.buf, h.seed)
}

// sums holds, for each bucket, the hashes of one side's rows less the other's.
type sums struct {
	schema *change.Schema
	seed   uint64

	mu      sync.Mutex
	buckets []xxh3.Uint128
	// differ has a bit for each bucket. Unlike them, it fits a processor's cache.
	differ []uint64
}

func newSums(s *change.Schema, memory int64) *sums {
	const bucketBytes, mostBuckets = 16, 1 << 21
	return &sums{schema: s, seed: rand.Uint64(), buckets: make([]xxh3.Uint128, min(max(1, memory/bucketBytes), mostBuckets))}
}

func (s *sums) bucket(identity xxh3.Uint128) int {
	i, _ := bits.Mul64(identity.Hi, uint64(len(s.buckets)))
	return int(i)
}

func (s *sums) add(b *change.Batch, sign uint64) {
	whole, key := hasher{columns: s.schema.All(), seed: s.seed}, hasher{columns: s.schema.Key, seed: s.seed}
	hashes, buckets := make([]xxh3.Uint128, b.Len()), make([]int, b.Len())
	for row := range b.Len() {
		identity := whole.hash(b, row)
		if hashes[row] = identity; len(key.columns) > 0 {
			identity = key.hash(b, row)
		}
		buckets[row] = s.bucket(identity)
	}
	// In a loop of their own, the cache misses overlap.
	s.mu.Lock()
	defer s.mu.Unlock()
	for row, i := range buckets {
		s.buckets[i].Hi += sign * hashes[row].Hi
		s.buckets[i].Lo += sign * hashes[row].Lo
	}
}

// settle ends the summing, and reports whether any bucket differs.
func (s *sums) settle() bool {
	s.differ = make([]uint64, len(s.buckets)/64+1)
	some := false
	for i, sum := range s.buckets {
		if sum != (xxh3.Uint128{}) {
			s.differ[i/64] |= 1 << (i % 64)
			some = true
		}
	}
	return some
}

// suspects narrows read to the buckets that differ, and to one goroutine at a time.
func (s *sums) suspects(read func(connector.Emit) error) func(connector.Emit) error {
	return func(emit connector.Emit) error {
		var mu sync.Mutex
		identity, picked := hasher{columns: s.schema.Identity(), seed: s.seed}, change.NewBatch(s.schema)
		return read(func(b *change.Batch) error {
			mu.Lock()
			defer mu.Unlock()
			picked.Truncate(0)
			for row := range b.Len() {
				if i := s.bucket(identity.hash(b, row)); s.differ[i/64]>>(i%64)&1 != 0 {
					picked.AppendRange(b, row, row+1)
				}
			}
			return emit(picked)
		})
	}
}
