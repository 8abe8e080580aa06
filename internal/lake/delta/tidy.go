package delta

import (
	"context"
	"path"
	"strings"
	"time"

	"gocloud.dev/blob"
	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/lake"
	"github.com/tailrace/tailrace/internal/lake/disk"
)

const (
	// sweptPath is an empty file whose time is that of the last finished sweep.
	sweptPath = stateDir + "swept"
	// sweepStep bounds the log files, and the other files, that one call deletes.
	sweepStep = 1000
	// stalledWrite is how long a temporary file may go unwritten and still have a writer.
	stalledWrite = time.Hour
)

// shortLife is the time between sweeps, and the longest that a file can be
// live and get no tombstone. Vacuum adds it to the age that it asks of a file.
func shortLife(retention time.Duration) time.Duration { return retention / 10 }

// sweep is a pass of log clean-up and vacuum. It is spread over calls of Tidy,
// so that commits do not wait long.
type sweep struct {
	// last is when one last finished, or zero if that has not been read.
	last time.Time
	// log holds expired log files, oldest first, and old the other files that
	// are old enough to delete if nothing needs them.
	log, old []string
}

func (s *sweep) underWay() bool { return len(s.log)+len(s.old) > 0 }

func (l *tableLog) Tidy(ctx context.Context, keep []string) error {
	if !l.Exists() {
		return nil
	}
	if err := l.now.supported(); err != nil {
		return err
	}
	due, err := l.sweepDue(ctx)
	if err != nil {
		return err
	}
	checkpoint := l.now.version-l.now.checkpoint >= checkpointEvery
	if !due && !checkpoint && len(l.superseded) == 0 {
		return nil
	}
	if ok, err := l.upToDate(ctx); !ok {
		return err
	}
	if err := l.deleteAll(ctx, l.superseded); err != nil {
		return err
	}
	l.superseded = nil
	if checkpoint {
		if err := l.writeCheckpoint(ctx, l.now); err != nil {
			return err
		}
	}
	if !due {
		return nil
	}
	return l.sweepOn(ctx, keep)
}

// sweepDue waits while the files are not those of our last commit: another engine's
// change is yet to be judged, or a damaged checkpoint has hidden live files.
func (l *tableLog) sweepDue(ctx context.Context) (bool, error) {
	if ours := l.current(); ours == nil || ours.Files != l.now.sum {
		return false, nil
	}
	if l.sweep.last.IsZero() {
		switch swept, err := l.bucket.Attributes(ctx, l.dir+sweptPath); {
		case err == nil:
			l.sweep.last = swept.ModTime
		case isMissing(err):
			l.sweep.last = time.UnixMilli(l.now.metadata.Created)
		default:
			return false, err
		}
	}
	// A time far ahead comes from a wrong clock, and must not put sweeps off.
	return time.Since(l.sweep.last).Abs() >= shortLife(l.retention), nil
}

// upToDate reports whether the log ends at the version that we have. See catchUp.
func (l *tableLog) upToDate(ctx context.Context) (bool, error) {
	if behind, err := l.bucket.Exists(ctx, l.dir+entryPath(l.now.version+1)); behind || err != nil {
		return false, err
	}
	return l.holds(ctx, l.now.anchor)
}

func (l *tableLog) sweepOn(ctx context.Context, keep []string) error {
	s := &l.sweep
	if !s.underWay() {
		log, err := l.expiredLog(ctx)
		if err != nil {
			return err
		}
		old, err := l.oldFiles(ctx)
		if err != nil {
			return err
		}
		if ok, err := l.upToDate(ctx); !ok { // listing takes time
			return err
		}
		s.log, s.old = log, old
	}
	for range min(sweepStep, len(s.log)) {
		if err := l.delete(ctx, s.log[0]); err != nil {
			return err
		}
		s.log = s.log[1:]
	}
	needed := l.needed(keep)
	var unneeded []string
	for ; len(s.old) > 0 && len(unneeded) < sweepStep; s.old = s.old[1:] {
		if !needed[path.Base(s.old[0])] {
			unneeded = append(unneeded, s.old[0])
		}
	}
	if err := l.deleteAll(ctx, unneeded); err != nil || s.underWay() {
		return err
	}
	*s = sweep{last: time.Now()}
	return l.write(ctx, sweptPath, nil, false)
}

// expiredLog returns the log files that come before the checkpoint from which
// every retained version, and our own last, can be read.
func (l *tableLog) expiredLog(ctx context.Context) (paths []string, err error) {
	files, err := l.listLog(ctx)
	if err != nil {
		return nil, err
	}
	expiry, oldest := time.Now().Add(-l.now.retention(logRetentionProperty)), int64(-1)
	for _, f := range files {
		if f.entry && f.ModTime.After(expiry) {
			break
		} else if f.entry {
			oldest = min(f.Version, l.state.Version)
		}
	}
	if l.now.propertyIs("delta.enableExpiredLogCleanup", "false") {
		oldest = -1
	}
	base, err := l.lastCheckpoint(ctx, files, oldest)
	if err != nil {
		return nil, err
	}
	for _, f := range files {
		if f.Version >= 0 && f.Version < base.version || isAbandoned(f.ListObject) {
			paths = append(paths, f.Key)
		}
	}
	return paths, nil
}

func isAbandoned(o *blob.ListObject) bool {
	return strings.HasPrefix(path.Base(o.Key), disk.TempPrefix) && time.Since(o.ModTime) > stalledWrite
}

// oldFiles leaves out other sub-folders, hidden files, and any kind of file that we do not write.
func (l *tableLog) oldFiles(ctx context.Context) (paths []string, err error) {
	retention := l.now.retention(fileRetentionProperty)
	expiry := time.Now().Add(-retention - shortLife(retention))
	// No commit to come can name a state that was written for a version that is taken.
	firstOpenState := statePath((l.now.version + 1) << randomBits)
	for _, folder := range []string{"", stateDir, lake.FeedFolder} {
		files, err := l.list(ctx, folder)
		if err != nil {
			return nil, err
		}
		for _, o := range files {
			data := strings.HasSuffix(o.Key, ".parquet") && !strings.ContainsAny(path.Base(o.Key)[:1], "_.")
			vector := strings.HasPrefix(o.Key, vectorPrefix) && strings.HasSuffix(o.Key, ".bin")
			state := strings.HasPrefix(o.Key, statePrefix) && o.Key < firstOpenState
			if (data || vector) && o.ModTime.Before(expiry) || state || isAbandoned(o) {
				paths = append(paths, o.Key)
			}
		}
	}
	return paths, nil
}

// needed returns the base names of the files to spare. Base names, because an
// absolute URI may reach a file of ours by a way that we cannot follow.
func (l *tableLog) needed(keep []string) map[string]bool {
	names := map[string]bool{}
	need := func(file string, v *vector) {
		names[path.Base(file)] = true
		if v != nil {
			names[path.Base(v.path(l.table))] = true
		}
	}
	for _, file := range keep {
		need(file, nil)
	}
	need(statePath(l.state.Number), nil)
	for _, live := range l.now.files {
		for _, f := range live {
			need(f.Path, f.action.Vector)
		}
	}
	expiry := time.Now().Add(-l.now.retention(fileRetentionProperty)).UnixMilli()
	for id, r := range l.now.tombstones {
		if r.Deleted >= expiry {
			need(id.path, r.Vector)
		}
	}
	return names
}

func (t table) deleteAll(ctx context.Context, paths []string) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelRequests)
	for _, path := range paths {
		group.Go(func() error { return t.delete(ctx, path) })
	}
	return group.Wait()
}
