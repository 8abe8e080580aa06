package cloud

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"time"

	"gocloud.dev/blob"
	"gocloud.dev/blob/driver"
)

// bucket is a driver around a store's own. It bounds uploads, settles lost
// replies, and replaces the driver's errors: see explain.
type bucket struct {
	*client
	location Location
	// uploads has an element for each large upload under way.
	uploads chan struct{}
}

func (b *bucket) Attributes(ctx context.Context, key string) (*driver.Attributes, error) {
	a, err := b.Bucket.Attributes(ctx, key)
	if err != nil {
		return nil, b.explain(ctx, reading, err)
	}
	return &driver.Attributes{ModTime: a.ModTime, Size: a.Size, Metadata: a.Metadata}, nil
}

func (b *bucket) ListPaged(ctx context.Context, o *driver.ListOptions) (*driver.ListPage, error) {
	token := o.PageToken
	if len(token) == 0 {
		token = blob.FirstPageToken
	}
	objects, next, err := b.ListPage(ctx, token, 1000, &blob.ListOptions{Prefix: o.Prefix, Delimiter: o.Delimiter})
	if err != nil {
		return nil, b.explain(ctx, listing, err)
	}
	page := &driver.ListPage{NextPageToken: next}
	for _, o := range objects {
		page.Objects = append(page.Objects, &driver.ListObject{Key: o.Key, ModTime: o.ModTime, Size: o.Size, MD5: o.MD5, IsDir: o.IsDir})
	}
	return page, nil
}

type reader struct {
	io.ReadCloser
	attributes driver.ReaderAttributes
	explain    func(error) error
}

func (r *reader) Read(p []byte) (int, error) {
	n, err := r.ReadCloser.Read(p)
	if err != nil && err != io.EOF { //nolint:errorlint // a wrapped EOF is a broken connection
		err = r.explain(err)
	}
	return n, err
}

func (r *reader) Attributes() *driver.ReaderAttributes { return &r.attributes }

func (r *reader) As(any) bool { return false }

func (b *bucket) NewRangeReader(ctx context.Context, key string, offset, length int64, _ *driver.ReaderOptions) (driver.Reader, error) {
	explain := func(err error) error { return b.explain(ctx, reading, err) }
	r, err := b.Bucket.NewRangeReader(ctx, key, offset, length, nil)
	if err == nil {
		return &reader{r, driver.ReaderAttributes{ModTime: r.ModTime(), Size: r.Size()}, explain}, nil
	}
	if b.reply(err).status == http.StatusRequestedRangeNotSatisfiable { // the file ends first
		return &reader{ReadCloser: io.NopCloser(strings.NewReader(""))}, nil
	}
	return nil, explain(err)
}

// Delete has a time limit of its own, because clean-up runs after its caller's context has ended.
func (b *bucket) Delete(ctx context.Context, key string, _ *driver.DeleteOptions) error {
	ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
	defer cancel()
	if b.remove != nil {
		return b.explain(ctx, deleting, b.remove(ctx, key))
	}
	return b.explain(ctx, deleting, b.Bucket.Delete(ctx, key))
}

func (b *bucket) Copy(context.Context, string, string, *driver.CopyOptions) error {
	return errors.ErrUnsupported
}

func (b *bucket) SignedURL(context.Context, string, *driver.SignedURLOptions) (string, error) {
	return "", errors.ErrUnsupported
}
