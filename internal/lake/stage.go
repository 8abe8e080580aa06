package lake

import (
	"context"
	"encoding/json"

	"github.com/RoaringBitmap/roaring/v2"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/lake/datafile"
)

// stager writes rows into as many new files as they need.
type stager struct {
	store  store
	schema *change.Schema
	file   *newFile
	handle
}

// handle is the content of a connector.Staged.
type handle struct {
	Files  []datafile.Info `json:"files"`
	Mapped int64           `json:"mapped,omitempty"`
}

func readHandles(staged []connector.Staged) (handle, error) {
	var all handle
	for _, s := range staged {
		var h handle
		if err := json.Unmarshal([]byte(s), &h); err != nil {
			return all, change.Faultf(change.Reload, "the record of a load is damaged: %w", err)
		}
		all.Files, all.Mapped = append(all.Files, h.Files...), all.Mapped+h.Mapped
	}
	return all, nil
}

// Stage implements connector.Target.
func (l *Target) Stage(_ context.Context, s *change.Schema) (connector.Stager, error) {
	t := l.lock(s.Name)
	defer t.Unlock()
	return &stager{store: t.store, schema: s}, nil
}

// Discard implements connector.Target.
func (l *Target) Discard(_ context.Context, name change.Name, staged []connector.Staged) error {
	t := l.lock(name)
	defer t.Unlock()
	h, err := readHandles(staged)
	t.store.discard(paths(h.Files))
	return err
}

func (s *stager) Write(ctx context.Context, b *change.Batch) error {
	b, mapped, err := mapInfinities(b)
	if err != nil {
		return err
	}
	s.Mapped += mapped
	return classify(s.write(ctx, b), change.StopTable)
}

func (s *stager) write(ctx context.Context, b *change.Batch) error {
	if b.Len() == 0 {
		return nil
	}
	var err error
	if s.file == nil {
		if s.file, err = s.store.create(ctx, s.schema, newPath()); err != nil {
			return err
		}
	}
	if err = s.file.write(b); err != nil || !s.store.full(s.file) {
		return err
	}
	return s.finishFile()
}

func (s *stager) finishFile() error {
	if s.file == nil {
		return nil
	}
	info, err := s.file.finish()
	s.file, s.Files = nil, append(s.Files, info)
	return err
}

func (s *stager) Finish(context.Context) (connector.Staged, error) {
	if err := s.finishFile(); err != nil {
		return "", classify(err, change.StopTable)
	}
	data, err := json.Marshal(s.handle)
	s.Files = nil
	return connector.Staged(data), err
}

func (s *stager) Abort() {
	if s.file != nil {
		s.file.abort()
	}
	s.store.discard(paths(s.Files))
	s.file, s.Files = nil, nil
}

// rewrite copies the live rows of parts, in order, into new files.
func (s store) rewrite(ctx context.Context, schema *change.Schema, parts []part) ([]datafile.Info, error) {
	out := &stager{store: s, schema: schema}
	err := s.scanLive(ctx, schema, parts, func(b *change.Batch) error { return out.write(ctx, b) })
	if err == nil {
		err = out.finishFile()
	}
	if err != nil {
		out.Abort()
	}
	return out.Files, err
}

// appendLive appends the rows of src, whose positions start at first, that are not in dead.
func appendLive(dst, src *change.Batch, first uint32, dead *roaring.Bitmap) {
	from := 0
	rows := dead.Iterator()
	for rows.AdvanceIfNeeded(first); rows.HasNext() && int(rows.PeekNext()-first) < src.Len(); {
		row := int(rows.Next() - first)
		dst.AppendRange(src, from, row)
		from = row + 1
	}
	dst.AppendRange(src, from, src.Len())
}
