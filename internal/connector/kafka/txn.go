package kafka

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// txn gathers records in a chunk, and begins a Kafka transaction when it has one to send.
type txn struct {
	*target
	writes map[change.Name]*tableWrite
	chunk  *chunk
	// staged are the files of its loads, and loading is set while it counts as one.
	staged  []connector.Staged
	loading bool

	producer *producer
	begun    time.Time
	// took is how long the transaction had been open when it was aborted.
	took time.Duration
	// inFlight has an entry for each chunk that the brokers have not answered for.
	inFlight chan struct{}

	// mu guards what the client's answers set: failure, which dooms the transaction, and each tableWrite.refusal.
	mu      sync.Mutex
	failure error
}

// tableWrite is what a txn has done to one table.
type tableWrite struct {
	name change.Name
	// state is the table's next, but for its checkpoint.
	state     tableState
	sent      bool
	abandoned bool
	// refusal is why the brokers will never take the table's records.
	refusal error
}

func (t *target) Begin(context.Context) (connector.Txn, error) {
	depth := max(1, t.bufferMemory/(loaders+1)/chunkBytes-1)
	return &txn{target: t, writes: map[change.Name]*tableWrite{}, inFlight: make(chan struct{}, depth)}, nil
}

// table returns the txn's part in a table, which gets a topic if it has none.
func (x *txn) table(ctx context.Context, s *change.Schema) (*tableWrite, error) {
	if w := x.writes[s.Name]; w != nil {
		return w, nil
	}
	state, err := x.state(ctx, s.Name, 0)
	if err == nil && state == nil {
		state, err = x.bind(ctx, s, nil)
	}
	if err != nil {
		return nil, err
	}
	x.writes[s.Name] = &tableWrite{name: s.Name, state: *state}
	return x.writes[s.Name], nil
}

// bind returns the state of a table with no rows, which starts at the end of its topic.
func (t *target) bind(ctx context.Context, s *change.Schema, old *tableState) (*tableState, error) {
	found, err := t.cluster.ensure(ctx, t.designOf(s))
	if err == nil && (old == nil || old.Topic != found.name) {
		err = t.vacant(ctx, s.Name)
	}
	if old != nil && (!old.in(found) || len(old.Since) != len(found.leaders)) {
		t.cluster.changes.Add(1)
	}
	state := &tableState{Format: connector.Format, Layout: t.layout, Prefix: t.prefix, Topic: found.name, TopicID: found.id[:], Since: make([]int64, len(found.leaders))}
	for partition := 0; err == nil && partition < len(state.Since); partition++ {
		state.Since[partition], err = t.cluster.offset(ctx, found.name, int32(partition), latest)
	}
	return state, err
}

func (x *txn) Write(ctx context.Context, b *change.Batch) error {
	w, err := x.table(ctx, b.Schema)
	if err != nil {
		return err
	}
	o, err := x.outlet(ctx, b.Schema, &w.state)
	if err != nil {
		return err
	}
	b, lost := filled(b)
	w.state.Mapped += lost
	for _, op := range b.Ops {
		switch op {
		case change.Insert:
			w.state.Rows++
		case change.Delete:
			w.state.Rows = max(0, w.state.Rows-1)
		case change.Truncate:
			w.state.Rows = 0
		}
	}
	return x.put(ctx, w, o, len(w.state.Since), b, "")
}

// put encodes a batch for a topic of that many partitions. load is as for event.Encoder.Start.
func (x *txn) put(ctx context.Context, w *tableWrite, o *outlet, partitions int, b *change.Batch, load string) error {
	o.Start(b, load, time.Now())
	for row, op := range b.Ops {
		if x.chunk == nil {
			x.chunk = chunks.Get().(*chunk)
		}
		c := x.chunk
		data, events, err := o.Row(c.data, row)
		for i := 0; i < len(events) && err == nil; i++ {
			err = o.vet(&events[i], b, row)
		}
		if err != nil {
			return err
		}
		c.data = data
		for i := range events {
			if op == change.Truncate && len(b.Schema.Key) > 0 {
				// In each partition it then stands in order with the changes to its keys.
				for partition := range int32(partitions) {
					c.add(w, o.topic, &events[i]).Partition = partition
				}
				continue
			}
			r := c.add(w, o.topic, &events[i])
			r.Partition = o.partition(r, partitions)
		}
		if c.size() >= chunkBytes {
			if err := x.send(ctx); err != nil {
				return x.verdict(ctx, err, w)
			}
		}
	}
	return nil
}

// begin takes a producer, unless the txn has one.
func (x *txn) begin(ctx context.Context) error {
	for x.producer == nil {
		if err := x.settle(ctx); err != nil {
			return err
		}
		select {
		case p := <-x.idle:
			if p.changes != x.cluster.changes.Load() {
				x.release(p, false)
				continue
			}
			x.producer, x.begun = p, time.Now()
			return x.producer.client.BeginTransaction()
		case <-time.After(time.Second): // one may have broken
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// send hands the chunk to the client, once few enough others are on their way.
func (x *txn) send(ctx context.Context) error {
	c := x.chunk
	x.chunk = nil
	if err := x.doom(nil); err != nil {
		if errors.Is(err, errOtherTable) {
			return nil // Commit tells which table is to blame
		}
		return err
	}
	err := x.begin(ctx)
	if err == nil && c != nil && len(c.records) > 0 {
		if err = x.producer.within(ctx, x.makeRoom); err == nil {
			x.produce(c)
		}
	}
	if err != nil {
		return x.doom(err)
	}
	return nil
}

// makeRoom takes a place in inFlight. While it waits for one, no batch lingers.
func (x *txn) makeRoom(ctx context.Context) error {
	if len(x.inFlight) == cap(x.inFlight) {
		var flushing sync.WaitGroup
		waiting, stop := context.WithCancel(ctx)
		defer flushing.Wait()
		defer stop()
		flushing.Go(func() { _ = x.producer.rows.Flush(waiting) })
	}
	select {
	case x.inFlight <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (x *txn) produce(c *chunk) {
	var left atomic.Int64
	left.Store(int64(len(c.records)) + 1)
	done := func() {
		if left.Add(-1) == 0 {
			c.recycle()
			<-x.inFlight
		}
	}
	answered := func(r *kgo.Record, err error) {
		if err != nil {
			x.refused(c, r, err)
		}
		done()
	}
	now := time.Now()
	for i, w := range c.owners {
		if w.abandoned {
			done()
			continue
		}
		w.sent, c.records[i].Timestamp = true, now
		x.producer.rows.Produce(context.Background(), &c.records[i], answered)
	}
	done()
}

var (
	errOtherTable = errors.New("another table of the transaction has failed")
	errAbandoned  = errors.New("a table has failed after some of its records were sent, so the others are written again")
)

func (x *txn) refused(c *chunk, r *kgo.Record, err error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.failure != nil {
		return
	}
	if x.failure = fault(err, "write to topic %s", r.Topic); change.ClassOf(x.failure) != change.StopTable {
		return
	}
	for i := range c.records {
		if &c.records[i] == r {
			c.owners[i].refusal, x.failure = x.failure, errOtherTable
		}
	}
}

// doom makes err the transaction's failure unless it has one, and returns that.
func (x *txn) doom(err error) error {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.failure == nil {
		x.failure = err
	}
	return x.failure
}

// Abandon dooms the transaction if the table has records in it, since Kafka aborts all or none.
func (x *txn) Abandon(table change.Name) {
	w := x.writes[table]
	if w == nil {
		return
	}
	delete(x.writes, table)
	x.outlets.Delete(table) // the user may mend the topic before the table is written again
	if w.abandoned = true; w.sent {
		_ = x.doom(errAbandoned)
	}
}
