package lake

import (
	"context"
	"errors"

	"gocloud.dev/gcerrors"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/lake/datafile"
	"github.com/tailrace/tailrace/internal/lake/keyindex"
)

// work is a table's uncommitted changes.
type work struct {
	*table
	schema *change.Schema
	// replaced is set if none of the committed files stays.
	replaced bool
	added    []datafile.Info
	// written holds the paths that are this work's to delete if it is abandoned.
	written []string
	// unused holds those that its commit leaves out.
	unused []string
	mapped int64

	// files holds every finished file by its number in the index, once that is in use.
	files map[uint32]File
	// dead holds the rows that this work deletes, by file number.
	dead places

	// New rows go to the appender until the index is in use, and then to the tail.
	appender *stager
	tail     tail
	readers  map[uint32]*openFile
	keys     []keyindex.Hash

	// overtaken is set if another writer has committed since the work began.
	overtaken bool
	failed    error
}

func (t *table) begin(ctx context.Context, s *change.Schema) error {
	if t.work != nil {
		return nil
	}
	if err := t.open(ctx); err != nil {
		return err
	}
	t.work = &work{table: t, schema: s, dead: places{}, readers: map[uint32]*openFile{}}
	return nil
}

// abandon drops the work. The index holds its changes, so that goes too.
func (t *table) abandon() {
	w := t.work
	if w == nil {
		return
	}
	w.closeReaders()
	if w.appender != nil {
		w.appender.Abort()
	}
	t.store.discard(w.written)
	if w.files != nil {
		t.dropIndex()
	}
	t.work = nil
}

func (w *work) replace(ctx context.Context, s *change.Schema, staged []connector.Staged) error {
	h, err := readHandles(staged)
	if err != nil {
		return err
	}
	for _, f := range h.Files {
		attrs, err := w.lake.Bucket.Attributes(ctx, w.store.dir+f.Path)
		if gcerrors.Code(err) == gcerrors.NotFound || err == nil && attrs.Size != f.Size {
			return change.Faultf(change.Reload, "the loaded file %s is missing or damaged", f.Path)
		} else if err != nil {
			return err
		}
	}
	t := w.table
	t.abandon()
	t.dropIndex()
	if err := t.begin(ctx, s); err != nil {
		t.work = &work{table: t, failed: err}
		return err
	}
	t.work.replaced, t.work.added, t.work.mapped = true, h.Files, h.Mapped
	return nil
}

// usable fails if the work cannot lead to a commit.
func (w *work) usable() error {
	switch {
	case w.failed != nil:
		return w.failed
	case w.overtaken:
		return connector.ErrConflict
	default:
		return nil
	}
}

// visible returns the committed files that the work builds on, and those that it has finished.
func (w *work) visible() []File {
	var files []File
	if !w.replaced {
		files = append(files, w.log.Files()...)
	}
	for _, info := range w.added {
		files = append(files, asFile(info))
	}
	return files
}

func asFile(info datafile.Info) File { return File{Path: info.Path, Size: info.Size, Rows: info.Rows} }

func (w *work) held() int {
	held := 1 << 20 * len(w.readers)
	if w.tail.rows != nil {
		held += 2*w.tail.rows.Size() + 16*len(w.tail.keys)
	}
	if w.tail.file != nil {
		held += int(w.tail.file.Size())
	}
	if w.appender != nil && w.appender.file != nil {
		held += int(w.appender.file.Size())
	}
	return held
}

// release finishes the open file, and lets go of the buffers.
func (w *work) release(ctx context.Context) error {
	w.closeReaders()
	w.keys = nil
	return errors.Join(w.finishAppending(ctx), w.finishTail(ctx))
}
