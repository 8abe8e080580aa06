package kafka

import (
	"context"
	"errors"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

func (x *txn) Commit(ctx context.Context, steps []connector.Step) []error {
	defer x.Rollback()
	errs := make([]error, len(steps))
	err := x.commit(ctx, steps, errs)
	for i, step := range steps {
		if err != nil && errs[i] == nil {
			errs[i] = x.verdict(ctx, err, x.writes[step.Next.Schema.Name])
		}
	}
	return errs
}

// commit notes in errs the steps that fail alone.
func (x *txn) commit(ctx context.Context, steps []connector.Step, errs []error) error {
	if err := x.settle(ctx); err != nil {
		return err
	}
	var records []*kgo.Record
	var written []*tableWrite
	for i, step := range steps {
		w, record, err := x.prepare(ctx, step)
		if err != nil {
			errs[i] = err
			x.Abandon(step.Next.Schema.Name)
			continue
		}
		records, written = append(records, record), append(written, w)
	}
	if len(records) == 0 {
		return nil
	}
	if err := x.send(ctx); err != nil || x.doom(nil) != nil {
		return x.doom(err)
	}
	err := x.producer.commit(ctx, records, func() error { return x.doom(nil) })
	if err != nil {
		x.abort(ctx, true)
		return err
	}
	for i, w := range written {
		x.tables.put(string(records[i].Key), entry[tableState]{offset: records[i].Offset, value: &w.state})
		x.overran.Delete(w.name)
	}
	x.idle <- x.producer
	x.producer = nil
	clear(x.writes)
	return nil
}

// prepare returns the record of a step's checkpoint.
func (x *txn) prepare(ctx context.Context, step connector.Step) (*tableWrite, *kgo.Record, error) {
	name := x.nameOf(step.Next.Schema.Name)
	var stored connector.Version
	if state, err := x.stored(name); err != nil {
		return nil, nil, err
	} else if state != nil {
		stored = state.Checkpoint.Version
	}
	if stored != step.Expected {
		return nil, nil, connector.ErrConflict
	}
	w, err := x.table(ctx, step.Next.Schema)
	if err != nil {
		return nil, nil, err
	}
	next := *step.Next
	w.state.Checkpoint = &next
	record, err := x.tables.record(name, &w.state)
	return w, record, err
}

// verdict ends a transaction that has failed, and returns what that means for one of its tables.
func (x *txn) verdict(ctx context.Context, err error, w *tableWrite) error {
	x.abort(ctx, false)
	if !x.claimed.Load() {
		return connector.ErrConflict
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	switch {
	case w == nil:
	case w.refusal != nil:
		return w.refusal
	case w.sent && x.took >= x.transactionTimeout:
		f := change.Faultf(change.Passing, "the transaction took longer than %s, so Kafka has aborted it", x.transactionTimeout).
			WithFix("raise transaction.max.timeout.ms in the brokers and transaction.timeout.ms here, and run again")
		// Once may be a pause or an outage.
		if _, again := x.overran.Swap(w.name, true); again {
			f.Class = change.StopTable
		}
		return f
	}
	return fault(err, "write to Kafka")
}

// abortTime bounds an abort, which a later look at the checkpoints takes up again if it fails.
const abortTime = 3 * time.Second

// abort ends the Kafka transaction, if there is one. With unsure set, it may have been committed.
func (x *txn) abort(ctx context.Context, unsure bool) {
	if x.producer == nil {
		return
	}
	_ = x.doom(errors.New("the transaction was aborted"))
	x.took = time.Since(x.begun)
	x.producer.close()
	for _, w := range x.writes {
		x.cluster.forget(w.state.Topic)
	}
	x.release(x.producer, unsure)
	x.producer = nil
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abortTime)
	defer cancel()
	_ = x.settle(ctx)
}

func (x *txn) Rollback() {
	x.abort(context.Background(), false)
	for name := range x.writes {
		x.outlets.Delete(name)
	}
	if x.chunk != nil {
		x.chunk.recycle()
	}
	if x.loading {
		<-x.loads
	}
	// A load into Kafka is never resumed, so these are of no more use either way.
	_ = x.discard(x.staged)
	x.writes, x.chunk, x.staged, x.loading = nil, nil, nil, false
}
