package datafile

import (
	"errors"
	"fmt"
	"io"

	"github.com/parquet-go/parquet-go"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// Reader reads a file, ours or another engine's, as rows of a schema. Columns
// that the file lacks are NULL.
type Reader struct {
	file    *parquet.File
	schema  *change.Schema
	cursors []cursor
}

// Open reads a file's footer. Each column is then read bufferBytes at a time.
func Open(in io.ReaderAt, size int64, s *change.Schema, fields []Field, bufferBytes int) (*Reader, error) {
	file, err := parquet.OpenFile(in, size, parquet.SkipPageIndex(true), parquet.SkipBloomFilters(true),
		parquet.SkipMagicBytes(true), parquet.OptimisticRead(true), parquet.ReadBufferSize(bufferBytes))
	if err != nil {
		return nil, err
	}
	r := &Reader{file: file, schema: s, cursors: make([]cursor, len(s.Columns))}
	for i, c := range s.Columns {
		if column := file.Root().Column(fields[i].Name); column != nil {
			if r.cursors[i], err = newCursor(file, column, c.Type); err != nil {
				return nil, fmt.Errorf("column %q: %w", fields[i].Name, err)
			}
		}
	}
	return r, nil
}

// Rows returns the number of rows.
func (r *Reader) Rows() int64 { return r.file.NumRows() }

// Scan emits all rows in order, as Inserts, each batch with the position of
// its first row. The vectors of columns that are not listed stay empty.
func (r *Reader) Scan(columns []int, emit func(first int64, b *change.Batch) error) error {
	b, row := change.NewBatch(r.schema), int64(0)
	for _, group := range r.file.Metadata().RowGroups {
		// Steps are small, so that a run of large values cannot swell a batch far.
		step := min(256, max(1, group.NumRows*connector.BatchBytes/8/max(1, group.TotalByteSize)))
		for end := row + group.NumRows; row < end; {
			n := min(step, end-row)
			for _, c := range columns {
				if err := r.cursors[c].read(&b.Columns[c], row, int(n)); err != nil {
					return err
				}
			}
			b.Ops = append(b.Ops, make([]change.Op, n)...)
			if row += n; b.Size() >= connector.BatchBytes || row == r.Rows() {
				if err := emit(row-int64(b.Len()), b); err != nil {
					return err
				}
				b.Reshape(r.schema)
			}
		}
	}
	return nil
}

// AppendCell appends one cell to dst, reading no more than its page.
func (r *Reader) AppendCell(dst *change.Vector, row int64, column int) error {
	return r.cursors[column].read(dst, row, 1)
}

// Close releases the pages that are held.
func (r *Reader) Close() {
	for i := range r.cursors {
		r.cursors[i].release()
	}
}

// cursor reads one column. The zero cursor reads NULLs.
type cursor struct {
	file    *parquet.File
	leaf    *parquet.Column
	convert converter
	list    bool
	// emptyLevel is the definition level of an empty list.
	emptyLevel int
	elem       []byte

	pages      parquet.Pages
	start, end int64 // the rows of the row group that pages reads
	next       int64
	page       parquet.Page
	values     parquet.ValueReader
	buffer     []parquet.Value
	ready      []parquet.Value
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
	for range n {
		if err := c.fill(); err != nil {
			return fmt.Errorf("reading row %d of column %q: %w", c.next, c.leaf.Path()[0], err)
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
	for len(c.ready) == 0 {
		if c.page == nil {
			page, err := c.pages.ReadPage()
			if err != nil {
				return err
			}
			c.page, c.values = page, page.Values()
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
	if row == c.next {
		return nil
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
		chunk := group.ColumnChunks()[c.leaf.Index()]
		if row > c.start {
			// Loading the page index lets a seek go straight to its page.
			if _, err := chunk.OffsetIndex(); err != nil && !errors.Is(err, parquet.ErrMissingOffsetIndex) {
				return err
			}
		}
		if c.buffer == nil {
			c.buffer = make([]parquet.Value, 128)
		}
		c.pages, c.next = chunk.Pages(), c.start
		return nil
	}
	return fmt.Errorf("the file has no row %d", row)
}

func (c *cursor) releasePage() {
	parquet.Release(c.page)
	c.page, c.ready = nil, nil
}

func (c *cursor) release() {
	if c.pages != nil {
		c.releasePage()
		_ = c.pages.Close() // it only returns buffers to a pool
		c.pages = nil
	}
}
