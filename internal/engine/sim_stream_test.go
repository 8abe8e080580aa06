package engine_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// stream is one reading of the log.
type stream struct {
	*source
	sink     connector.Sink
	side     bool
	slot, at int
	// position is at, as the sink is told it.
	position change.Position
	// end is the next position with a Commit, if the source merges transactions.
	end int
}

func (s *source) Stream(ctx context.Context, from change.Position, side bool, sink connector.Sink) error {
	st, db := &stream{source: s, sink: sink, side: side, at: indexOf(from)}, s.db
	if err := s.call(ctx, fmt.Sprint("Stream side=", side), st.open); err != nil {
		return err
	}
	defer db.w.locked(func() {
		if s.pr.open--; db.reader == st {
			if db.reader = nil; db.slot == st.slot {
				db.earliest = db.acknowledged
			}
		}
	})
	for {
		next, grown, err := st.look(ctx)
		switch {
		case err != nil:
		case next == nil:
			if err = sink.Idle(st.position); err == nil {
				timer := time.NewTimer(connector.IdleEvery)
				select {
				case <-grown:
				case <-timer.C:
				case <-ctx.Done():
				}
				timer.Stop()
			}
		case len(next.events) > 0 || db.w.merges:
			err = st.deliver(ctx, next)
		}
		if err != nil {
			return err
		}
	}
}

// errLogLost has either class that a source could give it.
func (st *stream) errLogLost() error {
	return change.Faultf([]change.Class{change.Passing, change.Reload}[st.db.w.seed%2], "the log is lost")
}

func (st *stream) open() error {
	db := st.db
	switch {
	case db.slot == 0:
		return st.errLogLost()
	case st.at < db.earliest:
		return fmt.Errorf("the log starts at %d, after %d", db.earliest, st.at)
	case st.side && db.w.noSide:
		db.w.upset(everything, time.Now())
		db.w.seen["no side stream"]++
		return connector.ErrNoSideStream
	case st.side:
		db.w.seen["side stream"]++
	case db.reader != nil && db.reader.pr == st.pr:
		db.w.violate(misuse, "%s opens a second main stream", st.pr.name)
	case db.reader != nil && !db.reader.pr.dead && db.reader.pr.frozen == nil:
		return errors.New("another process is reading the log")
	default:
		db.reader = st
	}
	db.w.note("%s streams from %d, side=%t", st.pr.name, st.at, st.side)
	st.slot = db.slot
	st.pr.open++
	return nil
}

// look moves on to the next transaction, if there is one.
func (st *stream) look(ctx context.Context) (next *entry, grown chan struct{}, err error) {
	db := st.db
	err = st.pr.reach(ctx, &db.system)
	defer db.w.mu.Unlock()
	switch {
	case err != nil:
		st.pr.troubled[db.name] = true
		return nil, nil, err
	case db.slot != st.slot:
		return nil, nil, st.errLogLost()
	case !st.side && db.reader != st:
		return nil, nil, errors.New("the session has timed out")
	case !st.side:
		db.earliest = db.acknowledged
	}
	if st.at < db.head() {
		if st.at++; st.end < st.at {
			st.end = db.head()
		}
		next = new(db.log[st.at])
	}
	st.position = db.position(st.at)
	return next, db.grown, nil
}

func (st *stream) deliver(ctx context.Context, e *entry) error {
	at := st.position
	if err := st.sink.Begin(change.Txn{At: at, Time: e.committed}); err != nil {
		return err
	}
	for i, ev := range e.events {
		var err error
		if i%50 == min(len(e.events)-1, 2) {
			err = st.call(ctx, fmt.Sprint("read side=", st.side), func() error { return nil })
		}
		if err == nil && ev.before == nil && ev.after == nil {
			err = st.sink.Truncate(ev.table.id)
		} else if err == nil {
			err = st.deliverRow(ev)
		}
		if err != nil {
			return err
		}
	}
	if st.db.w.merges && st.at < st.end {
		return nil
	}
	return st.sink.Commit(at)
}

func (st *stream) deliverRow(ev event) error {
	differs := func(b *change.Batch) bool {
		logged, columns := ev.table.columns, b.Schema.Columns
		return len(columns) < len(logged) || !slices.EqualFunc(logged, columns[:len(logged)], func(x, y change.Column) bool { return x.ID == y.ID })
	}
	batches, err := st.sink.Batches(ev.table.id)
	if err == nil && slices.ContainsFunc(batches, differs) {
		if err = st.sink.Drifted(ev.table.id); err == nil {
			batches, err = st.sink.Batches(ev.table.id)
		}
	}
	if err != nil {
		return err
	}
	for _, b := range batches {
		var fault error = change.Faultf(change.Reload, "the log has other columns")
		if !differs(b) {
			fault = st.appendEvent(b, ev)
		}
		if fault != nil {
			if err := st.sink.Fail(b, fault); err != nil {
				return err
			}
		}
	}
	return nil
}

func (st *stream) appendEvent(b *change.Batch, ev event) error {
	identity := ev.before
	if ev.table.keyed && ev.before != nil {
		identity = ev.before[:1]
	}
	switch {
	case ev.before == nil:
		return st.appendRow(b, change.Insert, ev.after)
	case ev.after == nil:
		return st.appendRow(b, change.Delete, identity)
	case !ev.table.keyed || ev.before[idColumn] != ev.after[idColumn]:
		if err := st.appendRow(b, change.Before, identity); err != nil {
			return err
		}
	}
	return st.appendRow(b, change.Update, ev.after)
}
