package relational

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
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
	return change.Position{At: p.order(), Proof: fmt.Sprint(p.Mark)}
}

// order is called for every entry of a stream.
func (p Point) order() string {
	var n [16]byte
	binary.BigEndian.PutUint64(n[:], uint64(p.Epoch))
	binary.BigEndian.PutUint64(n[8:], uint64(p.Seq))
	return string(hex.AppendEncode(append(hex.AppendEncode(make([]byte, 0, 33), n[:8]), '.'), n[8:]))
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
