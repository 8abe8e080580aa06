package change

import "github.com/zeebo/xxh3"

// Digest sums up a multiset of rows, whatever their order.
type Digest struct {
	Rows int64  `json:"rows"`
	Hi   uint64 `json:"hi"`
	Lo   uint64 `json:"lo"`
}

// Add counts every row of b.
func (d *Digest) Add(b *Batch) {
	all := b.Schema.All()
	var buf []byte
	for row := range b.Len() {
		buf = b.AppendIdentity(buf[:0], row, all)
		h := xxh3.Hash128(buf)
		d.Merge(Digest{1, h.Hi, h.Lo})
	}
}

// Merge counts the rows that other has counted.
func (d *Digest) Merge(other Digest) {
	d.Rows, d.Hi, d.Lo = d.Rows+other.Rows, d.Hi+other.Hi, d.Lo+other.Lo
}
