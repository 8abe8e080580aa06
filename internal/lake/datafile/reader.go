package datafile

import (
	"fmt"
	"io"
	"iter"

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

// Pick emits the rows at the given positions, which rise, as Scan does. It
// decodes only the pages that hold them.
func (r *Reader) Pick(rows iter.Seq[uint32], columns []int, emit connector.Emit) error {
	b := change.NewBatch(r.schema)
	for row := range rows {
		for _, c := range columns {
			if err := r.cursors[c].read(&b.Columns[c], int64(row), 1); err != nil {
				return err
			}
		}
		if b.Ops = append(b.Ops, change.Insert); b.Size() >= connector.BatchBytes {
			if err := emit(b); err != nil {
				return err
			}
			b.Reshape(r.schema)
		}
	}
	if b.Len() == 0 {
		return nil
	}
	return emit(b)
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
