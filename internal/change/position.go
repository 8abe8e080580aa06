package change

// Position is a point between two transactions in a source's log. The zero
// Position is before all others and means "none".
type Position struct {
	// At orders positions: of two texts, the later position has the greater.
	At string `json:"at"`
	// Proof lets the source recognise the server and the history that the
	// position belongs to. Only the source reads it.
	Proof string `json:"proof,omitempty"`
}

// Before reports whether p is earlier than q.
func (p Position) Before(q Position) bool { return p.At < q.At }

// IsZero reports whether p is no position.
func (p Position) IsZero() bool { return p.At == "" }

// Later returns the later of two positions.
func Later(p, q Position) Position {
	if p.Before(q) {
		return q
	}
	return p
}

// Earlier returns the earlier of two positions, or the other if one is zero.
func Earlier(p, q Position) Position {
	if p.IsZero() || !q.IsZero() && q.Before(p) {
		return q
	}
	return p
}
