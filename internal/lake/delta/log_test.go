package delta

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/lake"
	"github.com/tailrace/tailrace/internal/lake/datafile"
)

func TestLostRequestsAndReplies(t *testing.T) {
	for _, c := range []struct {
		op, path string
		landed   bool
	}{{"put", statePrefix, false}, {"reply", vectorPrefix, false}, {"put", logDir, false}, {"reply", logDir, true}} {
		t.Run(c.op+c.path, func(t *testing.T) {
			first := inMemory(t)
			a := first.file(0, 1)
			first.add(a)
			w := newWriter(t, spyOn(first.bucket, func(op, key string) error {
				if op == c.op && strings.Contains(key, c.path) {
					return io.ErrUnexpectedEOF
				}
				return nil
			}))
			wantFault(t, w.try(deleting(a, 1)), change.Passing)
			equal(t, "changed", must(w.Refresh(w.ctx)), c.landed)
			equal(t, "new state", string(w.State()) == `{"at":1}`, c.landed)
			equal(t, "deleted", must(w.Deleted(w.ctx, w.live(a.Path))).Contains(1), c.landed)
			w.wantNoForeign()
		})
	}
}

func TestRepeatedRequestIsNoConflict(t *testing.T) {
	w := inMemory(t)
	check(w.publish(w.ctx, entryPath(0), []byte("ours")))
	check(w.publish(w.ctx, entryPath(0), []byte("ours")))
	if err := w.publish(w.ctx, entryPath(0), []byte("theirs")); !errors.Is(err, connector.ErrConflict) {
		t.Fatal(err)
	}
}

func TestRacingWriters(t *testing.T) {
	t.Parallel()
	const writers, each = 4, 30
	first := onDisk(t)
	var wg sync.WaitGroup
	for range writers {
		w := must(first.open())
		wg.Go(func() {
			for range each {
				c := lake.Commit{Add: []datafile.Info{w.blank(1)}}
				for err := w.try(c); err != nil; err = w.try(c) {
					if !errors.Is(err, connector.ErrConflict) {
						t.Error(err)
						return
					}
					must(w.Refresh(w.ctx))
				}
				check(w.Tidy(w.ctx, nil))
			}
		})
	}
	wg.Wait()
	must(first.Refresh(first.ctx))
	equal(t, "files and versions", []int{len(first.Files()), int(first.now.version) + 1}, []int{writers * each, writers * each})
	first.wantNoForeign()
}

func TestStateReplacedWhileReading(t *testing.T) {
	w := inMemory(t)
	w.add()
	reader := newWriter(t, spyOn(w.bucket, func(_, key string) error {
		if strings.Contains(key, statePrefix) && w.now.version < 3 {
			w.add()
			check(w.Tidy(w.ctx, nil))
		}
		return nil
	}))
	equal(t, "state", string(reader.State()), `{"at":3}`)
	equal(t, "state files", len(must(w.list(w.ctx, stateDir))), 1)
}

func TestLostState(t *testing.T) {
	first := inMemory(t)
	first.add(first.blank(1))
	path := statePath(first.state.Number)
	first.put(path, `{"format":2}`)
	_, err := first.open()
	wantFault(t, err, change.StopTable)
	first.put(path, `{"format":1,`)
	_, err = first.open()
	wantFault(t, err, change.Reload)
	check(first.delete(first.ctx, path))
	w, err := first.open()
	wantFault(t, err, change.Reload)
	equal(t, "files", w.Files(), first.Files())
	w.commit(lake.Commit{Remove: w.Files()})
	w.wantNoForeign()
}

func TestFolderDeletedOrRestored(t *testing.T) {
	for _, newer := range []int{-1, 0, 2, 5} { // commits on the restored copy; -1 for no copy
		t.Run(fmt.Sprint(newer), func(t *testing.T) {
			w := onDisk(t)
			w.add(w.blank(1))
			backup := t.TempDir()
			check(os.CopyFS(backup, os.DirFS(w.folder)))
			w.add(w.blank(1))
			w.add(w.blank(1))
			equal(t, "changed", must(w.Refresh(w.ctx)), false)
			check(os.RemoveAll(w.folder))
			if newer >= 0 {
				check(os.CopyFS(w.folder, os.DirFS(backup)))
			}
			other := must(w.open())
			for range newer {
				other.add(other.blank(1))
			}
			check(w.Tidy(w.ctx, nil))
			wantFault(t, w.try(lake.Commit{}), change.Passing)
			equal(t, "version", must(w.open()).now.version, int64(newer))
			equal(t, "changed", must(w.Refresh(w.ctx)), true)
			equal(t, "exists", w.Exists(), newer >= 0)
			equal(t, "files", w.Files(), other.Files())
			w.add()
			w.wantNoForeign()
		})
	}
}

func TestLogDeletedDuringCommit(t *testing.T) {
	first := inMemory(t)
	first.add()
	w := newWriter(t, spyOn(first.bucket, func(op, key string) error {
		if op == "put" && strings.Contains(key, logDir) {
			return first.delete(first.ctx, entryPath(0))
		}
		return nil
	}))
	wantFault(t, w.try(lake.Commit{}), change.Passing)
}

func TestDamagedLog(t *testing.T) {
	remove := func(w *writer, paths ...string) { check(w.deleteAll(w.ctx, paths)) }
	at2 := checkpoint{Version: 2}.path(1)
	for name, c := range map[string]struct {
		harm  func(*writer)
		fatal bool
	}{
		"no hint":           {func(w *writer) { remove(w, hintPath) }, false},
		"bad hint":          {func(w *writer) { w.put(hintPath, `{"version":99}`) }, false},
		"bad checkpoint":    {func(w *writer) { w.put(at2, "PAR1") }, false},
		"only a checkpoint": {func(w *writer) { remove(w, entryPath(0), entryPath(1), entryPath(2)) }, false},
		"no start":          {func(w *writer) { remove(w, at2, entryPath(0)) }, true},
		"gap":               {func(w *writer) { remove(w, entryPath(4)) }, true},
		"wide gap":          {func(w *writer) { check(w.Tidy(w.ctx, nil)); remove(w, entryPath(4), entryPath(5)) }, true},
		"empty entry":       {func(w *writer) { w.put(entryPath(6), "") }, true},
		"torn entry":        {func(w *writer) { w.put(entryPath(6), `{"add":{"pa`) }, true},
	} {
		t.Run(name, func(t *testing.T) {
			w := inMemory(t)
			for version := range 7 {
				if w.add(w.blank(1)); version == 2 {
					w.checkpoint()
				}
			}
			c.harm(w)
			if _, err := w.open(); c.fatal {
				wantFault(t, err, change.StopTable)
			} else {
				w.wantNoForeign()
			}
		})
	}
}

func TestForeign(t *testing.T) {
	w := inMemory(t)
	a := w.blank(3)
	w.add(a, w.blank(1))
	w.commit(deleting(a, 1))
	old := w.live(a.Path)
	w.foreign(toJSON(action{Remove: &remove{URI: a.Path, Vector: w.now.files[a.Path][0].action.Vector}}) + `{"add":{"path":"new","size":5}}`)
	must(w.Refresh(w.ctx))
	w.checkpoint()
	removed, added, err := must(w.open()).Foreign(w.ctx)
	check(err)
	equal(t, "changes", [][]lake.File{removed, added}, [][]lake.File{{old}, {{Path: "new", Size: 5, Rows: -1}}})
	equal(t, "deleted", must(w.Deleted(w.ctx, old)).ToArray(), []uint32{1})

	check(w.delete(w.ctx, entryPath(0)))
	_, _, err = w.Foreign(w.ctx)
	wantFault(t, err, change.Reload)

	w.add()
	m := *w.now.metadata
	m.Schema = strings.Replace(m.Schema, "long", "double", 1)
	w.foreign(toJSON(action{Metadata: &m}))
	must(w.Refresh(w.ctx))
	_, _, err = w.Foreign(w.ctx)
	wantFault(t, err, change.Reload)
	w.add()
	w.wantNoForeign()
}

func TestRulesSetByOthers(t *testing.T) {
	property := func(name, value string) func(*metadata, *protocol) {
		return func(m *metadata, _ *protocol) { m.Properties = map[string]string{name: value} }
	}
	for name, c := range map[string]struct {
		set     func(*metadata, *protocol)
		appends bool
	}{
		"append-only": {property(appendOnlyProperty, "true"), true},
		"no vectors":  {property(vectorProperty, "false"), true},
		"constraint":  {property("delta.constraints.positive", "id > 0"), false},
		"mapping":     {property("delta.columnMapping.mode", "name"), false},
		"partitions":  {func(m *metadata, _ *protocol) { m.Partitions = []string{"id"} }, false},
		"feature":     {func(_ *metadata, p *protocol) { p.Writer, p.WriterFeatures = 7, []string{"rowTracking"} }, false},
		"version":     {func(_ *metadata, p *protocol) { p.Writer = 8 }, false},
		"invariant": {func(m *metadata, _ *protocol) {
			m.Schema = strings.Replace(m.Schema, "{}", `{"delta.invariants":""}`, 1)
		}, false},
	} {
		t.Run(name, func(t *testing.T) {
			w := inMemory(t)
			a := w.blank(2)
			w.add(a)
			m, p := *w.now.metadata, w.now.protocol
			undo := toJSON(action{Metadata: &m}) + toJSON(action{Protocol: &p})
			c.set(&m, &p)
			w.foreign(toJSON(action{Metadata: &m}) + toJSON(action{Protocol: &p}))
			if _, err := w.Refresh(w.ctx); c.appends {
				check(err)
				w.add(w.blank(1))
			} else {
				wantFault(t, err, change.StopTable)
				wantFault(t, w.Tidy(w.ctx, nil), change.StopTable)
			}
			wantFault(t, w.try(deleting(a, 0)), change.StopTable)
			w.foreign(undo)
			equal(t, "changed", must(w.Refresh(w.ctx)), true)
			w.commit(deleting(a, 0))
		})
	}
}

func TestWrongCommitsAreRefused(t *testing.T) {
	w := inMemory(t)
	a := w.blank(2)
	w.add(a)
	for _, c := range []lake.Commit{
		{Add: []datafile.Info{a}},
		{Add: []datafile.Info{{Path: "vacuumed.parquet"}}},
		{Remove: []lake.File{{Path: a.Path, Vector: "uother"}}},
		{Remove: append(w.Files(), w.Files()...)},
		deleting(a, 2),
		deleting(datafile.Info{Path: "unknown"}, 0),
	} {
		if err := w.try(c); err == nil || w.has(entryPath(1)) {
			t.Fatalf("%+v was committed", c)
		}
	}
}

func TestRequestsAreFew(t *testing.T) {
	first := inMemory(t)
	a := first.blank(9)
	first.add(a)
	first.checkpoint()
	var requests atomic.Int64
	w := newWriter(t, spyOn(first.bucket, func(op, key string) error {
		if op == "list" {
			t.Error("listed", key)
		}
		if op != "reply" {
			requests.Add(1)
		}
		return nil
	}))
	count := func(do func()) int64 {
		requests.Store(0)
		do()
		return requests.Load()
	}
	check(w.Tidy(w.ctx, nil))
	c := deleting(a, 1)
	c.Add = []datafile.Info{first.blank(1)}
	equal(t, "idle Refresh", count(func() { must(w.Refresh(w.ctx)) }), 2)
	equal(t, "idle Tidy", count(func() { check(w.Tidy(w.ctx, nil)) }), 0)
	equal(t, "Commit", count(func() { w.commit(c) }), 6)
	equal(t, "Foreign", count(func() { _, _, err := w.Foreign(w.ctx); check(err) }), 0)
}

// BenchmarkCommit deletes rows from 20 files of a table, and adds one.
func BenchmarkCommit(b *testing.B) {
	for _, files := range []int{100, 20_000} {
		b.Run(fmt.Sprint(files), func(b *testing.B) {
			w := inMemory(b)
			infos := make([]datafile.Info, files)
			for i := range infos {
				infos[i] = w.blank(1e6)
			}
			w.add(infos...)
			c := deleting(infos[0], 0)
			for i := range uint32(1000) {
				if i < 20 {
					c.Delete[infos[i].Path] = deleting(infos[i]).Delete[infos[i].Path]
				}
				c.Delete[infos[i%20].Path].Add(i * 997)
			}
			for b.Loop() {
				c.Add = []datafile.Info{w.blank(1000)}
				w.commit(c)
			}
		})
	}
}
