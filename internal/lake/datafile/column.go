package datafile

import (
	"bytes"
	"encoding/binary"
	"math/bits"
	"slices"
	"sort"

	"github.com/parquet-go/parquet-go/format"

	"github.com/tailrace/tailrace/internal/change"
)

// Definition levels of a list. Other columns have 0 for NULL and 1 for a value.
const (
	nullList = iota
	emptyList
	nullElement
	presentElement
)

// columnWriter cuts one column's cells into pages.
type columnWriter struct {
	list      bool
	leaf      change.Type
	physical  format.Type
	path      []string
	pageBytes int
	encoder   *pageEncoder
	elements  change.Vector // of the lists being written

	page page

	pages     [][]byte
	locations []format.PageLocation
	// These count what is in pages.
	rows, values, nulls, size, uncompressed int64

	bounds bounds
}

func newColumnWriter(t change.Type, elements []format.SchemaElement, pageBytes int, encoder *pageEncoder) columnWriter {
	c := columnWriter{list: t.Kind == change.List, leaf: t, pageBytes: pageBytes, encoder: encoder, bounds: bounds{t: t}}
	if c.list {
		c.leaf = *t.Elem
	}
	c.physical, c.elements.Width = physicalType(c.leaf), c.leaf.Width()
	for _, e := range elements {
		c.path = append(c.path, e.Name)
	}
	return c
}

func (c *columnWriter) write(v *change.Vector) {
	c.bounds.add(v)
	for i := 0; i < len(v.States); {
		// A page ends with the row that fills it. Each row counts one byte for its level.
		room, from := c.pageBytes-len(c.page.values)-len(c.page.defs), v.Offset(i)
		j := i + 1 + sort.Search(len(v.States)-i-1, func(n int) bool { return v.Offset(i+n+1)-from+n+1 >= room })
		if c.list {
			c.addLists(v, i, j)
		} else {
			c.addCells(v, i, j)
		}
		c.page.rows += j - i
		if j < len(v.States) || len(c.page.values)+len(c.page.defs) >= c.pageBytes {
			c.flushPage()
		}
		i = j
	}
}

func (c *columnWriter) addCells(v *change.Vector, i, j int) {
	p := &c.page
	at := len(p.defs)
	p.defs = slices.Grow(p.defs, j-i)[:at+j-i]
	nulls := 0
	for k, s := range v.States[i:j] {
		def := byte(0)
		if s == change.Present {
			def = 1
		}
		p.defs[at+k] = def
		nulls += int(1 - def)
	}
	p.nulls += nulls
	if nulls == 0 && c.isPlain(v) {
		p.values = append(p.values, v.Data[v.Offset(i):v.Offset(j)]...)
		return
	}
	c.addValues(v, i, j)
}

func (c *columnWriter) addLists(v *change.Vector, i, j int) {
	p := &c.page
	level := func(rep, def byte) {
		p.reps, p.defs = append(p.reps, rep), append(p.defs, def)
		if def != presentElement {
			p.nulls++
		}
	}
	c.elements.Truncate(0)
	for row := i; row < j; row++ {
		cell, rep := v.Cell(row), byte(0)
		if v.States[row] != change.Present {
			level(0, nullList)
		} else if len(cell) == 0 {
			level(0, emptyList)
		}
		for elem, present := range change.Elements(cell) {
			if present {
				c.elements.Append(elem)
				level(rep, presentElement)
			} else {
				level(rep, nullElement)
			}
			rep = 1
		}
	}
	c.addValues(&c.elements, 0, len(c.elements.States))
}

// isPlain reports whether the page takes v's cells as they are. Booleans are packed when it is flushed.
func (c *columnWriter) isPlain(v *change.Vector) bool {
	return v.Width == 1 || v.Width == 4 || v.Width == 8 && c.physical != format.Int32
}

// addValues adds the Present cells from i up to j to the page.
func (c *columnWriter) addValues(v *change.Vector, i, j int) {
	out := c.page.values
	if v.Width == 0 {
		start := uint32(v.Offset(i))
		for k, end := range v.Ends[i:j] {
			if v.States[i+k] == change.Present {
				out = append(binary.LittleEndian.AppendUint32(out, end-start), v.Data[start:end]...)
			}
			start = end
		}
	} else {
		for k := i; k < j; k++ {
			if v.States[k] == change.Present {
				out = appendFixed(out, v.Data[k*v.Width:(k+1)*v.Width], c.physical)
			}
		}
	}
	c.page.values = out
}

// appendFixed appends a cell in its physical type, without a length.
func appendFixed(dst, cell []byte, physical format.Type) []byte {
	switch physical {
	case format.Int32:
		return append(dst, cell[:4]...)
	case format.FixedLenByteArray:
		dst = binary.LittleEndian.AppendUint64(dst, bits.ReverseBytes64(binary.LittleEndian.Uint64(cell[8:])))
		return binary.LittleEndian.AppendUint64(dst, bits.ReverseBytes64(binary.LittleEndian.Uint64(cell)))
	default:
		return append(dst, cell...)
	}
}

func (c *columnWriter) flushPage() {
	p := &c.page
	if p.rows == 0 {
		return
	}
	if c.physical == format.Boolean {
		p.values = packBits(p.values)
	}
	encoded, uncompressed := c.encoder.encode(p, c.list)
	c.pages = append(c.pages, encoded)
	c.locations = append(c.locations, format.PageLocation{Offset: c.size, CompressedPageSize: int32(len(encoded)), FirstRowIndex: c.rows})
	c.rows, c.values, c.nulls = c.rows+int64(p.rows), c.values+int64(len(p.defs)), c.nulls+int64(p.nulls)
	c.size, c.uncompressed = c.size+int64(len(encoded)), c.uncompressed+int64(uncompressed)
	*p = page{values: p.values[:0], defs: p.defs[:0], reps: p.reps[:0]}
}

// packBits turns bytes of 0 or 1 into bits, in place.
func packBits(values []byte) []byte {
	for i, bit := range values {
		values[i] = 0
		values[i/8] |= bit << (i % 8)
	}
	return values[:(len(values)+7)/8]
}

// finish ends the column, whose pages will be written at offset.
func (c *columnWriter) finish(offset int64) format.ColumnMetaData {
	c.flushPage()
	meta := format.ColumnMetaData{
		Type: c.physical, PathInSchema: c.path, Codec: format.Snappy,
		Encoding:  []format.Encoding{format.Plain, format.RLE},
		NumValues: c.values, DataPageOffset: offset,
		TotalUncompressedSize: c.uncompressed, TotalCompressedSize: c.size,
		Statistics: format.Statistics{NullCount: c.nulls},
	}
	if s := c.bounds.stats(); s.Min != nil && s.Max != nil {
		meta.Statistics.MinValue, meta.Statistics.MaxValue = appendFixed([]byte{}, s.Min, c.physical), appendFixed([]byte{}, s.Max, c.physical)
		if c.leaf.IsText() {
			meta.Statistics.IsMinValueExact.Set(bytes.Equal(s.Min, c.bounds.min))
			meta.Statistics.IsMaxValueExact.Set(bytes.Equal(s.Max, c.bounds.max))
		}
	}
	for i := range c.locations {
		c.locations[i].Offset += offset
	}
	return meta
}
