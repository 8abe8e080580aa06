package lake

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/zeebo/xxh3"
	"gocloud.dev/blob"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// Options describes a lake.
type Options struct {
	connector.Config
	// Bucket is closed with the target.
	Bucket *blob.Bucket
	Format Format
	// Rewrite deletes rows by rewriting their files, for readers that lack deletion vectors.
	Rewrite bool
	// MinInterval is the default for the least time between commits.
	MinInterval time.Duration
	// Remote means that each request costs time and money. The run that holds the
	// pipeline then looks for other engines' commits only once in MinInterval.
	Remote bool
	// Probe returns what would keep the pipeline from writing, and leaves nothing behind.
	Probe func(context.Context) error
}

// Target is a lake as a connector.Target.
type Target struct {
	Options
	records records

	mu     sync.Mutex
	tables map[change.Name]*table

	// Compactions run in the background, one at a time.
	compacting  sync.Mutex
	compactions sync.WaitGroup
	closing     atomic.Bool
}

// New returns the target that o describes.
func New(o Options) *Target {
	return &Target{Options: o, tables: map[change.Name]*table{}, records: records{bucket: o.Bucket, dir: ownFolder + "/" + o.Pipeline + "/"}}
}

// ownFolder, beside the schemas, holds each pipeline's record.
const ownFolder = "_tailrace"

// folder returns a name as one path element that no other name has.
func folder(name string) string {
	reserved := `/\~%` // readers take a percent sign in a path for an escape
	if runtime.GOOS == "windows" {
		reserved += `:*?"<>|`
	}
	special := strings.Trim(name, ".") == "" || name == ownFolder
	var out strings.Builder
	for i, c := range []byte(name) {
		if c < ' ' || c == 0x7f || strings.IndexByte(reserved, c) >= 0 || special && i == 0 {
			fmt.Fprintf(&out, "~%02X", c)
		} else {
			out.WriteByte(c)
		}
	}
	if name == "" {
		return "~"
	}
	return out.String()
}

// remoteFolder is folder for an object store. It keeps far less, because deltalake
// finds no vector below a name with a space, a tilde or a letter outside ASCII, and
// the stores' drivers escape "__0x" and a last dot in a way of their own.
func remoteFolder(name string) string {
	var out strings.Builder
	for i, c := range []byte(name) {
		plain := c < utf8.RuneSelf && unicode.IsLetter(rune(c)) || strings.IndexByte("0123456789_-.$", c) >= 0
		if rest := name[i:]; !plain || rest == "." || strings.HasPrefix(rest, "__0x") || i == 0 && name == ownFolder {
			fmt.Fprintf(&out, "!%02X", c)
		} else {
			out.WriteByte(c)
		}
	}
	return cmp.Or(out.String(), "!")
}

// lock returns a table that the caller must unlock.
func (l *Target) lock(name change.Name) *table {
	l.mu.Lock()
	t := l.tables[name]
	if t == nil {
		escape := folder
		if l.Remote {
			escape = remoteFolder
		}
		dir := escape(name.Schema) + "/" + escape(name.Table) + "/"
		t = &table{
			lake: l, name: name, log: l.Format.Log(dir), store: store{l, dir},
			cache: filepath.Join(l.Cache, fmt.Sprintf("%016x", xxh3.HashString(dir))),
		}
		l.tables[name] = t
	}
	l.mu.Unlock()
	t.Lock()
	return t
}

// Interval implements connector.Target.
func (l *Target) Interval() time.Duration { return l.MinInterval }

// Together implements connector.Target.
func (l *Target) Together() bool { return false }

// Check implements connector.Target.
func (l *Target) Check(ctx context.Context, tables []*change.Schema) ([]connector.Finding, error) {
	if err := l.Probe(ctx); err != nil {
		return []connector.Finding{{Blocking: true, Text: classify(err, change.StopJob).Error(), Fix: change.FixOf(err)}}, nil
	}
	var findings []connector.Finding
	for _, s := range tables {
		_, err := l.Inspect(ctx, s.Name)
		if err == nil && l.wantsFeed(s.Name) {
			err = checkFeed(s)
		}
		if err != nil {
			findings = append(findings, connector.Finding{Blocking: true, Text: fmt.Sprintf("%s: %v", s.Name, err), Fix: change.FixOf(err)})
		}
		for i, f := range l.Format.Fields(s) {
			if c := s.Columns[i]; f.ID == 0 && f.Name != c.Name {
				findings = append(findings, connector.Finding{Text: fmt.Sprintf("%s: column %q is named %q in the lake", s.Name, c.Name, f.Name)})
			}
		}
	}
	return findings, nil
}

// Record implements connector.Target.
func (l *Target) Record(ctx context.Context) (*connector.Record, error) {
	r, err := l.records.load(ctx)
	return r, classify(err, change.StopJob)
}

// SaveRecord implements connector.Target.
func (l *Target) SaveRecord(ctx context.Context, r *connector.Record) error {
	if !l.records.held() {
		if err := l.Probe(ctx); err != nil {
			return classify(err, change.StopJob)
		}
	}
	return classify(l.records.save(ctx, r), change.StopJob)
}

// Inspect implements connector.Target.
func (l *Target) Inspect(ctx context.Context, name change.Name) (connector.Copy, error) {
	t := l.lock(name)
	defer t.Unlock()
	// Trusting what we know risks nothing: a commit checks it, and one that fails unsets known.
	if !l.Remote || !t.known || time.Since(t.seen) >= l.MinInterval || !l.records.latest() {
		if err := t.refresh(ctx); err != nil {
			return connector.Copy{}, classify(err, change.StopTable)
		}
		if l.records.held() && t.state.Checkpoint != nil && t.state.Damage == "" {
			t.warn("upkeep", errors.Join(t.endorse(ctx), t.tidy(ctx)))
		}
	}
	return connector.Copy{Checkpoint: t.state.Checkpoint, Rows: liveRows(t.log.Files()), Mapped: t.state.Mapped, Damage: t.state.Damage}, nil
}

// Scan implements connector.Target.
func (l *Target) Scan(ctx context.Context, name change.Name, emit connector.Emit) error {
	t := l.lock(name)
	err := t.refresh(ctx)
	checkpoint := t.state.Checkpoint
	var parts []part
	if err == nil {
		parts, err = t.parts(ctx, t.log.Files())
	}
	t.Unlock()
	if err != nil || checkpoint == nil {
		return err
	}
	return t.store.scanLive(ctx, checkpoint.Schema, parts, emit)
}

// Close lets compactions finish, for a short time, and saves the key indexes.
func (l *Target) Close() error {
	deadline := time.AfterFunc(3*time.Second, func() { l.closing.Store(true) })
	l.compactions.Wait()
	deadline.Stop()
	for _, t := range l.tables {
		t.abandon()
		if t.index != nil {
			if err := t.index.Save(); err != nil {
				l.Log.Debug("key index not saved", slog.String("table", t.name.String()), slog.Any("error", err))
			}
		}
	}
	return l.Bucket.Close()
}
