package datafile

import (
	"bytes"
	"time"

	"github.com/parquet-go/parquet-go"

	"github.com/tailrace/tailrace/internal/change"
)

// isVerbatim reports whether values of a Parquet type have the encoding of a type's cells.
func isVerbatim(from parquet.Type, to change.Type) bool {
	switch kind := from.Kind(); kind {
	case parquet.Int32, parquet.Float:
		return to.Width() == 4
	case parquet.Int64, parquet.Double:
		return to.Width() == 8 && timeUnit(from.LogicalType()) == time.Microsecond
	default:
		return kind == parquet.ByteArray && to.Width() == 0
	}
}

// flatPage is the unread rest of a decoded page of verbatim values.
type flatPage struct {
	rows int
	// levels has a 0 for each NULL, or is empty if the page has none.
	levels []byte
	data   []byte
	// offsets is set for values that vary in size. value is the index of the next.
	offsets []uint32
	value   int
}

func newFlatPage(page parquet.Page) flatPage {
	values := page.Data()
	p := flatPage{rows: int(page.NumRows())}
	if p.data, p.offsets = values.Data(); page.NumNulls() > 0 {
		p.levels = page.DefinitionLevels()
	}
	return p
}

func (p *flatPage) skip(n int) {
	if p.rows, p.value = p.rows-n, p.value+n; len(p.levels) > 0 {
		p.value -= bytes.Count(p.levels[:n], []byte{0})
		p.levels = p.levels[n:]
	}
}

// take appends up to n cells, and returns how many.
func (p *flatPage) take(dst *change.Vector, n int) int {
	n = min(n, p.rows)
	for i := range n {
		switch {
		case len(p.levels) > 0 && p.levels[i] == 0:
			dst.AppendEmpty(change.Null)
			continue
		case dst.Width == 0:
			dst.Append(p.data[p.offsets[p.value]:p.offsets[p.value+1]])
		default:
			dst.Append(p.data[p.value*dst.Width : (p.value+1)*dst.Width])
		}
		p.value++
	}
	p.rows, p.levels = p.rows-n, p.levels[min(n, len(p.levels)):]
	return n
}
