package delta

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/RoaringBitmap/roaring/v2"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/lake"
	"github.com/tailrace/tailrace/internal/lake/datafile"
	"github.com/tailrace/tailrace/internal/lake/disk"
)

// wantReadable checks that a version's log, files and vectors are all there.
func (w *writer) wantReadable(version int64) {
	w.t.Helper()
	for _, f := range must(w.loadByListing(w.ctx, version)).list() {
		if _, err := w.Deleted(w.ctx, f); err != nil || !w.has(f.Path) {
			w.t.Fatalf("version %d has lost %+v: %v", version, f, err)
		}
	}
}

func TestLongRunStaysBounded(t *testing.T) {
	t.Parallel()
	const perDay, commits = 1000, 5000
	synctest.Test(t, func(t *testing.T) {
		w, random := inMemory(t), rand.New(rand.NewPCG(1, 2))
		model := map[string]*roaring.Bitmap{}
		for version := range int64(commits) {
			fresh := w.blank(1000)
			c := lake.Commit{Add: []datafile.Info{fresh}, Delete: map[string]*roaring.Bitmap{}}
			if files := w.Files(); len(files) > 0 {
				f := files[random.IntN(len(files))]
				if model[f.Path].Add(random.Uint32N(1000)); len(files) < 20 {
					c.Delete[f.Path] = model[f.Path]
				} else {
					c.Remove = []lake.File{f}
					delete(model, f.Path)
					f = files[0]
					if rows := model[f.Path]; rows != nil {
						rows.Add(random.Uint32N(1000))
						c.Delete[f.Path] = rows
					}
				}
			}
			model[fresh.Path] = roaring.New()
			w.commit(c)
			check(w.Tidy(w.ctx, nil))
			if version%97 == 0 {
				w.wantNoForeign()
				w.wantReadable(max(0, version-perDay))
				w = must(w.open())
			}
			time.Sleep(day / perDay)
		}
		equal(t, "live files", len(w.Files()), len(model))
		if !slices.IsSortedFunc(w.Files(), func(a, b lake.File) int { return strings.Compare(a.Path, b.Path) }) {
			t.Error("the files are out of order")
		}
		for _, f := range w.Files() {
			equal(t, "deleted rows", must(w.Deleted(w.ctx, f)).ToArray(), model[f.Path].ToArray())
		}
		for what, c := range map[string][2]int{
			"log files":         {len(must(w.list(w.ctx, logDir))), perDay * 13 / 10},
			"data and vectors":  {len(must(w.list(w.ctx, ""))), perDay * 25 / 10},
			"state files":       {len(must(w.list(w.ctx, stateDir))), 2},
			"tombstones":        {len(w.now.tombstones), perDay / 10},
			"entries to replay": {int(w.now.version - w.now.checkpoint), checkpointEvery},
		} {
			if c[0] > c[1] {
				t.Errorf("%d %s, want at most %d", c[0], what, c[1])
			}
		}
	})
}

func TestVacuumOverShortRuns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := inMemory(t)
		live, replaced, late, staged, orphan := w.blank(3), w.blank(1), w.blank(1), w.blank(1), w.blank(1)
		w.add(live, replaced)
		w.commit(deleting(live, 0))
		oldVector := w.now.files[live.Path][0].action.Vector.path(w.table)
		stay := []string{live.Path, staged.Path, "notes.txt", "_mine.parquet", "nested/part.parquet", stateDir + "other.json", statePath(99 << randomBits)}
		litter := []string{orphan.Path, statePath(1), disk.TempPrefix + "a", logDir + disk.TempPrefix + "b", stateDir + disk.TempPrefix + "c"}
		for _, path := range slices.Concat(stay[2:], litter[1:]) {
			w.put(path, "x")
		}
		runAfter := func(d time.Duration, present bool, paths ...string) {
			t.Helper()
			time.Sleep(d)
			check(must(w.open()).Tidy(w.ctx, []string{staged.Path}))
			for _, path := range paths {
				equal(t, path+" is present", w.has(path), present)
			}
		}
		runAfter(time.Hour, true, litter...)
		runAfter(day, true, orphan.Path)

		// These three are old, yet were live a moment ago.
		w.add(late)
		c := deleting(live, 0, 1)
		c.Remove = []lake.File{w.live(replaced.Path), w.live(late.Path)}
		w.commit(c)
		w.checkpoint()
		runAfter(day-time.Minute, true, replaced.Path, late.Path, oldVector)
		runAfter(0, false, litter...)
		runAfter(time.Hour, true, replaced.Path) // no sweep is due
		runAfter(day/10, false, replaced.Path, late.Path, oldVector, entryPath(2))
		runAfter(9*day, true, stay...)
		w.wantReadable(w.now.version)
		w.wantNoForeign()
	})
}

func TestStaleWriterTouchesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := inMemory(t)
		empty := must(w.open())
		w.add()
		stale := must(w.open())
		w.add(w.blank(1))
		w.add(w.blank(1))
		w.checkpoint()
		time.Sleep(2 * day)
		check(stale.Tidy(w.ctx, nil))
		check(w.Tidy(w.ctx, nil))
		check(stale.Tidy(w.ctx, nil)) // the version after its own has now been cleaned up
		if stale.try(lake.Commit{}) == nil || empty.try(lake.Commit{}) == nil || w.has(entryPath(0)) || w.has(entryPath(1)) {
			t.Fatal("a version that was cleaned up is there")
		}
		w.wantReadable(2)
		must(stale.Refresh(w.ctx))
		equal(t, "files", stale.Files(), w.Files())
	})
}

func TestCheckpointThatHidesAFileDeletesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first := inMemory(t)
		a := first.blank(1)
		first.add(a)
		first.now.drop(fileID{path: a.Path})
		first.checkpoint()
		time.Sleep(2 * day)
		w := must(first.open())
		check(w.Tidy(w.ctx, nil))
		equal(t, "the file is present", w.has(a.Path), true)
		_, _, err := w.Foreign(w.ctx)
		wantFault(t, err, change.Reload)
	})
}

func TestLongerRetentionOfOthersHolds(t *testing.T) {
	for _, interval := range []string{"interval 1 week", "for a while"} {
		synctest.Test(t, func(t *testing.T) {
			w := inMemory(t)
			w.add(w.blank(1))
			w.retention, w.now.table.retention = time.Hour, time.Hour
			m := *w.now.metadata
			m.Properties = map[string]string{fileRetentionProperty: interval, logRetentionProperty: interval}
			w.add()
			equal(t, "our retention", w.now.property(logRetentionProperty), "interval 1 hours")
			w.foreign(toJSON(action{Metadata: &m}))
			must(w.Refresh(w.ctx))
			w.commit(lake.Commit{Remove: w.Files()})
			w.checkpoint()
			time.Sleep(6 * day)
			check(w.Tidy(w.ctx, nil))
			w.wantReadable(0)
		})
	}
}
