// Package disk is a blob driver for a local folder. Unlike fileblob, its writes
// are durable, and create-if-absent holds between processes.
package disk

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"sync"
	"syscall"

	"gocloud.dev/blob"
	"gocloud.dev/blob/driver"
	"gocloud.dev/gcerrors"
)

const contentType = "application/octet-stream"

var (
	errTaken = errors.New("the file already exists")
	errKey   = errors.New("it is not a path below the folder")
)

// Open returns the bucket whose keys are the slash-separated paths below dir.
// It creates nothing: folders are made by the first write into them.
func Open(dir string) (*blob.Bucket, error) {
	root, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	return blob.NewBucket(&bucket{root: root}), nil
}

type bucket struct {
	root string
	// making keeps a write out of a new folder until that folder is durable.
	making sync.Mutex
}

func (b *bucket) path(key string) (string, error) {
	local, err := filepath.Localize(key)
	if err != nil || key == "." {
		return "", fmt.Errorf("key %q: %w", key, errKey)
	}
	return filepath.Join(b.root, local), nil
}

// fileOnly passes on the result of a Stat, except that a folder is not found.
func fileOnly(info fs.FileInfo, err error) (fs.FileInfo, error) {
	if err == nil && info.IsDir() {
		return nil, fmt.Errorf("%s is a folder: %w", info.Name(), fs.ErrNotExist)
	}
	return info, err
}

func (b *bucket) Attributes(ctx context.Context, key string) (*driver.Attributes, error) {
	path, err := b.path(key)
	if err := errors.Join(err, ctx.Err()); err != nil {
		return nil, err
	}
	info, err := fileOnly(os.Stat(path))
	if err != nil {
		return nil, err
	}
	return &driver.Attributes{ContentType: contentType, ModTime: info.ModTime(), Size: info.Size()}, nil
}

type reader struct {
	io.Reader
	io.Closer
	attributes driver.ReaderAttributes
}

func (r *reader) Attributes() *driver.ReaderAttributes { return &r.attributes }

func (r *reader) As(any) bool { return false }

func (b *bucket) NewRangeReader(ctx context.Context, key string, offset, length int64, _ *driver.ReaderOptions) (driver.Reader, error) {
	path, err := b.path(key)
	if err := errors.Join(err, ctx.Err()); err != nil {
		return nil, err
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	info, err := fileOnly(f.Stat())
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	if length < 0 {
		length = math.MaxInt64
	}
	length = max(0, min(length, info.Size()-offset))
	attributes := driver.ReaderAttributes{ContentType: contentType, ModTime: info.ModTime(), Size: info.Size()}
	return &reader{io.NewSectionReader(f, offset, length), f, attributes}, nil
}

// Delete is not durable: after a power cut the file may be back.
func (b *bucket) Delete(ctx context.Context, key string, _ *driver.DeleteOptions) error {
	path, err := b.path(key)
	if err := errors.Join(err, ctx.Err()); err != nil {
		return err
	}
	return os.Remove(path)
}

func (b *bucket) ErrorCode(err error) gcerrors.ErrorCode {
	switch {
	case errors.Is(err, errTaken):
		return gcerrors.FailedPrecondition
	case errors.Is(err, errKey):
		return gcerrors.InvalidArgument
	case errors.Is(err, fs.ErrNotExist):
		return gcerrors.NotFound
	case errors.Is(err, fs.ErrPermission):
		return gcerrors.PermissionDenied
	case errors.Is(err, syscall.ENOSPC):
		return gcerrors.ResourceExhausted
	case errors.Is(err, errors.ErrUnsupported):
		return gcerrors.Unimplemented
	default:
		return gcerrors.Unknown
	}
}

func (b *bucket) Copy(context.Context, string, string, *driver.CopyOptions) error {
	return errors.ErrUnsupported
}

func (b *bucket) SignedURL(context.Context, string, *driver.SignedURLOptions) (string, error) {
	return "", errors.ErrUnsupported
}

func (b *bucket) As(any) bool { return false }

func (b *bucket) ErrorAs(err error, target any) bool { return errors.As(err, target) }

func (b *bucket) Close() error { return nil }
