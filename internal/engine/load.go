package engine

import (
	"cmp"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

const (
	// progressEvery is the least time between commits that only record a load's progress.
	progressEvery = 500 * time.Millisecond
	// A table that cannot stream is reloaded no more often than reloadEvery, and
	// so that this takes no more than 1/reloadShare of the time.
	reloadEvery = time.Minute
	reloadShare = 20
)

// load copies lanes from one snapshot. With a cut, they then follow the log from it.
func (p *Pipeline) load(lanes []*lane, cut bool) {
	started := time.Now()
	byName := map[change.Name][]*lane{}
	var names []change.Name
	for _, l := range lanes {
		if byName[l.name] == nil {
			names = append(names, l.name)
		}
		byName[l.name] = append(byName[l.name], l)
	}
	snapshot, err := p.openSnapshot(names, cut)
	if err != nil {
		p.release(err, lanes...)
		return
	}
	if cut {
		p.cfg.Log.Info("loading", slog.Int("tables", len(names)))
	}
	var fills []*fill
	var chunks sync.WaitGroup
	// The largest go first, so that the workers end together.
	tables := slices.SortedStableFunc(slices.Values(snapshot.Tables()), func(a, b connector.Table) int { return cmp.Compare(b.Rows, a.Rows) })
	for _, table := range tables {
		for _, group := range p.planTable(snapshot, table, byName[table.Name], started) {
			for _, f := range group {
				f.begin()
			}
			fills = append(fills, group...)
			for _, chunk := range slices.Clone(group[0].load.Todo) {
				p.workers <- struct{}{}
				chunks.Go(func() {
					defer func() { <-p.workers }()
					p.copyChunk(snapshot, chunk, group)
				})
			}
		}
		delete(byName, table.Name)
	}
	chunks.Wait()
	_ = snapshot.Close() // all that it had to give is read

	for _, vanished := range byName {
		p.release(errLookAgain, vanished...)
	}
	var loaded []*lane
	for _, f := range fills {
		if f.end(); f.err != nil {
			f.abandon()
		} else if loaded = append(loaded, f.lane); !cut {
			p.rest(f.lane, time.Since(started))
		}
	}
	if cut && len(loaded) > 0 {
		p.follow(loaded)
	}
}

func (p *Pipeline) openSnapshot(names []change.Name, cut bool) (connector.Snapshot, error) {
	if !cut {
		return p.cfg.Source.Snapshot(p.ctx, names, false)
	}
	// An earlier cut could take a copy back in time, and the log after it may be acknowledged.
	p.mu.Lock()
	latest := change.Later(p.latest(), p.floor)
	p.mu.Unlock()
	return p.snapshotCovering(p.ctx, names, latest)
}

// rest leaves a lane that does not stream alone until its next reload.
func (p *Pipeline) rest(l *lane, took time.Duration) {
	defer p.nudge()
	p.mu.Lock()
	defer p.mu.Unlock()
	l.state, l.phase, l.retryAt = Loaded, released, time.Now().Add(max(reloadEvery, reloadShare*took, l.branch.Interval))
	if p.cfg.Once {
		l.phase = resting
	}
}

// planTable returns a table's loads, in groups that one read can feed.
func (p *Pipeline) planTable(snapshot connector.Snapshot, table connector.Table, lanes []*lane, asOf time.Time) [][]*fill {
	var groups [][]*fill
	for _, l := range lanes {
		f, err := p.newFill(snapshot, table, l, asOf)
		if err != nil {
			p.release(err, l)
			continue
		}
		if !f.resumed {
			if i := slices.IndexFunc(groups, func(g []*fill) bool { return !g[0].resumed && g[0].load.Schema.Equal(f.load.Schema) }); i >= 0 {
				f.load.Todo = slices.Clone(groups[i][0].load.Todo)
				groups[i] = append(groups[i], f)
				continue
			}
			if f.load.Todo, err = snapshot.Split(p.ctx, f.load.Schema, p.cfg.Workers); err != nil {
				p.release(err, l)
				continue
			}
		}
		groups = append(groups, []*fill{f})
	}
	return groups
}

var errNoneLeft = errors.New("every copy of the table has failed")

// copyChunk stages a chunk in each target of the group that has not failed.
func (p *Pipeline) copyChunk(snapshot connector.Snapshot, chunk connector.Chunk, group []*fill) {
	schema := group[0].load.Schema
	stagers := make([]connector.Stager, len(group))
	each := func(do func(i int, f *fill) error) error {
		live := errNoneLeft
		for i, f := range group {
			if f.failed(nil) || f.failed(do(i, f)) {
				continue
			}
			live = nil
		}
		return live
	}
	err := each(func(i int, f *fill) (err error) {
		stagers[i], err = f.lane.branch.Target.Stage(f.ctx, schema)
		return ofTarget(err)
	})
	var rows int64
	var digest change.Digest
	if err == nil {
		err = snapshot.Copy(p.ctx, schema, chunk, func(b *change.Batch) error {
			if rows += int64(b.Len()); group[0].digested {
				digest.Add(b)
			}
			b.Origins = append(b.Origins[:0], change.Origin{Txn: change.Txn{At: snapshot.Cut(), Time: group[0].asOf}})
			return each(func(i int, f *fill) error {
				f.lane.loaded.Add(int64(b.Len()))
				return ofTarget(stagers[i].Write(f.ctx, b))
			})
		})
	}
	_ = each(func(i int, f *fill) error {
		if err != nil {
			return err
		}
		staged, err := stagers[i].Finish(f.ctx)
		if err != nil {
			return ofTarget(err)
		}
		return f.chunkDone(chunk, staged, rows, digest)
	})
	for _, s := range stagers {
		if s != nil {
			s.Abort()
		}
	}
}
