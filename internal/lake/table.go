package lake

import (
	"context"
	"encoding/json"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/RoaringBitmap/roaring/v2"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/lake/keyindex"
)

// table is what the target knows of one table. Its methods need its lock.
type table struct {
	sync.Mutex
	lake  *Target
	name  change.Name
	log   Log
	store store
	cache string

	// known is set while state matches the log, and its files are accounted for.
	known bool
	// seen is when the log was last read or written.
	seen  time.Time
	state state
	// endorsed is unset while another engine's rearrangement, found harmless, is in no commit of ours.
	endorsed bool
	// vectors caches the deleted rows of live files. The bitmaps are never changed.
	vectors map[File]*roaring.Bitmap

	index      *keyindex.Index
	work       *work
	compaction *compaction
}

// state is stored with each of our commits.
type state struct {
	Format     int                   `json:"format"`
	Checkpoint *connector.Checkpoint `json:"checkpoint"`
	Mapped     int64                 `json:"mapped,omitempty"`
	Damage     string                `json:"damage,omitempty"`
}

func (s state) version() connector.Version {
	if s.Checkpoint == nil {
		return connector.Version{}
	}
	return s.Checkpoint.Version
}

// open reads the table unless that has been done.
func (t *table) open(ctx context.Context) error {
	if t.known {
		return nil
	}
	return t.refresh(ctx)
}

// refresh reads the log's news, and judges what other engines have done.
func (t *table) refresh(ctx context.Context) error {
	files, version, known := t.log.Files(), t.state.version(), t.known
	t.known = false
	changed, err := t.log.Refresh(ctx)
	if err == nil && (changed || !known) {
		err = t.readState(ctx)
	}
	if change.ClassOf(err) == change.Reload {
		t.state.Damage, err = err.Error(), nil
	}
	if t.work != nil && (err != nil || version != t.state.version() || !slices.Equal(files, t.log.Files())) {
		t.work.overtaken = true
	}
	t.known, t.seen = err == nil, time.Now()
	return err
}

func (t *table) readState(ctx context.Context) error {
	t.state, t.endorsed = state{}, true
	if !t.log.Exists() {
		return nil
	}
	if t.log.State() == nil {
		return change.Faultf(change.StopTable, "a table that Tailrace did not create is at %s in the target", t.store.dir).
			WithFix("move or delete that folder, or choose another target")
	}
	stored, err := connector.Decode[state](t.log.State())
	if err != nil {
		return err
	}
	c := stored.Checkpoint
	if c == nil || c.Schema == nil {
		return change.Faultf(change.Reload, "the table's checkpoint is damaged")
	}
	if c.Pipeline != t.lake.Pipeline || c.Schema.Name != t.name {
		return change.Faultf(change.StopTable, "%s in the target holds %s of the pipeline %q", t.store.dir, c.Schema.Name, c.Pipeline).
			WithFix("choose another target, or name this pipeline %q if it is that one", c.Pipeline)
	}
	if t.state = *stored; t.state.Damage != "" {
		return nil
	}
	return t.judgeForeign(ctx)
}

// judgeForeign believes no commit's claim to have changed nothing. It compares
// the rows of the files that went with those of the files that came.
func (t *table) judgeForeign(ctx context.Context) error {
	removed, added, err := t.log.Foreign(ctx)
	if err != nil || len(removed)+len(added) == 0 {
		return err
	}
	var digests [2]change.Digest
	for i, files := range [][]File{removed, added} {
		parts, err := t.parts(ctx, files)
		if err != nil {
			return err
		}
		err = t.store.scanLive(ctx, t.state.Checkpoint.Schema, parts, func(b *change.Batch) error {
			digests[i].Add(b)
			return nil
		})
		if err != nil {
			return err
		}
	}
	if digests[0] != digests[1] {
		return change.Faultf(change.Reload, "another engine changed the table's rows: it replaced %d with %d others", digests[0].Rows, digests[1].Rows)
	}
	t.endorsed = false
	return nil
}

// endorse records a harmless rearrangement, while its old files are still there to prove it.
func (t *table) endorse(ctx context.Context) error {
	if t.endorsed {
		return nil
	}
	return t.publish(ctx, Commit{Rearranged: true}, t.state)
}

// publish commits c with the next state.
func (t *table) publish(ctx context.Context, c Commit, next state) error {
	var err error
	next.Format, c.Schema = connector.Format, next.Checkpoint.Schema
	if c.State, err = json.Marshal(next); err != nil {
		return err
	}
	if err := t.log.Commit(ctx, c); err != nil {
		t.known = false
		return err
	}
	t.state, t.endorsed, t.seen = next, true, time.Now()
	vectors := make(map[File]*roaring.Bitmap, len(t.vectors))
	for _, f := range t.log.Files() {
		if dead := c.Delete[f.Path]; dead != nil {
			vectors[f] = dead
		} else if dead := t.vectors[f]; dead != nil {
			vectors[f] = dead
		}
	}
	t.vectors = vectors
	return nil
}

// part is a file with its deleted rows.
type part struct {
	File
	dead *roaring.Bitmap
}

func (t *table) part(ctx context.Context, f File) (part, error) {
	if f.Vector == "" {
		return part{f, roaring.New()}, nil
	}
	if t.vectors[f] == nil {
		dead, err := t.log.Deleted(ctx, f)
		if err != nil {
			return part{}, err
		}
		if t.vectors == nil {
			t.vectors = map[File]*roaring.Bitmap{}
		}
		t.vectors[f] = dead
	}
	return part{f, t.vectors[f]}, nil
}

func (t *table) parts(ctx context.Context, files []File) ([]part, error) {
	parts := make([]part, len(files))
	for i, f := range files {
		var err error
		if parts[i], err = t.part(ctx, f); err != nil {
			return nil, err
		}
	}
	return parts, nil
}

func liveRows(files []File) int64 {
	var rows int64
	for _, f := range files {
		rows += max(0, f.Rows-f.Dead)
	}
	return rows
}

// tidy spares the files of a load, which may have been paused for longer than the retention.
func (t *table) tidy(ctx context.Context) error {
	if !t.known || t.state.Checkpoint == nil {
		return nil
	}
	var keep []string
	if load := t.state.Checkpoint.Load; load != nil {
		staged, err := readHandles(load.Staged)
		if err != nil {
			return err
		}
		keep = paths(staged.Files)
	}
	return t.log.Tidy(ctx, keep)
}

// warn reports a failure that costs neither data nor progress.
func (t *table) warn(what string, err error) {
	if err != nil {
		t.lake.Log.Warn(what+" failed, and will be tried again", slog.String("table", t.name.String()), slog.Any("error", err))
	}
}
