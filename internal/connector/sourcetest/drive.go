package sourcetest

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// patience ends a stream that would otherwise hang its test.
const patience = time.Minute

var errReached = errors.New("the sink has what it waited for")

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Discover returns the tables with these names, in that order.
func Discover(t testing.TB, src connector.Source, names ...string) []connector.Table {
	t.Helper()
	tables, err := src.Discover(t.Context(), func(n change.Name) bool { return slices.Contains(names, n.Table) })
	must(t, err)
	return inOrder(t, tables, names)
}

func inOrder(t testing.TB, tables []connector.Table, names []string) []connector.Table {
	t.Helper()
	if len(tables) != len(names) {
		t.Fatalf("got %d tables, want %q", len(tables), names)
	}
	slices.SortFunc(tables, func(a, b connector.Table) int {
		return slices.Index(names, a.Name.Table) - slices.Index(names, b.Name.Table)
	})
	return tables
}

// Retain makes the log record the named tables, and returns its earliest position.
func Retain(t testing.TB, src connector.Source, names ...string) change.Position {
	t.Helper()
	earliest, err := src.Retain(t.Context(), Discover(t, src, names...))
	must(t, err)
	return earliest
}

// Snapshot opens a snapshot of the named tables, and returns their schemas in that order.
// The caller closes it.
func Snapshot(t testing.TB, src connector.Source, cut bool, names ...string) (connector.Snapshot, []*change.Schema) {
	t.Helper()
	var full []change.Name
	for _, table := range Discover(t, src, names...) {
		full = append(full, table.Name)
	}
	snap, err := src.Snapshot(t.Context(), full, cut)
	must(t, err)
	var schemas []*change.Schema
	for _, table := range inOrder(t, slices.Clone(snap.Tables()), names) {
		schemas = append(schemas, table.Schema)
	}
	return snap, schemas
}

// Copy reads a whole table, all its chunks at once.
func Copy(ctx context.Context, snap connector.Snapshot, s *change.Schema) (*Model, error) {
	chunks, err := snap.Split(ctx, s, 3)
	if err != nil {
		return nil, err
	}
	return copyChunks(ctx, snap, s, chunks)
}

func copyChunks(ctx context.Context, snap connector.Snapshot, s *change.Schema, chunks []connector.Chunk) (*Model, error) {
	var (
		m       = NewModel(s)
		mu      sync.Mutex
		emitted int
		workers errgroup.Group
	)
	workers.SetLimit(3)
	for _, chunk := range chunks {
		workers.Go(func() error {
			return snap.Copy(ctx, s, chunk, func(b *change.Batch) error {
				mu.Lock()
				defer mu.Unlock()
				if slices.ContainsFunc(b.Ops, func(op change.Op) bool { return op != change.Insert }) {
					return errors.New("a copy emitted a row that is not an Insert")
				}
				if b.Len() > 1 && b.Size() > 8*connector.BatchBytes {
					return errors.New("a copy emitted a batch far above BatchBytes")
				}
				emitted += b.Len()
				return m.Apply(b)
			})
		})
	}
	err := workers.Wait()
	if err == nil && emitted != len(m.Rows()) {
		err = errors.New("a copy emitted a key twice")
	}
	return m, err
}

// Load retains and copies the named tables, and returns them in that order with their cut.
func Load(t testing.TB, src connector.Source, names ...string) ([]*Model, change.Position) {
	t.Helper()
	Retain(t, src, names...)
	snap, schemas := Snapshot(t, src, true, names...)
	defer func() { must(t, snap.Close()) }()
	var models []*Model
	for _, s := range schemas {
		m, err := Copy(t.Context(), snap, s)
		must(t, err)
		models = append(models, m)
	}
	return models, snap.Cut()
}

// Follow starts a stream into sink. The function that it returns lets the
// stream run up to the source's head, ends it, and returns its last position.
func Follow(t testing.TB, src connector.Source, from change.Position, side bool, sink *Sink) (finish func() change.Position) {
	var head atomic.Pointer[change.Position]
	sink.Position = from
	sink.reached = func(p change.Position) error {
		if h := head.Load(); h != nil && !p.Before(*h) {
			return errReached
		}
		return nil
	}
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	var stream errgroup.Group
	stream.Go(func() error { return src.Stream(ctx, from, side, sink) })
	t.Cleanup(func() {
		cancel()
		_ = stream.Wait() // Only a test that failed before finish leaves it running.
	})
	return func() change.Position {
		t.Helper()
		h, err := src.Head(t.Context())
		must(t, err)
		head.Store(&h)
		if err := stream.Wait(); !errors.Is(err, errReached) {
			t.Fatalf("the stream ended at %q, on its way to %q: %v", sink.Position.At, h.At, err)
		}
		return sink.Position
	}
}

// CatchUp streams into the models from a position up to the source's head.
func CatchUp(t testing.TB, src connector.Source, from change.Position, models ...*Model) *Sink {
	t.Helper()
	sink := NewSink(models...)
	Follow(t, src, from, false, sink)()
	return sink
}

// AsText returns s with the named columns turned into Strings.
func AsText(s *change.Schema, columns ...string) *change.Schema {
	text := *s
	text.Columns = slices.Clone(s.Columns)
	for i, c := range text.Columns {
		if slices.Contains(columns, c.Name) {
			text.Columns[i].Type = change.Type{Kind: change.String}
		}
	}
	return &text
}
