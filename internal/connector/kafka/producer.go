package kafka

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// producer is one transactional id. After any failure it is closed, and then
// started again, which makes the brokers end whatever transaction it had open.
type producer struct {
	id      string
	timeout time.Duration
	// client is nil while the producer is closed. rows is the client for tables'
	// records: the same one, unless acks rules out transactions.
	client, rows *kgo.Client
	// unsure is set if the outcome of its last commit is not known.
	unsure bool
	// changes is the cluster's count when it was started.
	changes int64
}

// start fences every earlier holder of the id.
func (p *producer) start(ctx context.Context, t *target) (err error) {
	p.close()
	p.changes = t.cluster.changes.Load()
	ctx, cancel := context.WithTimeout(ctx, p.timeout)
	defer cancel()
	options := slices.Concat(t.clientOptions, t.producerOptions, []kgo.Opt{
		kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerBatchMaxBytesFn(t.cluster.batchLimit),
		kgo.MaxBufferedRecords(1 << 30), // a txn bounds them by their bytes
	})
	p.client, err = kgo.NewClient(append(options, kgo.TransactionalID(p.id), kgo.TransactionTimeout(t.transactionTimeout))...)
	if p.rows = p.client; err == nil && t.acks != "all" {
		acks := map[string]kgo.Acks{"0": kgo.NoAck(), "1": kgo.LeaderAck()}[t.acks]
		p.rows, err = kgo.NewClient(append(options, kgo.RequiredAcks(acks), kgo.DisableIdempotentWrite())...)
	}
	if err == nil {
		_, _, err = p.client.ProducerID(ctx)
	}
	if err != nil {
		p.close()
	}
	return fault(err, "take over the transactional id %s", p.id)
}

func (p *producer) close() {
	if p.rows != nil && p.rows != p.client {
		p.rows.Close()
	}
	if p.client != nil {
		p.client.Close()
	}
	p.client, p.rows = nil, nil
}

// within bounds a step by the delivery timeout.
func (p *producer) within(ctx context.Context, step func(context.Context) error) error {
	bounded, cancel := context.WithTimeout(ctx, p.timeout)
	defer cancel()
	err := step(bounded)
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		return fmt.Errorf("the brokers did not answer within %s", p.timeout)
	}
	return err
}

// commit adds state to the open transaction, and commits it unless check, which
// is called once every record has been answered for, fails. It sets each one's Offset.
func (p *producer) commit(ctx context.Context, state []*kgo.Record, check func() error) error {
	return p.within(ctx, func(ctx context.Context) error {
		if p.rows != p.client { // outside the transaction, so they must be there before it ends
			if err := p.rows.Flush(ctx); err != nil {
				return err
			}
		}
		failures := make(chan error, len(state))
		for _, r := range state {
			p.client.Produce(ctx, r, func(_ *kgo.Record, err error) { failures <- err })
		}
		if err := p.client.Flush(ctx); err != nil {
			return err
		}
		if err := check(); err != nil {
			return err
		}
		for range state {
			if err := <-failures; err != nil {
				return ofPipeline(fault(err, "write to topic %s", state[0].Topic))
			}
		}
		return p.client.EndTransaction(ctx, kgo.TryCommit)
	})
}
