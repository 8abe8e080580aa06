package cloud

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"gocloud.dev/blob"
	"gocloud.dev/blob/driver"

	"github.com/tailrace/tailrace/internal/change"
)

const (
	// smallBytes is the most that is sent without waiting for a turn.
	smallBytes = 1 << 20
	// partBytes is the least that S3 takes.
	partBytes     = 5 << 20
	partsInFlight = 2
	// uploadBytes is what the hungriest SDK, S3's, holds for one upload in parts.
	uploadBytes = (partsInFlight + 3) * partBytes
	// tagKey names the metadata by which a writer knows its own file.
	tagKey = "tailrace"
)

// writer sends a large file in parts as it comes. It sends a conditional one in
// a single request whatever its size, because that is what Probe has tried, and
// some stores ignore a condition on the request that joins parts.
type writer struct {
	*bucket
	ctx         context.Context
	key         string
	conditional bool
	head        []byte
	stream      *blob.Writer
}

func (b *bucket) NewTypedWriter(ctx context.Context, key, _ string, o *driver.WriterOptions) (driver.Writer, error) {
	return &writer{bucket: b, ctx: ctx, key: key, conditional: o.IfNotExist}, nil
}

func (w *writer) Write(p []byte) (int, error) {
	if w.stream == nil && (w.conditional || len(w.head)+len(p) <= smallBytes) {
		w.head = append(w.head, p...)
		return len(p), nil
	}
	if w.stream == nil {
		select {
		case w.uploads <- struct{}{}:
		case <-w.ctx.Done():
			return 0, w.ctx.Err()
		}
		if err := w.start(partBytes, nil); err != nil {
			return 0, w.explain(w.ctx, writing, err)
		}
	}
	n, err := w.stream.Write(p)
	return n, w.explain(w.ctx, writing, err)
}

// start begins the upload with the bytes that are held.
func (w *writer) start(partBytes int, metadata map[string]string) (err error) {
	w.stream, err = w.NewWriter(w.ctx, w.key, &blob.WriterOptions{
		ContentType: "application/octet-stream", IfNotExist: w.conditional, Metadata: metadata,
		BufferSize: partBytes, MaxConcurrency: partsInFlight,
		BeforeWrite: func(as func(any) bool) error {
			if w.beforeWrite != nil {
				w.beforeWrite(as, partBytes)
			}
			return nil
		},
	})
	if err == nil {
		_, err = w.stream.Write(w.head)
	}
	w.head = nil
	return err
}

func (w *writer) Close() error {
	if w.stream != nil {
		defer func() { <-w.uploads }()
		return w.explain(w.ctx, writing, w.stream.Close())
	} else if err := w.ctx.Err(); err != nil {
		return err
	}
	tag := rand.Text()
	err := w.start(len(w.head)+1, map[string]string{tagKey: tag})
	if w.stream != nil {
		err = cmp.Or(w.stream.Close(), err)
	}
	err = w.explain(w.ctx, writing, err)
	if err == nil || !w.conditional || change.ClassOf(err) != change.Passing {
		return err
	}
	// Only the file tells who won. An SDK repeats a request whose reply was lost, and then
	// loses to itself; and a store that refuses a long request may hang up without a word.
	switch winner, lookErr := w.Attributes(w.ctx, w.key); {
	case lookErr == nil && winner.Metadata[tagKey] == tag:
		return nil
	case lookErr == nil:
		return errTaken
	case !errors.Is(lookErr, errMissing):
		return lookErr
	case errors.Is(err, errTaken):
		return fmt.Errorf("another write of the same file to %s got in the way", w.location)
	default:
		return err
	}
}
