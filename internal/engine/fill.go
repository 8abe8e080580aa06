package engine

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// fill is one lane's part in a load.
type fill struct {
	p        *Pipeline
	lane     *lane
	snapshot connector.Snapshot
	asOf     time.Time
	// resumed is set if some chunks were staged under an earlier snapshot.
	resumed bool
	// digested is set if a load that finds the same rows again is to make no commit.
	digested bool
	// forced is set if the user has asked for the load, so that it commits regardless.
	forced bool

	// ctx ends when the run stops or the target hangs, and calls only with the latter.
	ctx, calls context.Context
	end        func()
	// obsolete is what an earlier load staged. It is kept while a checkpoint
	// names it, since another run may be using it.
	obsolete []connector.Staged

	mu     sync.Mutex
	load   connector.Load
	digest change.Digest
	// committing is set while one worker commits. The others go on.
	committing bool
	// recorded counts the staged chunks that a checkpoint may name.
	recorded   int
	recordedAt time.Time
	err        error
}

func (p *Pipeline) newFill(snapshot connector.Snapshot, table connector.Table, l *lane, asOf time.Time) (*fill, error) {
	cut := snapshot.Cut()
	if table.Fault != nil {
		return nil, table.Fault
	} else if !cut.IsZero() && (table.Capture == connector.ByReload || !table.Equal(l.table.Schema)) {
		return nil, errLookAgain // the log may not be set up for it
	}
	schema, err := l.branch.shape(table.Schema, l.text)
	if err != nil {
		return nil, err
	}
	f := &fill{
		p: p, lane: l, snapshot: snapshot, asOf: asOf, digested: table.Capture == connector.ByReload || cut.IsZero() && p.cfg.Load != Initial,
		load: connector.Load{Schema: schema, Cut: cut}, recordedAt: time.Now(),
	}
	p.mu.Lock()
	f.forced = l.resyncing()
	var earlier *connector.Load
	if c := l.copy.Checkpoint; c != nil && c.Load != nil {
		earlier = c.Load
		f.resumed = l.reload == "" && f.resumable() && earlier.Schema.Equal(schema) && !earlier.Cut.Before(p.floor)
	}
	if f.resumed {
		f.load = connector.Load{Schema: schema, Cut: earlier.Cut, Todo: slices.Clone(earlier.Todo), Staged: slices.Clone(earlier.Staged), Rows: earlier.Rows}
		f.recorded = len(earlier.Staged)
	}
	l.view, l.cut = view{table: table, seen: time.Now(), schema: schema}, f.load.Cut
	l.loaded.Store(f.load.Rows)
	p.mu.Unlock()
	if f.resumed {
		l.branch.log.Info("resuming the load", l.attr(), slog.Int64("rows", f.load.Rows))
	} else if earlier != nil {
		f.obsolete = earlier.Staged
	}
	return f, nil
}

// begin readies the fill for its chunks. end must follow.
func (f *fill) begin() {
	ctx, cancel := context.WithCancel(f.p.ctx)
	f.ctx, f.calls = ctx, f.lane.branch.calls()
	stop := context.AfterFunc(f.calls, cancel)
	f.end = func() { stop(); cancel() }
}

// resumable reports whether rows that change before a later snapshot can be found and read again.
func (f *fill) resumable() bool {
	return !f.load.Cut.IsZero() && len(f.load.Schema.Key) > 0 && f.lane.mirrors()
}

// failed notes err, and reports whether the fill has failed.
func (f *fill) failed(err error) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.err == nil && err != nil {
		f.err = cmp.Or(context.Cause(f.calls), err)
	}
	return f.err != nil
}

// chunkDone takes in a staged chunk, and commits if that is due.
func (f *fill) chunkDone(chunk connector.Chunk, staged connector.Staged, rows int64, digest change.Digest) error {
	f.mu.Lock()
	f.load.Todo = slices.DeleteFunc(f.load.Todo, func(c connector.Chunk) bool { return c == chunk })
	f.load.Staged, f.load.Rows = append(f.load.Staged, staged), f.load.Rows+rows
	f.digest.Merge(digest)
	for f.err == nil && !f.committing {
		load := f.load
		if len(load.Todo) == 0 {
			f.mu.Unlock()
			return f.finish()
		} else if !f.resumable() || f.recorded == len(load.Staged) || time.Since(f.recordedAt) < max(progressEvery, f.lane.branch.Interval/2) {
			break
		}
		load.Todo, load.Staged = slices.Clone(load.Todo), slices.Clone(load.Staged)
		f.committing = true
		f.mu.Unlock()
		f.failed(f.recordProgress(&load))
		f.mu.Lock()
		f.committing, f.recordedAt = false, time.Now()
	}
	defer f.mu.Unlock()
	return f.err
}

func (f *fill) recordProgress(load *connector.Load) error {
	step := f.lane.next()
	step.Next.Load, step.Next.Position = load, change.Position{}
	step.Next.Schema = cmp.Or(step.Next.Schema, load.Schema)
	return f.commit(step, len(load.Staged), func(connector.Txn) error { return nil })
}

// finish swaps the staged rows in.
func (f *fill) finish() error {
	l, schema := f.lane, f.load.Schema
	if c := l.copy.Checkpoint; f.digested && !f.forced && c != nil && c.Digest == f.digest && c.Digest.Rows == l.copy.Rows &&
		c.Schema.SameShape(schema) && c.Position.IsZero() && c.Load == nil && l.copy.Damage == "" {
		f.discard(f.load.Staged)
		f.p.mu.Lock()
		defer f.p.mu.Unlock()
		l.asOf, l.reload, l.err, l.setback = f.asOf, "", nil, setback{}
		return nil
	}
	step := l.next()
	next := step.Next
	f.p.mu.Lock()
	next.Generation = max(next.Generation+1, l.generation+1, l.resync)
	f.p.mu.Unlock()
	next.Schema, next.Position, next.AsOf, next.Digest, next.Load, next.Partial = schema, f.snapshot.Cut(), f.asOf, f.digest, nil, false
	err := f.commit(step, len(f.load.Staged), func(txn connector.Txn) error {
		if err := txn.Replace(f.ctx, schema, f.load.Staged); err != nil || !f.resumed {
			return ofTarget(err)
		}
		return mend(f.ctx, f.p.cfg.Source, f.snapshot, txn, schema, f.load.Cut)
	})
	if err == nil {
		f.p.mu.Lock()
		defer f.p.mu.Unlock()
		l.cut, l.copy.Damage, l.copy.Rows = change.Position{}, "", f.load.Rows
		if !next.Position.IsZero() {
			l.state = CatchingUp
		}
	}
	return err
}

// commit moves the lane to a checkpoint that uses the first so many staged chunks.
func (f *fill) commit(step connector.Step, staged int, write func(connector.Txn) error) error {
	txn, err := f.lane.branch.Target.Begin(f.calls)
	if err != nil {
		return ofTarget(err)
	}
	defer txn.Rollback()
	if err := write(txn); err != nil {
		return err
	}
	f.recorded = staged
	if err := txn.Commit(f.calls, []connector.Step{step})[0]; err != nil {
		return ofTarget(err)
	}
	f.p.mu.Lock()
	f.lane.committed(step.Next)
	f.p.mu.Unlock()
	f.discard(f.obsolete)
	f.obsolete = nil
	return nil
}

// discard is only tidiness: a target clears away what no checkpoint names.
func (f *fill) discard(staged []connector.Staged) {
	ctx, cancel := context.WithTimeout(f.calls, stopWait)
	defer cancel()
	if len(staged) > 0 {
		_ = f.lane.branch.Target.Discard(ctx, f.lane.name, staged)
	}
}

// abandon releases a lane whose load has failed.
func (f *fill) abandon() {
	f.discard(f.load.Staged[f.recorded:])
	l, err := f.lane, f.err
	// Until a table has had rows, nobody depends on its types. So a column that
	// the data does not fit becomes text, which holds any value exactly.
	if bad, ok := errors.AsType[*change.Fault](err); ok && bad.Class == change.BadValue && l.asOf.IsZero() {
		i := slices.IndexFunc(l.schema.Columns, func(c change.Column) bool { return c.Name == bad.Column })
		if i >= 0 && l.schema.Columns[i].Type.Kind != change.String && l.schema.Columns[i].Type.Equal(l.table.Columns[i].Type) {
			l.branch.log.Warn("keeping a column as text", l.attr(), slog.String("reason", err.Error()))
			f.p.mu.Lock()
			l.text, l.looks = append(slices.Clone(l.text), bad.Column), setback{}
			f.p.mu.Unlock()
			err = errLookAgain
		}
	}
	f.p.release(err, l)
}
