package delta

import (
	"context"
	"encoding/json"
	"math"
	"regexp"
	"slices"
	"strconv"

	"gocloud.dev/blob"

	"github.com/tailrace/tailrace/internal/change"
)

const newest = math.MaxInt64

func (t table) applyEntry(s *snapshot, data []byte) error {
	path := entryPath(s.version + 1)
	actions, err := decodeEntry(data)
	if err == nil {
		err = s.apply(s.version+1, newAnchor(path, data), actions)
	}
	if err != nil {
		return t.damaged("%s: %w", path, err)
	}
	return nil
}

// catchUp applies the entries that follow s, and reports false if the log no
// longer has s. As clean-up deletes the oldest first, an entry that is missing
// while the one before it is still there has not been written yet.
func (t table) catchUp(ctx context.Context, s *snapshot) (bool, error) {
	for first := true; ; first = false {
		data, err := t.read(ctx, entryPath(s.version+1))
		if isMissing(err) {
			return t.holds(ctx, s.anchor)
		} else if err != nil {
			return false, err
		}
		if first {
			if ok, err := t.holds(ctx, s.anchor); !ok {
				return false, err
			}
		}
		if err := t.applyEntry(s, data); err != nil {
			return false, err
		}
	}
}

// loadByHint reads the newest version without listing the log, which may be
// long. It returns nil if _last_checkpoint does not lead there.
func (t table) loadByHint(ctx context.Context) (*snapshot, error) {
	data, err := t.read(ctx, hintPath)
	if err != nil && !isMissing(err) {
		return nil, err
	}
	var h hint
	if json.Unmarshal(data, &h) != nil {
		return nil, nil
	}
	s, err := t.readCheckpoint(ctx, h.checkpoint)
	if isUnusable(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	if s.anchor.path != entryPath(s.version) {
		return nil, nil // clean-up may have passed the hint
	}
	if ok, err := t.catchUp(ctx, s); !ok {
		return nil, err
	}
	if gap, err := t.bucket.Exists(ctx, t.dir+entryPath(s.version+2)); gap || err != nil {
		return nil, err
	}
	return s, nil
}

func isUnusable(err error) bool { return isMissing(err) || change.ClassOf(err) == change.StopTable }

// loadByListing reads a version, or the newest, from the last checkpoint that can be read.
func (t table) loadByListing(ctx context.Context, version int64) (*snapshot, error) {
	files, err := t.listLog(ctx)
	if err != nil {
		return nil, err
	}
	if version == newest {
		version = -1
		for _, f := range files {
			if f.entry || f.completes {
				version = f.Version
			}
		}
	}
	s, err := t.lastCheckpoint(ctx, files, version)
	for err == nil && s.version < version {
		var data []byte
		if data, err = t.read(ctx, entryPath(s.version+1)); err == nil {
			err = t.applyEntry(s, data)
		} else if isMissing(err) {
			err = t.damaged("%s is missing", entryPath(s.version+1))
		}
	}
	return s, err
}

// lastCheckpoint reads the newest sound checkpoint up to a version. With none, the snapshot is empty.
func (t table) lastCheckpoint(ctx context.Context, files []logFile, version int64) (*snapshot, error) {
	for _, f := range slices.Backward(files) {
		if f.completes && f.Version <= version {
			if s, err := t.readCheckpoint(ctx, f.checkpoint); !isUnusable(err) {
				return s, err
			}
		}
	}
	return newSnapshot(t), nil
}

// logFile is a file in _delta_log. Its Version is -1 if it belongs to none.
type logFile struct {
	*blob.ListObject
	checkpoint
	// entry is set for a commit, and completes for the last part of a checkpoint.
	entry, completes bool
}

var logName = regexp.MustCompile(`^` + logDir + `(\d{20})\.(?:(json)$|(checkpoint)(?:\.(\d{10})\.(\d{10}))?\.parquet$|)`)

func (t table) listLog(ctx context.Context) ([]logFile, error) {
	objects, err := t.list(ctx, logDir)
	files := make([]logFile, len(objects))
	for i, o := range objects {
		f := logFile{ListObject: o, checkpoint: checkpoint{Version: -1}}
		if m := logName.FindStringSubmatch(o.Key); m != nil {
			if version, err := strconv.ParseInt(m[1], 10, 64); err == nil {
				f.Version, f.entry, f.completes = version, m[2] != "", m[3] != "" && m[4] == m[5]
				f.Parts, _ = strconv.Atoi(m[5]) // 0 for a single file
			}
		}
		files[i] = f
	}
	return files, err
}
