package delta

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/RoaringBitmap/roaring/v2"
	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/google/uuid"
	"gocloud.dev/blob"
	"gocloud.dev/blob/driver"
	"gocloud.dev/blob/memblob"
	"gocloud.dev/gcerrors"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/lake"
	"github.com/tailrace/tailrace/internal/lake/datafile"
	"github.com/tailrace/tailrace/internal/lake/disk"
)

const (
	testDir = "shop/orders/"
	day     = 24 * time.Hour
)

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

func wantFault(t testing.TB, err error, class change.Class) {
	t.Helper()
	if err == nil || change.ClassOf(err) != class || class == change.StopTable && change.FixOf(err) == "" {
		t.Fatalf("got %v (class %d, fix %q), want class %d", err, change.ClassOf(err), change.FixOf(err), class)
	}
}

func column(name string, kind change.Kind) change.Column {
	return change.Column{Name: name, Type: change.Type{Kind: kind}}
}

func i64(n int64) []byte { return binary.LittleEndian.AppendUint64(nil, uint64(n)) }

func i32(n int32) []byte { return binary.LittleEndian.AppendUint32(nil, uint32(n)) }

// writer is a table and one Log of it. Its first column is always the integer id.
type writer struct {
	*tableLog
	t      testing.TB
	ctx    context.Context
	schema *change.Schema
	// folder is the table's place on disk, if it has one.
	folder string
}

func newWriter(t testing.TB, bucket *blob.Bucket, more ...change.Column) *writer {
	schema := &change.Schema{Columns: append([]change.Column{column("id", change.Int64)}, more...)}
	w := &writer{tableLog: New(bucket, day).Log(testDir).(*tableLog), t: t, ctx: t.Context(), schema: schema}
	must(w.Refresh(w.ctx))
	return w
}

func inMemory(t testing.TB) *writer { return newWriter(t, memblob.OpenBucket(nil)) }

func onDisk(t testing.TB, more ...change.Column) *writer {
	dir := t.TempDir()
	w := newWriter(t, must(disk.Open(dir)), more...)
	w.folder = filepath.Join(dir, testDir)
	return w
}

// open returns the table as another process would see it.
func (w *writer) open() (*writer, error) {
	other := *w
	other.tableLog = w.Log(testDir).(*tableLog)
	_, err := other.Refresh(w.ctx)
	return &other, err
}

func (w *writer) extend(more ...change.Column) {
	w.schema = &change.Schema{Columns: slices.Concat(w.schema.Columns, more)}
}

// fileOf writes a data file. A nil cell, and one past the end of its row, is NULL.
func (w *writer) fileOf(path string, rows ...[][]byte) datafile.Info {
	b := change.NewBatch(w.schema)
	for _, row := range rows {
		for c := range b.Columns {
			if c < len(row) && row[c] != nil {
				b.Columns[c].Append(row[c])
			} else {
				b.Columns[c].AppendEmpty(change.Null)
			}
		}
		b.Ops = append(b.Ops, change.Insert)
	}
	var out bytes.Buffer
	file := datafile.NewWriter(w.schema, w.Fields(w.schema))
	file.Write(b)
	info := must(file.Finish(&out))
	info.Path = path
	w.put(path, out.String())
	return info
}

func newPath() string { return "part-" + uuid.NewString() + ".parquet" }

func (w *writer) file(ids ...int64) datafile.Info {
	var rows [][][]byte
	for _, id := range ids {
		rows = append(rows, [][]byte{i64(id)})
	}
	return w.fileOf(newPath(), rows...)
}

// blank is a file that nobody will read.
func (w *writer) blank(rows int64) datafile.Info {
	info := datafile.Info{Path: newPath(), Size: 1, Rows: rows}
	w.put(info.Path, "x")
	return info
}

func (w *writer) put(path, text string) { check(w.write(w.ctx, path, []byte(text), false)) }

func (w *writer) has(path string) bool { return must(w.bucket.Exists(w.ctx, w.dir+path)) }

// foreign commits as another engine would, after the version that w has.
func (w *writer) foreign(lines string) { w.put(entryPath(w.now.version+1), lines) }

func (w *writer) try(c lake.Commit) error {
	c.Schema, c.State = w.schema, fmt.Appendf(nil, `{"at":%d}`, w.now.version+1)
	return w.Commit(w.ctx, c)
}

func (w *writer) commit(c lake.Commit) { check(w.try(c)) }

func (w *writer) add(files ...datafile.Info) { w.commit(lake.Commit{Add: files}) }

func deleting(f datafile.Info, rows ...uint32) lake.Commit {
	return lake.Commit{Delete: map[string]*roaring.Bitmap{f.Path: roaring.BitmapOf(rows...)}}
}

func (w *writer) checkpoint() { check(w.writeCheckpoint(w.ctx, w.now)) }

func (w *writer) live(path string) lake.File {
	return w.Files()[slices.IndexFunc(w.Files(), func(f lake.File) bool { return f.Path == path })]
}

// wantNoForeign also checks that a fresh Log sees what w does.
func (w *writer) wantNoForeign() {
	w.t.Helper()
	fresh := must(w.open())
	equal(w.t, "files", fresh.Files(), w.Files())
	equal(w.t, "state", string(fresh.State()), string(w.State()))
	for _, log := range []*writer{w, fresh} {
		removed, added, err := log.Foreign(w.ctx)
		check(err)
		equal(w.t, "foreign files", append(removed, added...), nil)
	}
}

// spy passes requests on to a bucket, after a hook that may fail them.
type spy struct {
	driver.Bucket
	inner *blob.Bucket
	hook  func(op, key string) error
}

func spyOn(inner *blob.Bucket, hook func(op, key string) error) *blob.Bucket {
	return blob.NewBucket(&spy{inner: inner, hook: hook})
}

func (s *spy) ErrorCode(err error) gcerrors.ErrorCode { return gcerrors.Code(err) }

func (s *spy) Attributes(ctx context.Context, key string) (*driver.Attributes, error) {
	if err := s.hook("head", key); err != nil {
		return nil, err
	}
	a, err := s.inner.Attributes(ctx, key)
	if err != nil {
		return nil, err
	}
	return &driver.Attributes{Size: a.Size, ModTime: a.ModTime}, nil
}

type spyReader struct{ *blob.Reader }

func (r spyReader) Attributes() *driver.ReaderAttributes {
	return &driver.ReaderAttributes{Size: r.Size()}
}

func (s *spy) NewRangeReader(ctx context.Context, key string, offset, length int64, _ *driver.ReaderOptions) (driver.Reader, error) {
	if err := s.hook("get", key); err != nil {
		return nil, err
	}
	r, err := s.inner.NewRangeReader(ctx, key, offset, length, nil)
	return spyReader{r}, err
}

type spyWriter struct {
	bytes.Buffer
	close func([]byte) error
}

func (w *spyWriter) Close() error { return w.close(w.Bytes()) }

func (s *spy) NewTypedWriter(ctx context.Context, key, _ string, opts *driver.WriterOptions) (driver.Writer, error) {
	return &spyWriter{close: func(data []byte) error {
		if err := s.hook("put", key); err != nil {
			return err
		}
		if err := s.inner.WriteAll(ctx, key, data, &blob.WriterOptions{IfNotExist: opts.IfNotExist}); err != nil {
			return err
		}
		return s.hook("reply", key)
	}}, nil
}

func (s *spy) Delete(ctx context.Context, key string, _ *driver.DeleteOptions) error {
	if err := s.hook("delete", key); err != nil {
		return err
	}
	return s.inner.Delete(ctx, key)
}

func (s *spy) ListPaged(ctx context.Context, opts *driver.ListOptions) (*driver.ListPage, error) {
	if err := s.hook("list", opts.Prefix); err != nil {
		return nil, err
	}
	objects, _, err := s.inner.ListPage(ctx, blob.FirstPageToken, 1<<14, &blob.ListOptions{Prefix: opts.Prefix, Delimiter: opts.Delimiter})
	page := new(driver.ListPage)
	for _, o := range objects {
		page.Objects = append(page.Objects, &driver.ListObject{Key: o.Key, ModTime: o.ModTime, Size: o.Size, IsDir: o.IsDir})
	}
	return page, err
}
