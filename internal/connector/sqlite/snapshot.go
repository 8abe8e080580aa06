package sqlite

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"slices"
	"strings"

	lib "modernc.org/sqlite/lib"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/relational"
)

// maxReaders is the most connections that read one snapshot.
const maxReaders = 8

type snapshot struct {
	dialect dialect
	cut     change.Position
	version int64
	tables  []*table
	// conns all see the same point in time, and free holds those not in use.
	conns []*conn
	free  chan *conn
	// copy is the path of the private copy, if there is one.
	copy string
}

func (s *source) Snapshot(ctx context.Context, names []change.Name, cut bool) (_ connector.Snapshot, err error) {
	snap := &snapshot{dialect: s.dialect()}
	defer func() {
		if err != nil {
			err = errors.Join(err, snap.Close())
		}
	}()
	c, err := connect(s.path)
	if err != nil {
		return nil, err
	}
	defer c.close()
	wal, err := c.inWAL(ctx)
	if err != nil {
		return nil, err
	}
	v := &view{catalog: &catalog{conn: c}, src: s}
	if wal {
		if err = snap.share(ctx, s.path, c); err == nil {
			v.conn = snap.conns[0]
		}
	} else {
		err = c.exec(ctx, "BEGIN")
	}
	if err == nil {
		err = v.refresh(ctx)
	}
	if err == nil {
		snap.tables, err = v.discover(ctx, func(n change.Name) bool { return slices.Contains(names, n) })
	}
	if err != nil {
		return nil, err
	}
	if snap.version = v.version; cut {
		if v.state == nil {
			return nil, errNoLog
		}
		snap.cut = v.head.Position()
	}
	if !wal {
		if err := snap.copyFrom(ctx, c, s.cache); err != nil {
			return nil, fmt.Errorf("copy %s to the cache folder: %w", s.path, err)
		}
	}
	snap.free = make(chan *conn, len(snap.conns))
	for _, c := range snap.conns {
		snap.free <- c
	}
	return snap, nil
}

func (snap *snapshot) connect(path string) error {
	for range min(runtime.GOMAXPROCS(0), maxReaders) {
		c, err := connect(path)
		if err != nil {
			return err
		}
		snap.conns = append(snap.conns, c)
	}
	return nil
}

// share starts reading transactions with no commit between them, as witness
// sees it. If a writer never leaves the time for that, it keeps only one.
func (snap *snapshot) share(ctx context.Context, path string, witness *conn) error {
	if err := snap.connect(path); err != nil {
		return err
	}
	for tries := 100; ; tries-- {
		before, err := witness.number(ctx, "PRAGMA data_version")
		for _, c := range snap.conns {
			err = errors.Join(err, c.exec(ctx, "BEGIN", "PRAGMA schema_version"))
		}
		after, failure := witness.number(ctx, "PRAGMA data_version")
		if err = errors.Join(err, failure); err != nil || before == after {
			return err
		}
		if tries == 0 {
			for _, c := range snap.conns[1:] {
				c.close()
			}
			snap.conns = snap.conns[:1]
			return nil
		}
		for _, c := range snap.conns {
			if err := c.exec(ctx, "COMMIT"); err != nil {
				return err
			}
		}
	}
}

// copyFrom reads from a copy of the file. With a rollback journal, a reader
// keeps all writers out, and copying pages takes far less time than a load.
func (snap *snapshot) copyFrom(ctx context.Context, c *conn, cache string) error {
	if cache != "" {
		if err := os.MkdirAll(cache, 0o700); err != nil {
			return err
		}
	}
	file, err := os.CreateTemp(cache, "snapshot-*.db")
	if err != nil {
		return err
	}
	snap.copy = file.Name()
	if err := errors.Join(file.Close(), snap.connect(snap.copy)); err != nil {
		return err
	}
	if err := snap.conns[0].exec(ctx, "PRAGMA journal_mode = OFF", "PRAGMA synchronous = OFF"); err != nil {
		return err
	}
	// Where an open file can be deleted, not even a crash leaves it behind. Elsewhere Close deletes it.
	_ = os.Remove(snap.copy)
	return c.copyTo(snap.conns[0])
}

func (snap *snapshot) Cut() change.Position { return snap.cut }

func (snap *snapshot) Tables() []connector.Table { return public(snap.tables) }

func (snap *snapshot) Close() error {
	for _, c := range snap.conns {
		c.close()
	}
	snap.conns = nil
	if err := os.Remove(snap.copy); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// with lends use a connection and the table that s describes.
func (snap *snapshot) with(ctx context.Context, s *change.Schema, use func(*conn, *table, relational.Reader) error) error {
	i := slices.IndexFunc(snap.tables, func(t *table) bool { return t.Name == s.Name })
	if i < 0 || !slices.Equal(snap.tables[i].Key, s.Key) ||
		!slices.EqualFunc(snap.tables[i].Columns, s.Columns, func(a, b change.Column) bool { return a.Name == b.Name && a.Native == b.Native }) {
		return change.Faultf(change.Reload, "%s has been dropped or altered", s.Name)
	}
	select {
	case <-ctx.Done():
		return ctx.Err()
	case c := <-snap.free:
		defer func() { snap.free <- c }()
		t := snap.tables[i]
		err := use(c, t, relational.Reader{Dialect: snap.dialect, DB: c, Schema: s, Table: t.quoted()})
		if hasCode(err, lib.SQLITE_ERROR) {
			return unreadable(t, err)
		}
		return err
	}
}

// chunk is a connector.Chunk, in JSON.
type chunk struct {
	relational.Range
	// Version is the schema_version of a range of rowids that VACUUM may renumber.
	Version *int64 `json:"version,omitempty"`
}

// order returns the integer by which a table is stored, or "".
func (t *table) order() string {
	if t.withoutRowid && t.Columns[t.primary[0].column].Type.Kind == change.Int64 {
		return quote(t.Columns[t.primary[0].column].Name)
	}
	return t.rowid
}

func (snap *snapshot) Split(ctx context.Context, s *change.Schema, workers int) (chunks []connector.Chunk, err error) {
	err = snap.with(ctx, s, func(c *conn, t *table, _ relational.Reader) (err error) {
		ranges := []relational.Range{{}}
		if by := t.order(); by != "" {
			sql := fmt.Sprintf("SELECT (SELECT min(%[1]s) FROM %[2]s), (SELECT max(%[1]s) FROM %[2]s), (SELECT count(*) FROM %[2]s)", by, t.quoted())
			err = c.Query(ctx, sql, nil, func(row []relational.Value) error {
				if row[0].Class == relational.Integer && row[1].Class == relational.Integer {
					ranges = relational.Split(row[0].Int, row[1].Int, row[2].Int, workers)
				}
				return nil
			})
		}
		for _, r := range ranges {
			part := chunk{Range: r}
			if len(ranges) > 1 && !t.aliased && !t.withoutRowid {
				part.Version = &snap.version
			}
			data, failure := json.Marshal(part)
			chunks, err = append(chunks, connector.Chunk(data)), errors.Join(err, failure)
		}
		return err
	})
	return chunks, err
}

func (snap *snapshot) Copy(ctx context.Context, s *change.Schema, text connector.Chunk, emit connector.Emit) error {
	var part chunk
	if err := json.Unmarshal([]byte(text), &part); err != nil || part.Version != nil && *part.Version != snap.version {
		return change.Faultf(change.Reload, "the rows of %s may have been renumbered since its load began", s.Name)
	}
	return snap.with(ctx, s, func(_ *conn, t *table, r relational.Reader) error { return r.Copy(ctx, t.order(), part.Range, emit) })
}

func (snap *snapshot) Lookup(ctx context.Context, keys *change.Batch, emit connector.Emit) error {
	return snap.with(ctx, keys.Schema, func(_ *conn, t *table, r relational.Reader) error {
		var tests []string
		for _, k := range t.primary {
			test := fmt.Sprintf("%s = ?%d COLLATE ", quote(t.Columns[k.column].Name), slices.Index(t.Key, k.column)+1)
			// The index serves only a comparison in its own collation, if that is one of SQLite's.
			if tests = append(tests, test+"BINARY"); fold(k.collation) == "nocase" || fold(k.collation) == "rtrim" {
				tests = append(tests, test+k.collation)
			}
		}
		return r.Lookup(ctx, strings.Join(tests, " AND "), keys, emit)
	})
}
