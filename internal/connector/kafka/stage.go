package kafka

import (
	"bufio"
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/klauspost/compress/s2"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// handle describes a file of staged rows: an S2 stream, which has checksums, of
// rows as change.Batch.AppendIdentity gives them, each after its length.
type handle struct {
	Format int    `json:"format"`
	File   string `json:"file"`
	Rows   int64  `json:"rows"`
	// Load is the load that the rows belong to.
	Load change.Txn `json:"load"`
}

type stager struct {
	handle
	file     *os.File
	zip      *s2.Writer
	row, buf []byte
}

func (t *target) stageDir() string { return filepath.Join(t.config.Cache, "staged") }

func (t *target) Stage(context.Context, *change.Schema) (connector.Stager, error) {
	s := &stager{handle: handle{Format: connector.Format, File: rand.Text()}}
	err := os.MkdirAll(t.stageDir(), 0o700)
	if err == nil {
		s.file, err = os.OpenFile(filepath.Join(t.stageDir(), s.File), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	}
	if err != nil {
		return nil, stageFault(err)
	}
	s.zip = s2.NewWriter(s.file, s2.WriterConcurrency(1), s2.WriterBlockSize(256<<10))
	return s, nil
}

func stageFault(err error) error {
	if err == nil {
		return nil
	}
	return change.Faultf(change.Passing, "stage loaded rows: %w", err).WithFix("make room there, or set TAILRACE_HOME to a folder that has room for the table")
}

func (s *stager) Write(_ context.Context, b *change.Batch) error {
	if len(b.Origins) > 0 {
		s.Load = b.Origins[0].Txn
	}
	all := b.Schema.All()
	s.buf = s.buf[:0]
	for row := range b.Len() {
		s.row = b.AppendIdentity(s.row[:0], row, all)
		s.buf = append(binary.AppendUvarint(s.buf, uint64(len(s.row))), s.row...)
	}
	s.Rows += int64(b.Len())
	_, err := s.zip.Write(s.buf)
	return stageFault(err)
}

// Finish does not sync the file: one that a crash has cut short is found out when it is read.
func (s *stager) Finish(context.Context) (connector.Staged, error) {
	text, err := json.Marshal(s.handle)
	if err = errors.Join(err, s.zip.Close(), s.file.Close()); err != nil {
		return "", stageFault(err)
	}
	s.file = nil
	return connector.Staged(text), nil
}

func (s *stager) Abort() {
	if s.file != nil {
		_ = s.file.Close()
		_ = os.Remove(s.file.Name()) // or the next claim sweeps it away
		s.file = nil
	}
}

func errStageLost(cause error) error {
	return change.Faultf(change.Reload, "its staged rows are lost: %w", cause)
}

func (t *target) path(h *handle) string { return filepath.Join(t.stageDir(), filepath.Base(h.File)) }

// readStaged emits the rows of some files as Inserts.
func (t *target) readStaged(s *change.Schema, handles []*handle, emit connector.Emit) error {
	out := batcher{change.NewBatch(s), emit}
	zip := s2.NewReader(nil)
	for _, h := range handles {
		file, err := os.Open(t.path(h))
		if err != nil {
			return errStageLost(err)
		}
		zip.Reset(file)
		err = out.read(bufio.NewReaderSize(zip, 64<<10), h.Rows)
		if _ = file.Close(); err != nil {
			return err
		}
	}
	return out.flush()
}

func (b batcher) read(r *bufio.Reader, rows int64) error {
	var row []byte
	for range rows {
		size, err := binary.ReadUvarint(r)
		if err == nil {
			row = slices.Grow(row[:0], int(size))[:size]
			_, err = io.ReadFull(r, row)
		}
		if err != nil {
			return errStageLost(err)
		}
		if err := b.add(row); err != nil {
			return err
		}
	}
	return nil
}

// batcher makes batches of Inserts from rows as change.Batch.AppendIdentity gives them for all columns.
type batcher struct {
	batch *change.Batch
	emit  connector.Emit
}

func (b batcher) add(row []byte) error {
	if appendRow(b.batch, change.Insert, row); b.batch.Size() >= connector.BatchBytes {
		return b.flush()
	}
	return nil
}

func (b batcher) flush() error {
	if b.batch.Len() == 0 {
		return nil
	}
	defer b.batch.Truncate(0)
	return b.emit(b.batch)
}

func appendRow(b *change.Batch, op change.Op, row []byte) {
	for c := range b.Columns {
		column, head := binary.Uvarint(row)
		if head <= 0 || column != uint64(c) {
			b.Columns[c].AppendEmpty(change.Null)
			continue
		}
		size, n := binary.Uvarint(row[head:])
		row = row[head+n:]
		b.Columns[c].Append(row[:size])
		row = row[size:]
	}
	b.Ops = append(b.Ops, op)
}

func (t *target) Discard(_ context.Context, _ change.Name, staged []connector.Staged) error {
	return t.discard(staged)
}

func (t *target) discard(staged []connector.Staged) error {
	var errs []error
	for _, text := range staged {
		h, err := connector.Decode[handle]([]byte(text))
		if err == nil {
			err = os.Remove(t.path(h))
		}
		if !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// sweep removes the files that earlier runs staged and no checkpoint names. A failure only leaves them there.
func (t *target) sweep() {
	files, _ := os.ReadDir(t.stageDir())
	if len(files) == 0 {
		return
	}
	named := map[string]bool{}
	for _, key := range t.tables.keys() {
		if state, _ := t.stored(key); state != nil && state.Checkpoint.Load != nil {
			for _, text := range state.Checkpoint.Load.Staged {
				if h, err := connector.Decode[handle]([]byte(text)); err == nil {
					named[h.File] = true
				}
			}
		}
	}
	for _, file := range files {
		if !named[file.Name()] {
			_ = os.Remove(filepath.Join(t.stageDir(), file.Name()))
		}
	}
}
