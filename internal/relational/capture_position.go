package relational

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/tailrace/tailrace/internal/change"
)

// Point is the place just after an entry of a trigger log.
type Point struct {
	// Epoch names the log. One that is set up later has a greater epoch.
	Epoch int64
	// Seq numbers the entries, with no gaps.
	Seq int64
	// Mark is random, so a database that was restored and written again has another.
	Mark int64
	// Time is when the entry was written. A Position does not keep it.
	Time time.Time
}

// Position returns the point in the engine's terms.
func (p Point) Position() change.Position {
	return change.Position{At: fmt.Sprintf("%016x.%016x", p.Epoch, p.Seq), Proof: fmt.Sprint(p.Mark)}
}

// ParsePoint is the reverse of Point.Position.
func ParsePoint(pos change.Position) (Point, error) {
	var p Point
	if _, err := fmt.Sscanf(pos.At+" "+pos.Proof, "%x.%x %d", &p.Epoch, &p.Seq, &p.Mark); err != nil || p.Position() != pos {
		return p, change.Faultf(change.StopJob, "the stored position %q comes from another kind of source", pos.At).
			WithFix("give this pipeline a target of its own")
	}
	return p, nil
}

// maxBoundaries bounds the memory that goes to a log which is not acknowledged.
const maxBoundaries = 1 << 20

// Boundaries remembers where the copies of a pipeline may stand.
//
// A trigger cannot tell where a transaction ends. Only the end of the log is
// known to be such a point, so a stream delivers all that it finds as one
// transaction. But a copy takes a transaction whole or not at all, so none may
// span the position of a copy: a cut, or a commit of an earlier stream.
//
// The zero value is ready, and its methods may be called at the same time.
type Boundaries struct {
	mu    sync.Mutex
	epoch int64
	seqs  []int64
	// Before horizon, a copy may stand at a place that is not in seqs.
	horizon int64
	fixed   bool
}

// Add notes a point that is about to be given out.
func (b *Boundaries) Add(p Point) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.add(p)
}

func (b *Boundaries) add(p Point) {
	if p.Epoch != b.epoch {
		b.epoch, b.seqs, b.horizon, b.fixed = p.Epoch, nil, 0, false
	}
	if i, found := slices.BinarySearch(b.seqs, p.Seq); !found {
		b.seqs = slices.Insert(b.seqs, i, p.Seq)
	}
	if len(b.seqs) > maxBoundaries {
		b.seqs = slices.Delete(b.seqs, 0, maxBoundaries/2)
		b.horizon, b.fixed = max(b.horizon, b.seqs[0]), true
	}
}

// Stored notes a stored point. Every copy that an earlier run left beyond it must be noted too.
func (b *Boundaries) Stored(p Point) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.add(p)
	if !b.fixed || p.Seq < b.horizon {
		b.horizon, b.fixed = p.Seq, true
	}
}

// Start notes the first point of a log, once the stored points are known.
func (b *Boundaries) Start(first Point) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.add(first)
	b.fixed = true
	i, _ := slices.BinarySearch(b.seqs, first.Seq)
	b.seqs = b.seqs[i:]
}

// next returns the first boundary after from, and whether no copy can stand between the two.
func (b *Boundaries) next(from, head Point) (seq int64, whole bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.add(head)
	i, _ := slices.BinarySearch(b.seqs, from.Seq+1)
	return b.seqs[i], from.Seq >= b.horizon
}
