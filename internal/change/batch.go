package change

import (
	"encoding/binary"
	"slices"
	"time"
)

// Op is what a row of a batch does to its table.
type Op uint8

// The operations. Delete and Before rows need only the columns of
// Schema.Identity, unless Schema.WholeOld is set. No identity cell is ever Unchanged.
const (
	// Insert adds a row. With a key it replaces the row that has that key.
	Insert Op = iota
	// Update replaces the row named by the Before row just ahead of it, or else
	// the row with its own key. If there is none, it adds the row.
	Update
	// Delete removes the row with a key, or one copy of a row in a table with no key.
	Delete
	// Before names the row that the next row, an Update, replaces. It is
	// required when the key changes and in tables with no key.
	Before
	// Truncate removes every row. It is alone in its batch, and its cells are Null.
	Truncate
)

// Batch holds changes to one table, in order, column by column. A writer
// appends one cell to every column and then the row's Op.
type Batch struct {
	Schema  *Schema
	Ops     []Op
	Columns []Vector
	// Origins says which transactions the rows come from, in the order of the
	// rows. The engine sets it; AppendRange does not carry it over.
	Origins []Origin
}

// Origin is the transaction of a batch's rows from Row up to the next Origin's.
// For loaded rows it is the load: its cut, which may be zero, and its time.
type Origin struct {
	Row int
	Txn
	// Ordinal counts the rows that the transaction had for this table in earlier batches.
	Ordinal int64
}

// From returns the origin for a batch in which this one's rows from row on start at start.
func (o Origin) From(row, start int) Origin {
	return Origin{Row: start, Txn: o.Txn, Ordinal: o.Ordinal + int64(row-o.Row)}
}

// Txn describes a source transaction.
type Txn struct {
	// At is its place in the log. A position covers it unless that position is Before At.
	At   Position
	Time time.Time
	// ID is the source's name for it, if it has one.
	ID string
}

// NewBatch returns an empty batch.
func NewBatch(s *Schema) *Batch {
	b := new(Batch)
	b.Reshape(s)
	return b
}

// Reshape empties the batch and readies its buffers for rows of s.
func (b *Batch) Reshape(s *Schema) {
	b.Schema, b.Ops, b.Origins = s, b.Ops[:0], b.Origins[:0]
	b.Columns = b.Columns[:cap(b.Columns)]
	for len(b.Columns) < len(s.Columns) {
		b.Columns = append(b.Columns, Vector{})
	}
	b.Columns = b.Columns[:len(s.Columns)]
	for i := range b.Columns {
		b.Columns[i].Truncate(0)
		b.Columns[i].Width = s.Columns[i].Type.Width()
	}
}

// Len returns the number of rows.
func (b *Batch) Len() int { return len(b.Ops) }

// Size returns the bytes that the rows take.
func (b *Batch) Size() int {
	size := len(b.Ops)*(1+len(b.Columns)) + 128*len(b.Origins)
	for i := range b.Columns {
		size += len(b.Columns[i].Data) + 4*len(b.Columns[i].Ends)
	}
	return size
}

// Truncate keeps the first n rows, and drops a half-written one.
func (b *Batch) Truncate(n int) {
	b.Ops = b.Ops[:n]
	for i := range b.Columns {
		b.Columns[i].Truncate(n)
	}
}

// AppendRange adds the rows of src from i up to j. The two have the same shape.
func (b *Batch) AppendRange(src *Batch, i, j int) {
	b.Ops = append(b.Ops, src.Ops[i:j]...)
	for c := range b.Columns {
		b.Columns[c].AppendRange(&src.Columns[c], i, j)
	}
}

// AppendDelete adds a Delete for the identity of a row of src.
func (b *Batch) AppendDelete(src *Batch, row int) {
	for _, c := range b.Schema.Identity() {
		b.Columns[c].AppendRange(&src.Columns[c], row, row+1)
	}
	for c := range b.Columns {
		if len(b.Columns[c].States) == b.Len() {
			b.Columns[c].AppendEmpty(Null)
		}
	}
	b.Ops = append(b.Ops, Delete)
}

// AnyUnchanged reports whether any cell of the batch is Unchanged.
func (b *Batch) AnyUnchanged() bool {
	return slices.ContainsFunc(b.Columns, func(v Vector) bool { return slices.Contains(v.States, Unchanged) })
}

// HasUnchanged reports whether any cell of the row is Unchanged.
func (b *Batch) HasUnchanged(row int) bool {
	for c := range b.Columns {
		if b.Columns[c].States[row] == Unchanged {
			return true
		}
	}
	return false
}

// AppendIdentity appends bytes that are equal for two rows exactly when the
// given columns are. NULLs add nothing, so a new column changes no identity.
func (b *Batch) AppendIdentity(dst []byte, row int, columns []int) []byte {
	for _, c := range columns {
		v := &b.Columns[c]
		if v.States[row] != Present {
			continue
		}
		cell := v.Cell(row)
		dst = binary.AppendUvarint(dst, uint64(c))
		dst = binary.AppendUvarint(dst, uint64(len(cell)))
		dst = append(dst, cell...)
	}
	return dst
}
