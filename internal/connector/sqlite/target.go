package sqlite

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	lib "modernc.org/sqlite/lib"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/relational"
)

// database implements relational.Database.
type database struct {
	path string
	// writer holds a token while a session is open for writing, and lastUse is when that last did something, or 0 while it does.
	writer  chan struct{}
	lastUse atomic.Int64

	mu sync.Mutex
	// idle holds connections to the file that is at path, by whether they are set up for writing.
	idle map[bool][]*conn
	file fs.FileInfo
}

// stalled is how long the session that writes may do nothing while another waits. It may be waiting for that one.
const stalled = 15 * time.Second

var errStalled = errors.New("another transaction of this pipeline holds the SQLite file's lock")

func openTarget(_ context.Context, c connector.Config) (connector.Target, error) {
	path, err := pathOf(c.URL)
	if err != nil {
		return nil, err
	}
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, change.Faultf(change.Usage, "%s is not a file", path).WithFix("write sqlite:FILE, as in sqlite:copy.db")
	}
	return relational.NewTarget(&database{path: path, writer: make(chan struct{}, 1), idle: map[bool][]*conn{}}, c), nil
}

const scratch = "temp._tailrace_scratch"

func (*database) Syntax() *relational.Syntax {
	return &relational.Syntax{
		Quote: quote, Literal: literal, Legal: legalName, Fold: fold, ShortText: "TEXT", LongText: "TEXT",
		Begin: []string{"BEGIN IMMEDIATE"}, Scratch: scratch, DropScratch: "DROP TABLE IF EXISTS " + scratch, OneWriter: true,
		Identity: func(p relational.Place) string {
			name := literal(p.Table)
			return "(SELECT coalesce((SELECT name FROM pragma_index_list(" + name + ") WHERE name GLOB '" + markPrefix + "*'), '') FROM pragma_table_xinfo(" + name + ") LIMIT 1)"
		},
	}
}

// legalName avoids the names that SQLite keeps for its own tables, and those of the rowid.
func legalName(name string) string {
	if name = strings.ReplaceAll(name, "\x00", ""); strings.HasPrefix(fold(name), "sqlite_") || fold(name) == rowidNames[0] {
		return "_" + name
	}
	return name
}

func (d *database) Open(ctx context.Context, write bool) (relational.Session, error) {
	if write {
		if err := d.awaitWriter(ctx); err != nil {
			return nil, err
		}
	}
	s := &session{db: d, write: write}
	if err := s.connect(ctx); err != nil {
		s.Release()
		return nil, err
	}
	return s, nil
}

func (d *database) awaitWriter(ctx context.Context) error {
	for {
		select {
		case d.writer <- struct{}{}:
			d.lastUse.Store(time.Now().UnixNano())
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(time.Second):
			if last := d.lastUse.Load(); last != 0 && time.Since(time.Unix(0, last)) > stalled {
				return errStalled
			}
		}
	}
}

// connect gives a session a connection. A file that is not there yet reads as an empty database.
func (s *session) connect(ctx context.Context) (err error) {
	d := s.db
	s.file, err = os.Stat(d.path)
	if errors.Is(err, fs.ErrNotExist) && !s.write {
		s.conn, err = connect(":memory:")
		return err
	} else if errors.Is(err, fs.ErrNotExist) {
		s.file, err = createFile(d.path)
	}
	if err != nil {
		return change.Faultf(change.StopJob, "%w", err).WithFix("name a file in a folder that this user may write to")
	}
	d.mu.Lock()
	if !os.SameFile(d.file, s.file) {
		d.closeIdle()
		d.file = s.file
	}
	if idle := d.idle[s.write]; len(idle) > 0 {
		s.conn, d.idle[s.write] = idle[len(idle)-1], idle[:len(idle)-1]
	}
	d.mu.Unlock()
	if s.conn != nil {
		return nil
	}
	if s.conn, err = connect(d.path); err == nil && s.write {
		// With a write-ahead log, readers and the writer do not keep each other waiting.
		err = s.exec(ctx, "PRAGMA journal_mode = WAL", "PRAGMA synchronous = FULL", "PRAGMA foreign_keys = OFF", "PRAGMA cache_size = -32768", "PRAGMA journal_size_limit = 67108864")
		if err != nil {
			s.file = nil
		}
	}
	return err
}

func createFile(path string) (fs.FileInfo, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return nil, err
	}
	// SQLite opens it, since closing a file drops every lock that the process has on it.
	c, err := connectWith(path, lib.SQLITE_OPEN_CREATE)
	if err != nil {
		return nil, err
	}
	c.close()
	return os.Stat(path)
}

func (d *database) closeIdle() {
	for _, conns := range d.idle {
		for _, c := range conns {
			c.close()
		}
	}
	clear(d.idle)
}

func (d *database) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closeIdle()
	return nil
}

func (*database) Trouble(err error) relational.Trouble {
	e, ok := errors.AsType[*sqlError](err)
	switch {
	case !ok:
		return relational.Passing
	case e.code == lib.SQLITE_CONSTRAINT && strings.HasPrefix(e.text, "UNIQUE"):
		return relational.Duplicate
	case e.code == lib.SQLITE_MISMATCH, e.code == lib.SQLITE_TOOBIG, strings.HasPrefix(e.text, "cannot store"):
		return relational.BadData
	case strings.HasPrefix(e.text, "no such table"), strings.HasPrefix(e.text, "no such column"), strings.Contains(e.text, "has no column named"):
		return relational.Missing
	case e.code == lib.SQLITE_CONSTRAINT, e.code == lib.SQLITE_ERROR:
		return relational.Refused
	}
	return relational.Passing
}

// Evict can do nothing: only its own process, or that one's end, releases a file's lock.
func (*database) Evict(context.Context, relational.Session) error { return nil }

func (d *database) Rights(_ context.Context, s relational.Session, _ []relational.Place) ([]*change.Fault, error) {
	if s.(*session).readOnly() {
		return []*change.Fault{change.Faultf(change.StopJob, "%s is write-protected", d.path).WithFix("let this user write to the file and its folder")}, nil
	}
	return nil, nil
}

func (*database) Prepare(context.Context, *change.Schema, relational.Place) error { return nil }
