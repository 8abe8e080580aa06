package mode

import (
	"cmp"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/compare"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/spec"
)

var errLoadGone = change.Faultf(change.Reload, "its load was interrupted, and cannot be resumed in this mode")

// replace makes the staged rows the current ones.
func (w *work) replace(s *change.Schema, staged []connector.Staged) error {
	chunks := w.txn.table(s.Name).take(staged)
	defer func() {
		for _, c := range chunks {
			c.close()
		}
	}()
	anew, err := w.txn.startsAnew(w.base, s)
	if err != nil {
		return err
	} else if len(chunks) != len(staged) {
		return errLoadGone
	}
	var load *change.Txn
	for _, c := range chunks {
		if load = cmp.Or(load, c.load); anew != (c.inner != nil) || c.load != nil && c.load.At.At != load.At.At {
			return errLoadGone
		}
	}
	switch {
	case anew:
		return w.firstLoad(s, chunks, load)
	case load == nil:
		w.untimed = s
		return nil
	default:
		return w.reload(s, chunks, *load)
	}
}

func (w *work) firstLoad(s *change.Schema, chunks []*chunk, load *change.Txn) error {
	w.use(newLayout(w.settings, s))
	w.counters = counters{Seq: w.txn.table(s.Name).loadSeq.Load(), Clock: 1, Loaded: true}
	if load != nil {
		w.Clock = max(1, load.Time.UnixMicro())
	}
	var staged []connector.Staged
	for _, c := range chunks {
		staged = append(staged, c.staged)
	}
	return w.txn.passReplace(w.ctx, w.physical, staged)
}

// reload records how the chunks differ from the current rows, as one transaction at the load's time.
func (w *work) reload(s *change.Schema, chunks []*chunk, load change.Txn) error {
	w.enter(load)
	rekeyed := false
	if w.base.damage == "" && !w.base.changesTo(w.settings) && s.Extends(w.Source) {
		if err := w.adopt(s); err != nil {
			return err
		}
	} else {
		r := w.reshape(w.settings, s)
		if err := w.rebuild(r); err != nil {
			return err
		}
		rekeyed = r.rekeyed
	}
	if w.Mode == spec.Audit && (w.Logged || !load.At.IsZero()) {
		w.marker(resynced, w.stamp(1))
	}
	if w.Mode == spec.Audit && rekeyed { // earlier rows cannot be replayed under the new key
		if err := w.truncate(); err != nil {
			return err
		}
	}
	defer func(was bool) { w.wholeOld = was }(w.wholeOld)
	w.Loaded, w.wholeOld = true, true
	if err := w.diff(chunks); err != nil {
		return err
	}
	w.source = nil
	return w.drain()
}

func (w *work) diff(chunks []*chunk) error {
	want := compare.Side{Repeatable: true, Read: func(emit connector.Emit) (err error) {
		for i := 0; i < len(chunks) && err == nil; i++ {
			err = chunks[i].spool.Read(emit)
		}
		return err
	}}
	have := compare.Side{Repeatable: w.Mode != spec.Audit, Read: func(emit connector.Emit) error {
		return state{w.layout, w.counters}.current(w.ctx, w.scan, w.txn.scratch(2), emit)
	}}
	changes := change.NewBatch(w.Source)
	// record takes a row of each batch in turn, and gives them the operations.
	record := func(batches []*change.Batch, ops ...change.Op) error {
		for i := range batches[0].Len() {
			changes.Truncate(0)
			for _, b := range batches {
				changes.AppendRange(b, i, i+1)
			}
			copy(changes.Ops, ops)
			if err := w.change(changes, len(ops)-1); err != nil {
				return err
			}
		}
		if w.size() > w.txn.Memory/2 {
			return w.drain()
		}
		return nil
	}
	identity := *w.Source
	if w.Mode == spec.Append {
		identity.Key = nil
	}
	return compare.Diff(w.ctx, &identity, want, have, w.txn.scratch(2), compare.Report{
		Missing: func(b *change.Batch) error { return record([]*change.Batch{b}, change.Insert) },
		Extra:   func(b *change.Batch) error { return record([]*change.Batch{b}, change.Delete) },
		Different: func(want, have *change.Batch) error {
			return record([]*change.Batch{have, want}, change.Before, change.Update)
		},
	})
}

// rebuild rewrites the committed table in another layout.
func (w *work) rebuild(r *reshaping) error {
	stager, err := w.txn.Target.Stage(w.ctx, r.physical)
	if err != nil {
		return err
	}
	defer stager.Abort()
	err = w.txn.committedRows(w.ctx, w.physical)(func(b *change.Batch) error {
		return stager.Write(w.ctx, r.convert(b, w.current.time))
	})
	if err != nil {
		return err
	}
	staged, err := stager.Finish(w.ctx)
	if err != nil {
		return err
	}
	w.use(r.layout)
	return w.txn.passReplace(w.ctx, r.physical, []connector.Staged{staged})
}
