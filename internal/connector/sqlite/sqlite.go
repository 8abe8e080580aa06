// Package sqlite connects to SQLite files. In a source, triggers write each
// change to a log table in the same file, which the stream reads and trims. As
// a target it is a dialect of package relational.
package sqlite

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/relational"
)

// Kind is the SQLite connector.
var Kind = connector.Kind{
	Name:      "sqlite",
	Schemes:   []string{"sqlite"},
	Abilities: "source: load, and follow by triggers. target: tables, in whole transactions",
	TestedOn:  "SQLite 3.40 and 3.54",
	Address: func(url string) (string, error) {
		path, err := pathOf(url)
		return "sqlite:" + path, err
	},
	OpenSource: open,
	OpenTarget: openTarget,
}

// pathOf takes all that follows the scheme as a path, with no escapes.
func pathOf(url string) (string, error) {
	_, path, _ := strings.Cut(url, ":")
	if path = strings.TrimPrefix(path, "//"); path == "" {
		return "", change.Faultf(change.Usage, "the SQLite URL names no file").WithFix("write sqlite:FILE, as in sqlite:shop.db")
	}
	return filepath.Abs(path)
}

type source struct {
	names
	path, cache string
	// retaining is set by the first Retain, and doubts counts the unsettled stamps since.
	retaining atomic.Bool
	doubts    atomic.Int64

	mu sync.Mutex
	// soundKeys says, for each table that has been looked at, whether its primary key can serve as a key.
	soundKeys map[string]bool
	// epochs holds those of the logs that the target may have positions in.
	epochs []int64
	// reached is the latest point known in the last of those logs, or zero after Remove.
	reached relational.Point
	// holed is the epoch of a log from which entries are missing.
	holed int64
}

func open(ctx context.Context, config connector.Config) (connector.Source, error) {
	path, err := pathOf(config.URL)
	if err != nil {
		return nil, err
	}
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return nil, change.Faultf(change.Usage, "there is no SQLite database at %s: %w", path, cmp.Or(errors.Unwrap(err), errors.New("it is not a file"))).
			WithFix("write sqlite:FILE with the path of a file that exists, and no options")
	}
	c, err := connect(path)
	if err != nil {
		return nil, change.Faultf(change.Usage, "%w", err).WithFix("let this user read the file")
	}
	c.close()
	return &source{names: namesFor(config.Pipeline), path: path, cache: config.Cache, soundKeys: map[string]bool{}}, ctx.Err()
}

// Close has nothing to release: each call has its own connection, and so sees the file that is there now.
func (s *source) Close() error { return nil }

func (s *source) dialect() dialect {
	return dialect{distrustKey: func(table string) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.soundKeys[table] = false
	}}
}

// reach notes a point that the database has had, and the epochs of logs before it.
func (s *source) reach(p relational.Point, earlier ...int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.epochs = slices.Compact(slices.Sorted(slices.Values(slices.Concat(s.epochs, earlier, []int64{p.Epoch}))))
	if s.reached.Position().Before(p.Position()) {
		s.reached = p
	}
}

// view is the database as one transaction sees it.
type view struct {
	*catalog
	src *source
	// state is nil if there is no log, and head is then zero.
	state *state
	head  relational.Point
}

// begin opens a reading transaction on a new connection.
func (s *source) begin(ctx context.Context) (*view, error) {
	c, err := connect(s.path)
	if err != nil {
		return nil, err
	}
	v := &view{catalog: &catalog{conn: c}, src: s}
	if err = c.exec(ctx, "BEGIN"); err == nil {
		err = v.refresh(ctx)
	}
	if err != nil {
		c.close()
		return nil, err
	}
	return v, nil
}

// lock goes on to a writing transaction, which may see a later state.
func (v *view) lock(ctx context.Context) error {
	if err := v.exec(ctx, "COMMIT", "BEGIN IMMEDIATE"); err != nil {
		return fmt.Errorf("%s: %w", v.src.path, err)
	}
	return v.refresh(ctx)
}

func (v *view) refresh(ctx context.Context) (err error) {
	if v.catalog, err = readCatalog(ctx, v.conn); err == nil {
		v.state, err = v.src.readState(ctx, v.catalog)
	}
	if err == nil && v.state != nil {
		v.head, err = v.reader().Head(ctx)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", v.src.path, err)
	}
	return nil
}

func (v *view) reader() *logReader {
	return &logReader{conn: v.conn, names: v.src.names, epoch: v.state.Epoch}
}

// discover completes the catalog's tables with what the pipeline knows of them.
func (v *view) discover(ctx context.Context, want func(change.Name) bool) ([]*table, error) {
	tables, err := v.tables(ctx, want)
	if err != nil {
		return nil, err
	}
	for _, t := range tables {
		if t.Origin = v.src.path; t.Fault != nil || t.Capture == connector.ByReload {
			continue
		}
		if err := errors.Join(v.settleKey(ctx, t), v.estimate(ctx, t)); err != nil {
			return nil, err
		}
		t.chooseCapture()
		t.Stamp, t.WholeOld = v.stamp(t), len(t.Key) == 0 && t.Capture != connector.ByReload
	}
	return tables, nil
}

// settleKey takes the key away from a table whose primary key has held a value that a key may not.
func (v *view) settleKey(ctx context.Context, t *table) (err error) {
	if len(t.Key) == 0 || t.aliased {
		return nil
	}
	v.src.mu.Lock()
	defer v.src.mu.Unlock()
	sound, known := v.src.soundKeys[t.ID]
	if v.state != nil && v.state.live[t.ID] != nil {
		sound = (sound || !known) && !v.state.live[t.ID].Keyless
	} else if !known {
		if sound, err = v.keyLooksSound(ctx, t); err != nil {
			return err
		}
		v.src.soundKeys[t.ID] = sound
	}
	if !sound {
		t.Key = nil
	}
	return nil
}

func public(tables []*table) []connector.Table {
	out := make([]connector.Table, len(tables))
	for i, t := range tables {
		out[i] = t.Table
	}
	return out
}

func (s *source) Discover(ctx context.Context, want func(change.Name) bool) ([]connector.Table, error) {
	v, err := s.begin(ctx)
	if err != nil {
		return nil, err
	}
	defer v.close()
	tables, err := v.discover(ctx, want)
	return public(tables), err
}

func (s *source) Check(ctx context.Context, tables []connector.Table, follow bool) ([]connector.Finding, error) {
	v, err := s.begin(ctx)
	if err != nil {
		return nil, err
	}
	defer v.close()
	var findings []connector.Finding
	for _, t := range tables {
		if t.Fault != nil {
			findings = append(findings, connector.Finding{Blocking: true, Text: t.Fault.Error(), Fix: change.FixOf(t.Fault)})
		}
	}
	if follow && v.readOnly() {
		findings = append(findings, connector.Finding{Blocking: true, Text: s.path + " is write-protected, so triggers cannot be installed", Fix: fixReadOnly})
	}
	wal, err := v.inWAL(ctx)
	if !wal {
		findings = append(findings, connector.Finding{
			Text: s.path + " uses a rollback journal, so each load makes writers wait while the file is copied to the cache folder",
			Fix:  "PRAGMA journal_mode = WAL",
		})
	}
	return findings, err
}

func (c *conn) inWAL(ctx context.Context) (bool, error) {
	n, err := c.number(ctx, "SELECT journal_mode = 'wal' FROM pragma_journal_mode")
	return n == 1, err
}
