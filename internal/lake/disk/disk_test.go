package disk_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"gocloud.dev/blob"
	"gocloud.dev/blob/memblob"
	"gocloud.dev/gcerrors"

	"github.com/tailrace/tailrace/internal/lake/disk"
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

func list(t *testing.T, b *blob.Bucket, pageSize int, opts *blob.ListOptions) (keys []string) {
	for token := blob.FirstPageToken; len(token) > 0; {
		page, next, err := b.ListPage(t.Context(), token, pageSize, opts)
		check(err)
		for _, o := range page {
			keys = append(keys, o.Key)
		}
		token = next
	}
	return keys
}

func TestWriteAndRead(t *testing.T) {
	ctx, dir := t.Context(), filepath.Join(t.TempDir(), "new", "lake")
	b := must(disk.Open(dir))
	if keys := list(t, b, 5, nil); keys != nil || must(b.Exists(ctx, "a")) {
		t.Fatalf("a missing folder holds %v", keys)
	}
	if _, err := os.Stat(filepath.Dir(dir)); !errors.Is(err, fs.ErrNotExist) {
		t.Fatalf("reading made a folder: %v", err)
	}
	const key = "a b/%41€/c"
	big := bytes.Repeat([]byte("0123456789"), 1<<20)
	check(b.WriteAll(ctx, key, []byte("old"), nil))
	check(b.WriteAll(ctx, key, big, nil))
	if !bytes.Equal(must(os.ReadFile(filepath.Join(dir, key))), big) {
		t.Error("the file differs from what was written")
	}
	size := int64(len(big))
	for _, c := range []struct {
		offset, length int64
		want           string
	}{{3, 4, "3456"}, {size - 2, -1, "89"}, {size - 2, 9, "89"}, {size + 1, 9, ""}, {0, 0, ""}} {
		r := must(b.NewRangeReader(ctx, key, c.offset, c.length, nil))
		if got := string(must(io.ReadAll(r))); got != c.want || r.Size() != size {
			t.Errorf("%v: got %q of %d bytes", c, got, r.Size())
		}
		check(r.Close())
	}
	plain := filepath.Join(dir, "plain")
	check(os.WriteFile(plain, nil, 0o666))
	if got, want := must(os.Stat(filepath.Join(dir, key))).Mode(), must(os.Stat(plain)).Mode(); got != want {
		t.Errorf("mode %v, want %v", got, want)
	}
	check(b.Delete(ctx, key))
	for _, gone := range []string{key, "a b"} {
		if _, err := b.ReadAll(ctx, gone); gcerrors.Code(err) != gcerrors.NotFound {
			t.Errorf("reading %q: %v", gone, err)
		}
	}
}

func TestOneOfManyCreatorsWins(t *testing.T) {
	dir := t.TempDir()
	errs := make([]error, 16)
	var wg sync.WaitGroup
	for i := range errs {
		wg.Go(func() {
			errs[i] = must(disk.Open(dir)).WriteAll(t.Context(), "log/0", []byte{byte(i)}, &blob.WriterOptions{IfNotExist: true})
		})
	}
	wg.Wait()
	winner := int(must(os.ReadFile(filepath.Join(dir, "log", "0")))[0])
	for i, err := range errs {
		if (i == winner) != (err == nil) || err != nil && gcerrors.Code(err) != gcerrors.FailedPrecondition {
			t.Errorf("writer %d, where %d won: %v", i, winner, err)
		}
	}
	if keys := list(t, must(disk.Open(dir)), 5, nil); len(keys) != 1 {
		t.Errorf("left %v", keys)
	}
}

func TestUnfinishedWriteIsListedThenGone(t *testing.T) {
	b := must(disk.Open(t.TempDir()))
	ctx, cancel := context.WithCancel(t.Context())
	w := must(b.NewWriter(ctx, "a", &blob.WriterOptions{DisableContentTypeDetection: true}))
	must(w.Write([]byte("half")))
	if keys := list(t, b, 5, nil); len(keys) != 1 || !strings.HasPrefix(keys[0], disk.TempPrefix) {
		t.Errorf("while writing: %v", keys)
	}
	cancel()
	if err := w.Close(); !errors.Is(err, context.Canceled) {
		t.Errorf("Close: %v", err)
	}
	if keys := list(t, b, 5, nil); keys != nil {
		t.Errorf("left %v", keys)
	}
}

func TestKeysStayBelowTheRoot(t *testing.T) {
	ctx, b := t.Context(), must(disk.Open(filepath.Join(t.TempDir(), "a", "root")))
	for _, key := range []string{"..", "../x", "a/../../x", "/x", "a//b", "a/./b", ".", "a\x00b"} {
		_, read := b.ReadAll(ctx, key)
		_, listed := b.List(&blob.ListOptions{Prefix: key + "/"}).Next(ctx)
		for _, err := range []error{read, listed, b.WriteAll(ctx, key, nil, nil), b.Delete(ctx, key)} {
			if gcerrors.Code(err) != gcerrors.InvalidArgument {
				t.Errorf("%q: %v", key, err)
			}
		}
	}
}

func TestListsAsAnObjectStore(t *testing.T) {
	b, model := must(disk.Open(t.TempDir())), memblob.OpenBucket(nil)
	for _, key := range []string{"a/b", "a/c/d", "a-b", "a.b/c", "a0", "ab/c/d/e", ".x", "é"} {
		check(b.WriteAll(t.Context(), key, nil, nil))
		check(model.WriteAll(t.Context(), key, nil, nil))
	}
	for _, prefix := range []string{"", "a", "a/", "a/c", "ab/c/", "none/", "."} {
		for _, delimiter := range []string{"", "/"} {
			opts := &blob.ListOptions{Prefix: prefix, Delimiter: delimiter}
			for _, pageSize := range []int{1, 3, 100} {
				if got, want := list(t, b, pageSize, opts), list(t, model, 100, opts); !slices.Equal(got, want) {
					t.Errorf("%+v by %d: got %v, want %v", opts, pageSize, got, want)
				}
			}
		}
	}
}
