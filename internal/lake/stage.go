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
	// maxRows is 0, or sliceRows for a table that is kept in slices.
	maxRows int
	// folder is "", or where the files go below the table's folder.
	folder string
	file   *datafile.Writer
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
	for row := 0; row < b.Len(); {
		if s.file == nil {
			s.file = s.store.newWriter(s.schema)
		}
		piece := b
		if s.maxRows > 0 {
			piece = change.NewBatch(b.Schema)
			piece.AppendRange(b, row, min(b.Len(), row+s.maxRows-int(s.file.Rows())))
		}
		s.file.Write(piece)
		if row += piece.Len(); s.store.lake.full(s.file) || s.file.Rows() == int64(s.maxRows) {
			if err := s.finishFile(ctx); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *stager) finishFile(ctx context.Context) error {
	if s.file == nil {
		return nil
	}
	info, err := s.store.put(ctx, s.folder+newPath(), s.file)
	if s.file = nil; err == nil {
		s.Files = append(s.Files, info)
	}
	return err
}

func (s *stager) Finish(ctx context.Context) (connector.Staged, error) {
	if err := s.finishFile(ctx); err != nil {
		return "", classify(err, change.StopTable)
	}
	data, err := json.Marshal(s.handle)
	s.Files = nil
	return connector.Staged(data), err
}

func (s *stager) Abort() {
	s.store.discard(paths(s.Files))
	s.file, s.Files = nil, nil
}

// rewrite copies the live rows of parts, in order, into new files.
func (s store) rewrite(ctx context.Context, schema *change.Schema, parts []part, maxRows int) ([]datafile.Info, error) {
	out := &stager{store: s, schema: schema, maxRows: maxRows}
	err := s.scanLive(ctx, schema, parts, func(b *change.Batch) error { return out.write(ctx, b) })
	if err == nil {
		err = out.finishFile(ctx)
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
