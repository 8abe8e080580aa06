// Package delta reads and writes the log of a Delta Lake table on any blob
// store that can create a file only if it is absent.
//
// A table's folder holds its data files and deletion vectors, _delta_log, and
// _tailrace, where the txn action of our last commit names a state file.
package delta

import (
	"context"
	"time"

	"gocloud.dev/blob"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/lake"
)

// New returns the format of the tables in bucket. A version of a table stays
// readable for the retention time after the next one is committed.
func New(bucket *blob.Bucket, retention time.Duration) lake.Format {
	return format{bucket, retention}
}

type format struct {
	bucket    *blob.Bucket
	retention time.Duration
}

func (f format) Log(dir string) lake.Log {
	t := table{f, dir}
	return &tableLog{table: t, now: newSnapshot(t)}
}

type tableLog struct {
	table
	now *snapshot
	// reported is the version that the caller last heard of.
	reported anchor
	// state is the last state file read or written. See current.
	state *state
	// superseded holds the state files that our commits have replaced.
	superseded []string
	sweep      sweep
}

func (l *tableLog) Exists() bool { return l.now.version >= 0 }

func (l *tableLog) Files() []lake.File { return l.now.list() }

func (l *tableLog) Refresh(ctx context.Context) (changed bool, err error) {
	if err := l.advance(ctx); err != nil {
		return false, err
	}
	if err = l.now.supported(); err == nil {
		err = l.readState(ctx)
	}
	changed = l.now.anchor != l.reported
	if err == nil || change.ClassOf(err) == change.Reload {
		l.reported = l.now.anchor
	}
	return changed, err
}

// advance moves to the newest version, from scratch if the log is not the one last seen.
func (l *tableLog) advance(ctx context.Context) error {
	if l.Exists() {
		if ok, err := l.catchUp(ctx, l.now); ok || err != nil {
			return err
		}
	}
	s, err := l.loadByHint(ctx)
	if s == nil && err == nil {
		s, err = l.loadByListing(ctx, newest)
	}
	if err == nil {
		l.reset(s)
	}
	return err
}

func (l *tableLog) reset(s *snapshot) {
	l.now, l.state, l.superseded, l.sweep = s, nil, nil, sweep{}
}
