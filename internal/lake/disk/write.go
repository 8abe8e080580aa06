package disk

import (
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"syscall"

	"gocloud.dev/blob/driver"

	"github.com/tailrace/tailrace/internal/change"
)

// TempPrefix starts the name of a file that is being written, or whose writer
// was killed. Such files are listed like any other, so that they can be deleted.
const TempPrefix = ".tailrace-tmp-"

// writeBackBytes is how much a file grows before the disk is asked to start on it.
const writeBackBytes = 4 << 20

type writer struct {
	ctx        context.Context
	temp       *os.File
	path       string
	ifNotExist bool
	// size counts the bytes written, and started those whose write-back has begun.
	size, started int64
	err           error
}

func (b *bucket) NewTypedWriter(ctx context.Context, key, _ string, opts *driver.WriterOptions) (driver.Writer, error) {
	path, err := b.path(key)
	if err := errors.Join(err, ctx.Err()); err != nil {
		return nil, err
	}
	dir := filepath.Dir(path)
	b.making.Lock()
	err = makeDir(dir)
	b.making.Unlock()
	if err != nil {
		return nil, explain(err)
	}
	// The name holds no part of the key, which a reader might take for a log version.
	temp, err := os.OpenFile(filepath.Join(dir, TempPrefix+rand.Text()), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return nil, explain(err)
	}
	return &writer{ctx: ctx, temp: temp, path: path, ifNotExist: opts.IfNotExist}, nil
}

func (w *writer) Write(p []byte) (n int, err error) {
	if w.err == nil {
		w.err = w.ctx.Err()
	}
	if w.err != nil {
		return 0, w.err
	}
	n, w.err = w.temp.Write(p)
	if w.size += int64(n); w.size-w.started >= writeBackBytes {
		startWriteBack(w.temp, w.started, w.size-w.started)
		w.started = w.size
	}
	return n, explain(w.err)
}

// explain says what to do about a full disk. The fault passes, since room may be made.
func explain(err error) error {
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) || errors.Is(err, syscall.EFBIG) {
		return &change.Fault{Class: change.Passing, Err: err, Fix: "make room on that disk, or raise this user's limit; the source keeps the changes meanwhile"}
	}
	return err
}

// Close gives the file its name, unless a Write failed or the context has ended.
func (w *writer) Close() error {
	err := w.finish()
	if err == nil {
		err = w.name()
	}
	if err != nil || w.ifNotExist {
		_ = os.Remove(w.temp.Name()) // one that stays is only litter
	}
	if err != nil {
		return explain(err)
	}
	return syncDir(filepath.Dir(w.path))
}

func (w *writer) finish() error {
	if w.err == nil && w.ctx.Err() == nil {
		w.err = w.temp.Sync()
	}
	closed := w.temp.Close()
	if w.err != nil {
		return w.err
	}
	return errors.Join(closed, w.ctx.Err())
}

func (w *writer) name() error {
	if !w.ifNotExist {
		return os.Rename(w.temp.Name(), w.path)
	}
	err := os.Link(w.temp.Name(), w.path)
	if errors.Is(err, fs.ErrExist) {
		return errTaken
	}
	return err
}

// makeDir is os.MkdirAll, made durable.
func makeDir(dir string) error {
	parent := filepath.Dir(dir)
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) || parent == dir {
		return err
	}
	if err := makeDir(parent); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o777); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return syncDir(parent)
}

func syncDir(dir string) error {
	if runtime.GOOS == "windows" {
		return nil // Windows cannot flush a folder that is open for reading.
	}
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}
