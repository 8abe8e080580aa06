package delta

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"strings"

	"gocloud.dev/blob"
	"gocloud.dev/gcerrors"

	"github.com/tailrace/tailrace/internal/change"
)

const (
	logDir   = "_delta_log/"
	stateDir = "_tailrace/"
)

// table is a table's folder. Its methods take paths below that folder.
type table struct {
	format
	dir string
}

func entryPath(version int64) string { return fmt.Sprintf("%s%020d.json", logDir, version) }

func isMissing(err error) bool { return gcerrors.Code(err) == gcerrors.NotFound }

func isTaken(err error) bool {
	code := gcerrors.Code(err)
	return code == gcerrors.FailedPrecondition || code == gcerrors.AlreadyExists
}

func (t table) damaged(format string, args ...any) error {
	return change.Faultf(change.StopTable, "the Delta log in %s is damaged: %w", t.dir, fmt.Errorf(format, args...)).
		WithFix("restore the table's folder from a backup, or delete it so that the table is loaded again")
}

func (t table) read(ctx context.Context, path string) ([]byte, error) {
	return t.bucket.ReadAll(ctx, t.dir+path)
}

// readRange returns less than length bytes if the file ends first.
func (t table) readRange(ctx context.Context, path string, offset, length int64) ([]byte, error) {
	r, err := t.bucket.NewRangeReader(ctx, t.dir+path, offset, length, nil)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	return io.ReadAll(r)
}

// write avoids Bucket.WriteAll, which always computes an MD5.
func (t table) write(ctx context.Context, path string, data []byte, ifNotExist bool) error {
	ctx, abort := context.WithCancel(ctx)
	defer abort()
	w, err := t.bucket.NewWriter(ctx, t.dir+path, &blob.WriterOptions{IfNotExist: ifNotExist, DisableContentTypeDetection: true})
	if err != nil {
		return err
	}
	if _, err := w.Write(data); err != nil {
		abort()
		_ = w.Close()
		return err
	}
	return w.Close()
}

func (t table) delete(ctx context.Context, path string) error {
	if err := t.bucket.Delete(ctx, t.dir+path); !isMissing(err) {
		return err
	}
	return nil
}

// list returns the files directly in a folder, in order, with their paths as keys.
func (t table) list(ctx context.Context, folder string) (files []*blob.ListObject, err error) {
	for it := t.bucket.List(&blob.ListOptions{Prefix: t.dir + folder, Delimiter: "/"}); ; {
		o, err := it.Next(ctx)
		if errors.Is(err, io.EOF) {
			return files, nil
		} else if err != nil {
			return nil, err
		}
		if !o.IsDir {
			o.Key = strings.TrimPrefix(o.Key, t.dir)
			files = append(files, o)
		}
	}
}

// resolve returns the path that a URI in the log names. A bucket does not know
// its own address, so an absolute URI is matched by the table's folder, and is
// returned whole if it lies elsewhere.
func (t table) resolve(uri string) string {
	path, err := url.PathUnescape(uri)
	if err != nil {
		path = uri // some writers do not escape
	}
	if isAbsolute(uri) {
		if i := strings.LastIndex(path, "/"+t.dir); i >= 0 {
			return path[i+1+len(t.dir):]
		}
	}
	return path
}

func isAbsolute(uri string) bool { return strings.HasPrefix(uri, "/") || strings.Contains(uri, ":/") }

func isBelow(path string) bool { return fs.ValidPath(path) && !isAbsolute(path) }

func escapePath(path string) string {
	return strings.ReplaceAll((&url.URL{Path: path}).EscapedPath(), ":", "%3A")
}

// anchor recognises one version of one history by how its log file starts,
// which is with a time, an id or a file name that no other history shares.
type anchor struct{ path, head string }

const anchorBytes = 512

func newAnchor(path string, data []byte) anchor {
	return anchor{path, string(data[:min(len(data), anchorBytes)])}
}

// holds reports whether the log still has the anchor's version. The zero anchor
// is that of no table, and holds until a checkpoint lets version 0 be cleaned up.
func (t table) holds(ctx context.Context, a anchor) (bool, error) {
	if a == (anchor{}) {
		found, err := t.bucket.Exists(ctx, t.dir+hintPath)
		return !found && err == nil, err
	}
	head, err := t.readRange(ctx, a.path, 0, anchorBytes)
	if isMissing(err) {
		return false, nil
	}
	return err == nil && string(head) == a.head, err
}
