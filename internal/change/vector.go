package change

import (
	"encoding/binary"
	"iter"
	"math"
)

// State tells what a cell holds.
type State uint8

// The states of a cell.
const (
	Present State = iota
	Null
	// Unchanged stands, in an Update, for the value that the row had before.
	Unchanged
)

// Vector is one column of a batch. A decoder appends a cell's encoding to Data
// and then calls Seal.
type Vector struct {
	States []State
	// Data holds the cells end to end. With a fixed Width, a cell that is not
	// Present takes that many zero bytes.
	Data []byte
	// Ends holds the end of each cell in Data where Width is 0.
	Ends  []uint32
	Width int
}

// Seal ends the cell whose bytes were just appended to Data.
func (v *Vector) Seal() { v.end(Present) }

func (v *Vector) end(s State) {
	v.States = append(v.States, s)
	if v.Width == 0 {
		v.Ends = append(v.Ends, uint32(len(v.Data)))
	}
}

// Append adds a cell with a value.
func (v *Vector) Append(cell []byte) {
	v.Data = append(v.Data, cell...)
	v.Seal()
}

var zeros [16]byte

// AppendEmpty adds a Null or an Unchanged cell.
func (v *Vector) AppendEmpty(s State) {
	v.Data = append(v.Data, zeros[:v.Width]...)
	v.end(s)
}

// AppendRange adds the cells of src from i up to j.
func (v *Vector) AppendRange(src *Vector, i, j int) {
	from := src.Offset(i)
	if v.Width == 0 {
		shift := uint32(len(v.Data) - from)
		for _, end := range src.Ends[i:j] {
			v.Ends = append(v.Ends, end+shift)
		}
	}
	v.States = append(v.States, src.States[i:j]...)
	v.Data = append(v.Data, src.Data[from:src.Offset(j)]...)
}

// Offset returns where cell i starts in Data. i may be the number of cells.
func (v *Vector) Offset(i int) int {
	if v.Width > 0 || i == 0 {
		return i * v.Width
	}
	return int(v.Ends[i-1])
}

// Cell returns the bytes of cell i, which are valid until the vector is reused.
func (v *Vector) Cell(i int) []byte { return v.Data[v.Offset(i):v.Offset(i+1)] }

// Truncate keeps the first n cells.
func (v *Vector) Truncate(n int) {
	v.Data = v.Data[:v.Offset(n)]
	v.States = v.States[:n]
	if v.Width == 0 {
		v.Ends = v.Ends[:n]
	}
}

const nullElement = math.MaxUint32

// AppendElement adds an element to the List cell at the end of dst: its
// length as a uint32, then its encoding.
func AppendElement(dst, elem []byte) []byte {
	return append(binary.LittleEndian.AppendUint32(dst, uint32(len(elem))), elem...)
}

// AppendNullElement adds a NULL to the List cell at the end of dst.
func AppendNullElement(dst []byte) []byte {
	return binary.LittleEndian.AppendUint32(dst, nullElement)
}

// Elements yields the elements of a List cell, each with false if it is NULL.
func Elements(cell []byte) iter.Seq2[[]byte, bool] {
	return func(yield func([]byte, bool) bool) {
		for len(cell) > 0 {
			size := binary.LittleEndian.Uint32(cell)
			present := size != nullElement
			if !present {
				size = 0
			}
			if !yield(cell[4:4+size], present) {
				return
			}
			cell = cell[4+size:]
		}
	}
}
