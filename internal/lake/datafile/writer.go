package datafile

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"io"

	"github.com/parquet-go/parquet-go/encoding/thrift"
	"github.com/parquet-go/parquet-go/format"

	"github.com/tailrace/tailrace/internal/change"
)

const magic = "PAR1"

// Writer builds one file, of one row group, in memory. Vectors are nearly in
// Parquet's plain encoding already, so it makes pages from them directly and
// boxes no value.
type Writer struct {
	columns []columnWriter
	pages   pageEncoder
	footer  format.FileMetaData
}

// NewWriter starts a file for rows of s, whose columns it names as fields does.
func NewWriter(s *change.Schema, fields []Field) *Writer {
	w := &Writer{columns: make([]columnWriter, len(s.Columns))}
	w.footer = format.FileMetaData{Version: 1, CreatedBy: "tailrace version 1.0.0"}
	w.footer.Schema = append(w.footer.Schema, format.SchemaElement{Name: "schema", NumChildren: thrift.New(int32(len(s.Columns)))})
	// Small pages make it cheap to read one row back, and bound a wide table's buffers.
	pageBytes := min(64<<10, max(8<<10, 2<<20/max(1, len(s.Columns))))
	for i, c := range s.Columns {
		elements := schemaElements(fields[i], c.Type)
		w.columns[i] = newColumnWriter(c.Type, elements, pageBytes, &w.pages)
		w.footer.Schema = append(w.footer.Schema, elements...)
		w.footer.ColumnOrders = append(w.footer.ColumnOrders, format.ColumnOrder{Value: &format.TypeDefinedOrder{}})
	}
	return w
}

// Write adds every row of b, whatever its Op. A cell that is not Present is NULL.
func (w *Writer) Write(b *change.Batch) {
	for i := range w.columns {
		w.columns[i].write(&b.Columns[i])
	}
	w.footer.NumRows += int64(b.Len())
}

// Rows returns the number of rows so far.
func (w *Writer) Rows() int64 { return w.footer.NumRows }

// Size returns about how many bytes the file, and so the writer, takes so far.
func (w *Writer) Size() int64 {
	var size int64
	for i := range w.columns {
		size += w.columns[i].size + int64(cap(w.columns[i].page.values))
	}
	return size
}

// Finish writes the file, and returns its description without a path.
func (w *Writer) Finish(to io.Writer) (Info, error) {
	out := bufio.NewWriterSize(to, int(min(256<<10, w.Size()+4096))) // it keeps the first error for Flush
	_, _ = out.WriteString(magic)
	info := Info{Size: int64(len(magic)), Rows: w.Rows()}
	group := format.RowGroup{NumRows: w.Rows(), FileOffset: info.Size}
	for i := range w.columns {
		c := &w.columns[i]
		meta := c.finish(info.Size)
		for _, page := range c.pages {
			_, _ = out.Write(page)
		}
		info.Size, info.Columns = info.Size+c.size, append(info.Columns, c.bounds.stats())
		group.Columns = append(group.Columns, format.ColumnChunk{MetaData: meta})
		group.TotalByteSize += meta.TotalUncompressedSize
		group.TotalCompressedSize += c.size
	}
	if w.pages.err != nil {
		return Info{}, w.pages.err
	}

	var tail bytes.Buffer
	encoder := thrift.NewEncoder(new(thrift.CompactProtocol).NewWriter(&tail))
	for i := range w.columns {
		start := tail.Len()
		if err := encoder.Encode(&format.OffsetIndex{PageLocations: w.columns[i].locations}); err != nil {
			return Info{}, err
		}
		group.Columns[i].OffsetIndexOffset, group.Columns[i].OffsetIndexLength = info.Size+int64(start), int32(tail.Len()-start)
	}
	start := tail.Len()
	w.footer.RowGroups = []format.RowGroup{group}
	if err := encoder.Encode(&w.footer); err != nil {
		return Info{}, err
	}
	n, _ := out.Write(append(binary.LittleEndian.AppendUint32(tail.Bytes(), uint32(tail.Len()-start)), magic...))
	info.Size += int64(n)
	return info, out.Flush()
}
