package datafile

import (
	"errors"
	"fmt"
	"io"

	"github.com/parquet-go/parquet-go"

	"github.com/tailrace/tailrace/internal/change"
)

// cursor reads one column. The zero cursor reads NULLs.
type cursor struct {
	file    *parquet.File
	leaf    *parquet.Column
	convert converter
	list    bool
	// emptyLevel is the definition level of an empty list.
	emptyLevel int
	elem       []byte
	// verbatim is set if the file's values are cells as they stand.
	verbatim bool

	chunk      parquet.ColumnChunk
	pages      parquet.Pages
	start, end int64 // the rows of the row group that pages reads
	next       int64
	page       parquet.Page
	pageEnd    int64
	values     parquet.ValueReader
	buffer     []parquet.Value
	ready      []parquet.Value
	// Where a page's values are verbatim, they are read from flat, and not through values.
	flat flatPage
}

func newCursor(file *parquet.File, column *parquet.Column, t change.Type) (cursor, error) {
	c := cursor{file: file, leaf: column, list: t.Kind == change.List}
	if c.list {
		t, c.emptyLevel = *t.Elem, column.MaxDefinitionLevel()
		for len(c.leaf.Columns()) == 1 {
			c.leaf = c.leaf.Columns()[0]
		}
	}
	if !c.leaf.Leaf() || c.list != (c.leaf.MaxRepetitionLevel() == 1) {
		return c, errors.New("it is nested differently from the table's column")
	}
	c.verbatim = !c.list && isVerbatim(c.leaf.Type(), t)
	var err error
	c.convert, err = newConverter(c.leaf.Type(), t)
	return c, err
}

// read appends n rows from row on, which lie in one row group.
func (c *cursor) read(dst *change.Vector, row int64, n int) error {
	if c.leaf == nil {
		for range n {
			dst.AppendEmpty(change.Null)
		}
		return nil
	}
	if err := c.seek(row); err != nil {
		return err
	}
	for end := row + int64(n); c.next < end; {
		if err := c.fill(); err != nil {
			return fmt.Errorf("reading row %d of column %q: %w", c.next, c.leaf.Path()[0], err)
		}
		if c.flat.rows > 0 {
			c.next += int64(c.flat.take(dst, int(end-c.next)))
			continue
		}
		switch v := &c.ready[0]; {
		case c.list && v.DefinitionLevel() >= c.emptyLevel:
			if err := c.readList(dst); err != nil {
				return err
			}
		case v.IsNull():
			dst.AppendEmpty(change.Null)
			c.ready = c.ready[1:]
		default:
			dst.Data = c.convert(dst.Data, v)
			dst.Seal()
			c.ready = c.ready[1:]
		}
		c.next++
	}
	return nil
}

func (c *cursor) readList(dst *change.Vector) error {
	for {
		if v := &c.ready[0]; !v.IsNull() {
			c.elem = c.convert(c.elem[:0], v)
			dst.Data = change.AppendElement(dst.Data, c.elem)
		} else if v.DefinitionLevel() > c.emptyLevel {
			dst.Data = change.AppendNullElement(dst.Data)
		}
		c.ready = c.ready[1:]
		err := c.fill()
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		if err != nil || c.ready[0].RepetitionLevel() == 0 {
			dst.Seal()
			return nil
		}
	}
}

// fill makes at least one value ready, or returns io.EOF at the row group's end.
func (c *cursor) fill() error {
	for len(c.ready) == 0 && c.flat.rows == 0 {
		if c.values == nil {
			c.releasePage()
			page, err := c.pages.ReadPage()
			if err != nil {
				return err
			}
			if c.page, c.pageEnd = page, c.next+page.NumRows(); c.verbatim && page.Dictionary() == nil {
				c.flat = newFlatPage(page)
				continue
			}
			c.values = page.Values()
		}
		n, err := c.values.ReadValues(c.buffer)
		if c.ready = c.buffer[:n]; n == 0 && errors.Is(err, io.EOF) {
			c.releasePage()
		} else if n == 0 && err != nil {
			return err
		}
	}
	return nil
}

func (c *cursor) seek(row int64) error {
	if c.pages == nil || row < c.start || row >= c.end {
		if err := c.openGroup(row); err != nil {
			return err
		}
	}
	// Within a page, stepping over values is quicker than finding the page again.
	for !c.list && c.page != nil && c.next < row && row < c.pageEnd {
		if err := c.fill(); err != nil {
			return err
		}
		if c.flat.rows > 0 {
			c.flat.skip(int(row - c.next))
			c.next = row
		}
		n := min(int(row-c.next), len(c.ready))
		c.ready, c.next = c.ready[n:], c.next+int64(n)
	}
	if row == c.next {
		return nil
	}
	// Without the page index, each seek would decode the row group from its start.
	if _, err := c.chunk.OffsetIndex(); err != nil && !errors.Is(err, parquet.ErrMissingOffsetIndex) {
		return err
	}
	c.releasePage()
	c.next = row
	return c.pages.SeekToRow(row - c.start)
}

func (c *cursor) openGroup(row int64) error {
	c.release()
	c.end = 0
	for _, group := range c.file.RowGroups() {
		if c.start, c.end = c.end, c.end+group.NumRows(); row >= c.end {
			continue
		}
		c.chunk = group.ColumnChunks()[c.leaf.Index()]
		if c.buffer == nil {
			c.buffer = make([]parquet.Value, 128)
		}
		c.pages, c.next = c.chunk.Pages(), c.start
		return nil
	}
	return fmt.Errorf("the file has no row %d", row)
}

func (c *cursor) releasePage() {
	parquet.Release(c.page)
	c.page, c.values, c.ready, c.flat = nil, nil, nil, flatPage{}
}

func (c *cursor) release() {
	if c.pages != nil {
		c.releasePage()
		_ = c.pages.Close() // it only returns buffers to a pool
		c.pages = nil
	}
}
