package kafka

import (
	"context"
	"errors"
	"slices"

	"github.com/twmb/franz-go/pkg/kgo"
	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/connector"
)

// How one run comes to be the only writer:
//
//  1. It starts the record's producer, reads the record, and replaces it. Since
//     a commit proves that nobody started that id in between, this is a compare-and-swap.
//  2. Once its record is visible, it starts the tables' producers, which aborts
//     the old run's transactions. Only then does it read the checkpoints.
//  3. Whenever a run starts a table's producer, it makes sure afterwards that the
//     record is still its own. So it either sees a later claim, or is fenced by it.
//
// A process that replaces the record and leaves its holder as it is, as a resync
// does, takes only the first step. The run starts the record's producer again.

// holder is the run that a record belongs to.
type holder struct {
	epoch int64
	run   string
}

func holderOf(r *connector.Record) holder {
	if r == nil {
		return holder{epoch: -1}
	}
	return holder{r.Epoch, r.Run}
}

// storedHolder returns that of the record as last read.
func (t *target) storedHolder() holder {
	stored, _ := t.records.get(recordKey) // one that cannot be read is nobody's
	return holderOf(stored)
}

func (t *target) Record(ctx context.Context) (*connector.Record, error) {
	if err := t.records.sync(ctx, 0, 0); err != nil {
		return nil, err
	}
	stored, err := t.records.get(recordKey)
	if stored == nil {
		return nil, ofPipeline(err)
	}
	own := *stored
	own.Tables = slices.Clone(own.Tables)
	return &own, nil
}

// follows fails unless r may replace the stored record.
func (t *target) follows(ctx context.Context, r *connector.Record) error {
	stored, err := t.Record(ctx)
	if err == nil && (stored == nil && r.Serial != 1 || stored != nil && r.Serial != stored.Serial+1) {
		err = connector.ErrConflict
	}
	return err
}

// ownsRecord reports whether the record, as last read, is held by this process.
func (t *target) ownsRecord() bool { return t.self != nil && *t.self == t.storedHolder() }

func (t *target) SaveRecord(ctx context.Context, r *connector.Record) error {
	t.claiming.Lock()
	defer t.claiming.Unlock()
	if err := t.follows(ctx, r); err != nil { // a save that cannot succeed fences nobody
		return err
	}
	next := holderOf(r)
	claim := next != t.storedHolder() || t.ownsRecord() && !t.claimed.Load()
	if claim {
		t.self = &next
		t.claimed.Store(false)
	}
	if claim || t.recorder.client == nil || !t.records.has(recordKey, t.saved) {
		if err := t.startRecorder(ctx, r); err != nil {
			return err
		}
	}
	if err := t.writeRecord(ctx, r); err != nil {
		t.recorder.close()
		if conflict := t.follows(ctx, r); isFenced(err) && errors.Is(conflict, connector.ErrConflict) {
			return conflict
		}
		return fault(err, "save the pipeline's record")
	}
	if !claim {
		return nil
	}
	// That waits until the record is visible.
	if err := t.records.sync(ctx, 0, settleTime); err != nil {
		return err
	}
	if err := t.repair(ctx); err != nil {
		return err
	}
	if err := t.tables.reread(ctx); err != nil {
		return err
	}
	t.claimed.Store(true)
	t.sweep()
	return nil
}

func (t *target) startRecorder(ctx context.Context, r *connector.Record) error {
	_, err := t.cluster.ensure(ctx, t.stateDesign())
	var config topicConfig
	if err == nil {
		config, err = t.cluster.config(ctx, t.records.topic)
	}
	if err == nil && !config.compacted {
		err = errNotCompacted(t.records.topic)
	}
	if err == nil {
		err = t.recorder.start(ctx, t)
	}
	if err == nil {
		err = t.follows(ctx, r)
	}
	return ofPipeline(err)
}

func (t *target) writeRecord(ctx context.Context, r *connector.Record) error {
	record, err := t.records.record(recordKey, r)
	if err == nil {
		err = t.recorder.client.BeginTransaction()
	}
	if err == nil {
		err = t.recorder.commit(ctx, []*kgo.Record{record}, func() error { return nil })
	}
	if err == nil {
		t.saved = record.Value
		t.records.put(recordKey, entry[connector.Record]{offset: record.Offset, stored: record.Value})
	}
	return err
}

// settle makes sure that every failed transaction has ended, and that the
// checkpoints are known. It fails with ErrConflict unless this run is the writer.
func (t *target) settle(ctx context.Context) error {
	t.mu.Lock()
	sound := len(t.broken) == 0
	t.mu.Unlock()
	if sound && t.claimed.Load() {
		return nil
	}
	t.claiming.Lock()
	defer t.claiming.Unlock()
	if !t.claimed.Load() {
		return connector.ErrConflict
	}
	return t.repair(ctx)
}

// release takes back a producer that has failed. With unsure set, its transaction may have been committed.
func (t *target) release(p *producer, unsure bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	p.unsure, t.broken = unsure, append(t.broken, p)
}

// repair starts the producers that are broken, and reads the checkpoints if
// one of them may have committed. The caller holds t.claiming.
func (t *target) repair(ctx context.Context) error {
	t.mu.Lock()
	producers := t.broken
	t.mu.Unlock()
	if len(producers) == 0 {
		return nil
	}
	// The first look only spares a later run from being fenced by this one.
	if err := t.vouch(ctx); err != nil {
		return err
	}
	var starts errgroup.Group
	unsure := false
	for _, p := range producers {
		unsure = unsure || p.unsure
		starts.Go(func() error { return p.start(ctx, t) })
	}
	err := starts.Wait()
	if err == nil {
		err = t.vouch(ctx)
	}
	if err == nil && unsure {
		err = t.tables.sync(ctx, 0, settleTime)
	}
	if err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.broken = t.broken[len(producers):]
	for _, p := range producers {
		t.idle <- p
	}
	return nil
}

// vouch fails with ErrConflict, and gives up the claim, unless the record is this run's.
func (t *target) vouch(ctx context.Context) error {
	err := t.records.sync(ctx, 0, 0)
	if err == nil && !t.ownsRecord() {
		t.claimed.Store(false)
		return connector.ErrConflict
	}
	return err
}
