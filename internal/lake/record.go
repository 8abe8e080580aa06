package lake

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"gocloud.dev/blob"
	"gocloud.dev/gcerrors"

	"github.com/tailrace/tailrace/internal/connector"
)

// records keeps a pipeline's record as files named by their serial. Creating the
// next one if it is absent is the compare-and-swap.
type records struct {
	bucket *blob.Bucket
	dir    string

	mu    sync.Mutex
	saved int64 // the serial that this process saved last

	// listed is the newest serial of the last listing, and read the last file that was read.
	listed atomic.Int64
	read   atomic.Pointer[recordFile]
}

// recordFile is told by its stamp from a file that a removed pipeline had under that serial.
type recordFile struct {
	serial int64
	stamp  string
	data   []byte
}

func (r *records) key(serial int64) string { return fmt.Sprintf("%s%020d.json", r.dir, serial) }

// serials lists the stored serials in rising order, after a 0.
func (r *records) serials(ctx context.Context) ([]int64, error) {
	serials, _, err := r.list(ctx)
	return serials, err
}

func (r *records) list(ctx context.Context) (serials []int64, newest recordFile, err error) {
	serials = []int64{0}
	for list := r.bucket.List(&blob.ListOptions{Prefix: r.dir}); ; {
		object, err := list.Next(ctx)
		if errors.Is(err, io.EOF) {
			r.listed.Store(newest.serial)
			return serials, newest, nil
		} else if err != nil {
			return nil, newest, err
		}
		if n, err := strconv.ParseInt(strings.TrimSuffix(object.Key[len(r.dir):], ".json"), 10, 64); err == nil {
			serials = append(serials, n)
			newest = recordFile{serial: n, stamp: fmt.Sprintf("%d %d %d %x", n, object.Size, object.ModTime.UnixNano(), object.MD5)}
		}
	}
}

func (r *records) load(ctx context.Context) (*connector.Record, error) {
	for {
		_, file, err := r.list(ctx)
		if err != nil || file.serial == 0 {
			return nil, err
		}
		if last := r.read.Load(); last != nil && last.stamp == file.stamp {
			return connector.Decode[connector.Record](last.data)
		}
		file.data, err = r.bucket.ReadAll(ctx, r.key(file.serial))
		if gcerrors.Code(err) == gcerrors.NotFound {
			continue // replaced since the listing
		} else if err != nil {
			return nil, err
		}
		r.read.Store(&file)
		return connector.Decode[connector.Record](file.data)
	}
}

func (r *records) save(ctx context.Context, record *connector.Record) error {
	data, err := json.Marshal(record)
	if err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	serials, err := r.serials(ctx)
	if err != nil {
		return err
	}
	if slices.Max(serials) != record.Serial-1 {
		return connector.ErrConflict
	}
	err = r.bucket.WriteAll(ctx, r.key(record.Serial), data, &blob.WriterOptions{IfNotExist: true, ContentType: "application/json"})
	if gcerrors.Code(err) == gcerrors.FailedPrecondition {
		return connector.ErrConflict
	} else if err != nil {
		return err
	}
	// A writer that slept here may have created a serial that a later one had already deleted.
	if serials, err = r.serials(ctx); err != nil {
		return err
	} else if slices.Max(serials) != record.Serial {
		return connector.ErrConflict
	}
	r.saved = record.Serial
	// The one before stays, so that a listing made meanwhile cannot miss both.
	for _, old := range serials[1:] {
		if old < record.Serial-1 {
			_ = r.bucket.Delete(ctx, r.key(old)) // the next save tries again
		}
	}
	return nil
}

// held reports whether this process runs the pipeline, and does not only look.
func (r *records) held() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.saved > 0
}

// latest reports whether the record, when it was last listed, was one that this process saved.
func (r *records) latest() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.saved > 0 && r.saved == r.listed.Load()
}

// fence fails with connector.ErrConflict if a run after that epoch has claimed the pipeline.
func (r *records) fence(ctx context.Context, epoch int64) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	serials, err := r.serials(ctx)
	if err != nil || slices.Max(serials) == r.saved {
		return err
	}
	record, err := r.load(ctx)
	if err == nil && record != nil && record.Epoch > epoch {
		return connector.ErrConflict
	}
	return err
}
