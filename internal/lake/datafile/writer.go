package datafile

import (
	"bytes"
	"encoding/binary"
	"io"

	"github.com/parquet-go/parquet-go/encoding/thrift"
	"github.com/parquet-go/parquet-go/format"

	"github.com/tailrace/tailrace/internal/change"
)

const magic = "PAR1"

// Writer writes one file. Vectors are nearly in Parquet's plain encoding
// already, so it builds pages from them directly, several times faster than
// passing each value through parquet-go's column writers.
type Writer struct {
	// RowGroupBytes is about the most that is held in memory. It may be set before the first Write.
	RowGroupBytes int

	out     io.Writer
	offset  int64
	columns []columnWriter
	pages   pageEncoder
	footer  format.FileMetaData
	indexes []format.OffsetIndex
	rows    int64 // in the open row group
	held    int
}

// NewWriter starts a file for rows of s, whose columns it names as fields does.
func NewWriter(out io.Writer, s *change.Schema, fields []Field) *Writer {
	w := &Writer{RowGroupBytes: 16 << 20, out: out, columns: make([]columnWriter, len(s.Columns))}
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
func (w *Writer) Write(b *change.Batch) error {
	buffered := 0
	for i := range w.columns {
		c := &w.columns[i]
		c.write(&b.Columns[i])
		buffered += len(c.chunk)
	}
	w.held = max(w.held, buffered)
	w.rows += int64(b.Len())
	if buffered >= w.RowGroupBytes {
		return w.flushRowGroup()
	}
	return w.pages.err
}

// Held returns about how much memory the writer has taken.
func (w *Writer) Held() int { return w.held + len(w.columns)*w.columns[0].pageBytes }

// Size returns the bytes written out so far.
func (w *Writer) Size() int64 { return w.offset }

func (w *Writer) put(p []byte) error {
	if w.offset == 0 {
		w.offset = int64(len(magic))
		if _, err := io.WriteString(w.out, magic); err != nil {
			return err
		}
	}
	w.offset += int64(len(p))
	_, err := w.out.Write(p)
	return err
}

func (w *Writer) flushRowGroup() error {
	if w.rows == 0 {
		return nil
	}
	start := max(w.offset, int64(len(magic)))
	group := format.RowGroup{NumRows: w.rows, FileOffset: start, Ordinal: int16(len(w.footer.RowGroups))}
	for i := range w.columns {
		data, meta, index := w.columns[i].finishChunk(start + group.TotalCompressedSize)
		if err := w.put(data); err != nil {
			return err
		}
		group.Columns = append(group.Columns, format.ColumnChunk{MetaData: meta})
		group.TotalByteSize += meta.TotalUncompressedSize
		group.TotalCompressedSize += meta.TotalCompressedSize
		w.indexes = append(w.indexes, index)
	}
	w.footer.RowGroups = append(w.footer.RowGroups, group)
	w.footer.NumRows += w.rows
	w.rows = 0
	return w.pages.err
}

// Close writes the footer, and returns the file's description without a path.
func (w *Writer) Close() (Info, error) {
	if err := w.flushRowGroup(); err != nil {
		return Info{}, err
	}
	var tail bytes.Buffer
	encoder := thrift.NewEncoder(new(thrift.CompactProtocol).NewWriter(&tail))
	for i := range w.indexes {
		chunk := &w.footer.RowGroups[i/len(w.columns)].Columns[i%len(w.columns)]
		start := tail.Len()
		if err := encoder.Encode(&w.indexes[i]); err != nil {
			return Info{}, err
		}
		chunk.OffsetIndexOffset, chunk.OffsetIndexLength = w.offset+int64(start), int32(tail.Len()-start)
	}
	start := tail.Len()
	if err := encoder.Encode(&w.footer); err != nil {
		return Info{}, err
	}
	if err := w.put(append(binary.LittleEndian.AppendUint32(tail.Bytes(), uint32(tail.Len()-start)), magic...)); err != nil {
		return Info{}, err
	}
	info := Info{Size: w.offset, Rows: w.footer.NumRows}
	for i := range w.columns {
		info.Columns = append(info.Columns, w.columns[i].file.stats())
	}
	return info, nil
}
