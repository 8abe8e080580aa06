package lake

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"math"
	"syscall"

	"github.com/RoaringBitmap/roaring/v2"
	"github.com/google/uuid"
	"gocloud.dev/blob"
	"gocloud.dev/gcerrors"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/lake/datafile"
)

// store reads and writes the data files of one table. It needs no lock.
type store struct {
	lake *Target
	dir  string
}

// classify gives an error that only the user can mend the class given.
func classify(err error, class change.Class) error {
	if f, ok := errors.AsType[*change.Fault](err); ok && f.Class == change.StopJob {
		return f // without what package blob puts before it
	}
	refused := errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.ENOTDIR) || gcerrors.Code(err) == gcerrors.PermissionDenied
	if refused && change.ClassOf(err) == change.Passing {
		return change.Faultf(class, "the target refuses access: %w", err).WithFix("make it a folder that this user can read and write")
	}
	return err
}

func newPath() string { return "part-" + uuid.NewString() + ".snappy.parquet" }

func (s store) newWriter(schema *change.Schema) *datafile.Writer {
	return datafile.NewWriter(schema, s.lake.Format.Fields(schema))
}

// put stores a file durably.
func (s store) put(ctx context.Context, path string, file *datafile.Writer) (datafile.Info, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	out, err := s.lake.Bucket.NewWriter(ctx, s.dir+path, &blob.WriterOptions{ContentType: "application/octet-stream"})
	if err != nil {
		return datafile.Info{}, err
	}
	info, err := file.Finish(out)
	if err != nil {
		cancel() // so that Close stores nothing
	}
	info.Path = path
	return info, cmp.Or(err, out.Close())
}

// discard deletes files that no commit names. Vacuum takes any that stay.
func (s store) discard(paths []string) {
	for _, path := range paths {
		if err := s.lake.Bucket.Delete(context.Background(), s.dir+path); err != nil && gcerrors.Code(err) != gcerrors.NotFound {
			return // a store that is down would make each one wait
		}
	}
}

func paths(files []datafile.Info) []string {
	paths := make([]string, len(files))
	for i, f := range files {
		paths[i] = f.Path
	}
	return paths
}

// openFile is a data file being read.
type openFile struct {
	*datafile.Reader
	ctx    context.Context
	lake   *Target
	key    string
	nearby nearby
	failed error // the store's last error
	passed error
}

func (s store) open(ctx context.Context, schema *change.Schema, f File, bufferBytes int) (*openFile, error) {
	o := &openFile{ctx: ctx, lake: s.lake, key: s.dir + f.Path, nearby: nearby{credit: f.Size}}
	var err error
	o.Reader, err = datafile.Open(o, f.Size, schema, s.lake.Format.Fields(schema), bufferBytes)
	if err != nil {
		o.nearby.close()
	}
	return o, o.explain(err)
}

func (o *openFile) Close() {
	o.Reader.Close()
	o.nearby.close()
}

func (o *openFile) ReadAt(p []byte, offset int64) (int, error) {
	if o.lake.Remote && o.nearby.file == nil {
		if err := o.copyIfDue(len(p)); err != nil {
			o.failed = err
			return 0, err
		}
	}
	if o.nearby.file != nil {
		return o.readNearby(p, offset)
	}
	r, err := o.lake.Bucket.NewRangeReader(o.ctx, o.key, offset, int64(len(p)), nil)
	if err != nil {
		o.failed = err
		return 0, err
	}
	defer r.Close()
	n, err := io.ReadFull(r, p)
	if err != nil && offset+int64(n) < r.Size() {
		o.failed = err
	}
	return n, err
}

// pass notes an error that is not the file's.
func (o *openFile) pass(err error) error {
	o.passed = err
	return err
}

// explain tells a store that failed from a file that is gone or damaged.
func (o *openFile) explain(err error) error {
	switch {
	case err == nil, o.passed != nil:
		return err
	case o.failed != nil && gcerrors.Code(o.failed) != gcerrors.NotFound:
		return o.failed
	default:
		return change.Faultf(change.Reload, "the data file %s is missing or damaged: %w", o.key, err)
	}
}

// scan passes on some columns of a file's rows, deleted ones too.
func (s store) scan(ctx context.Context, schema *change.Schema, f File, columns []int, emit func(first uint32, b *change.Batch) error) error {
	return s.read(ctx, schema, f, len(columns), func(file *openFile) error {
		return file.Scan(columns, func(first int64, b *change.Batch) error { return file.pass(emit(uint32(first), b)) })
	})
}

// pick passes on some columns of some of a file's rows, in order.
func (s store) pick(ctx context.Context, schema *change.Schema, f File, rows *roaring.Bitmap, columns []int, emit connector.Emit) error {
	spread := len(columns)
	if int64(rows.GetCardinality())*1000 < f.Rows {
		spread = math.MaxInt // reading ahead would fetch only pages that are not needed
	}
	return s.read(ctx, schema, f, spread, func(file *openFile) error {
		return file.Pick(roaring.Values(rows), columns, func(b *change.Batch) error { return file.pass(emit(b)) })
	})
}

// read shares a fixed amount of read-ahead among that many columns.
func (s store) read(ctx context.Context, schema *change.Schema, f File, columns int, use func(*openFile) error) error {
	file, err := s.open(ctx, schema, f, min(1<<20, max(32<<10, 4<<20/columns)))
	if err != nil {
		return err
	}
	defer file.Close()
	return file.explain(use(file))
}

// scanLive emits the rows of parts that are not deleted, in order.
func (s store) scanLive(ctx context.Context, schema *change.Schema, parts []part, emit connector.Emit) error {
	live := change.NewBatch(schema)
	for _, p := range parts {
		err := s.scan(ctx, schema, p.File, schema.All(), func(first uint32, b *change.Batch) error {
			if !p.dead.IntersectsWithInterval(uint64(first), uint64(first)+uint64(b.Len())) {
				return emit(b)
			}
			live.Reshape(schema)
			appendLive(live, b, first, p.dead)
			return emit(live)
		})
		if err != nil {
			return err
		}
	}
	return nil
}
