package compare

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"unsafe"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// Spool keeps rows to be read again in order, with their Ops and without their
// Origins. Those beyond its memory go to a scratch file that has no name, so a
// crash leaves nothing behind. Add may be called from several goroutines.
type Spool struct {
	scratch Scratch

	mu      sync.Mutex
	held    *change.Batch
	file    *os.File
	written int64
	batches int
}

// NewSpool returns an empty spool, which holds about scratch.Memory in memory.
func NewSpool(s *change.Schema, scratch Scratch) *Spool {
	return &Spool{scratch: scratch, held: change.NewBatch(s)}
}

// Add appends the rows of b, which it neither changes nor keeps.
func (s *Spool) Add(b *change.Batch) error { return s.addRange(b, 0, b.Len()) }

func (s *Spool) addRange(b *change.Batch, i, j int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	limit := min(s.scratch.Memory, maxHeld)
	if s.file != nil {
		limit = min(limit, connector.BatchBytes/2)
	}
	if s.held.Len() == 0 && j-i == b.Len() && int64(b.Size()) >= limit {
		return s.write(b)
	}
	s.held.AppendRange(b, i, j)
	if int64(s.held.Size()) < limit {
		return nil
	}
	first := s.file == nil
	err := inPieces(s.held, s.write)
	s.held.Truncate(0)
	if first {
		s.held = change.NewBatch(s.held.Schema)
	}
	return err
}

func (s *Spool) write(b *change.Batch) (err error) {
	if s.file == nil {
		if s.file, err = createUnnamed(s.scratch.Dir); err != nil {
			return s.fault(err)
		}
	}
	w := bufio.NewWriter(s.file)
	s.written += put(w, b.Ops)
	for _, v := range b.Columns {
		s.written += put(w, v.States) + put(w, v.Ends) + put(w, v.Data)
	}
	s.batches++
	return s.fault(w.Flush())
}

// Read emits all rows added so far. It may be called many times, but not during Add.
func (s *Spool) Read(emit connector.Emit) error {
	if s.batches > 0 {
		r := bufio.NewReader(io.NewSectionReader(s.file, 0, s.written))
		b := change.NewBatch(s.held.Schema)
		for range s.batches {
			err := get(r, &b.Ops)
			for c := 0; c < len(b.Columns) && err == nil; c++ {
				err = getVector(r, &b.Columns[c])
			}
			if err != nil {
				return s.fault(err)
			}
			if err := emit(b); err != nil {
				return err
			}
		}
	}
	return inPieces(s.held, emit)
}

// Close drops the rows.
func (s *Spool) Close() {
	if s.file != nil {
		_ = s.file.Close()
		_ = os.Remove(s.file.Name()) // for systems that cannot remove an open file
	}
	s.file, s.batches, s.written, s.held = nil, 0, 0, change.NewBatch(s.held.Schema)
}

func (s *Spool) fault(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("keep rows in the scratch folder %s: %w", s.scratch.Dir, err)
}

func createUnnamed(dir string) (*os.File, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	f, err := os.CreateTemp(dir, "rows-")
	if err == nil {
		_ = os.Remove(f.Name()) // Close tries again
	}
	return f, err
}

// inPieces emits copies of the rows of b in batches of about connector.BatchBytes.
func inPieces(b *change.Batch, emit connector.Emit) error {
	piece := change.NewBatch(b.Schema)
	step := max(1, b.Len()/(b.Size()/connector.BatchBytes+1))
	for i := 0; i < b.Len(); i += step {
		piece.Truncate(0)
		piece.AppendRange(b, i, min(i+step, b.Len()))
		if err := emit(piece); err != nil {
			return err
		}
	}
	return nil
}

// raw returns the memory of values. Only the process that wrote a scratch file reads it.
func raw[T ~uint8 | ~uint32](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(T(0))))
}

// put returns the bytes written. An error stays in w until it is flushed.
func put[T ~uint8 | ~uint32](w *bufio.Writer, values []T) int64 {
	head, _ := w.Write(binary.AppendUvarint(w.AvailableBuffer(), uint64(len(values))))
	body, _ := w.Write(raw(values))
	return int64(head + body)
}

func get[T ~uint8 | ~uint32](r *bufio.Reader, values *[]T) error {
	n, err := binary.ReadUvarint(r)
	if err == nil {
		*values = slices.Grow((*values)[:0], int(n))[:n]
		_, err = io.ReadFull(r, raw(*values))
	}
	return err
}

func getVector(r *bufio.Reader, v *change.Vector) error {
	if err := get(r, &v.States); err != nil {
		return err
	}
	if err := get(r, &v.Ends); err != nil {
		return err
	}
	return get(r, &v.Data)
}
