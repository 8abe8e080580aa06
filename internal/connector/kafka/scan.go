package kafka

import (
	"bytes"
	"context"
	"fmt"
	"path/filepath"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/compare"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/kafka/event"
)

func (t *target) Scan(ctx context.Context, table change.Name, emit connector.Emit) error {
	state, err := t.state(ctx, table, 0)
	if err != nil || state == nil {
		return err
	}
	if held, err := t.holds(ctx, state); err != nil || !held {
		return err
	}
	return t.scan(ctx, state, state.Checkpoint.Schema, emit)
}

// holds reports whether the topic that the table was written to still exists.
func (t *target) holds(ctx context.Context, state *tableState) (bool, error) {
	t.cluster.forget(state.Topic)
	found, err := t.cluster.topic(ctx, state.Topic)
	return state.in(found), err
}

func (t *target) scratch() compare.Scratch {
	return compare.Scratch{Dir: filepath.Join(t.config.Cache, "scratch"), Memory: t.config.Memory / 4 / loaders}
}

// scan emits the rows that a table's records leave, in a schema that equals or extends its own.
func (t *target) scan(ctx context.Context, state *tableState, s *change.Schema, emit connector.Emit) error {
	// The writer's own commits may take a moment to show, and in a shared topic they wait for other tables' loads.
	var patience time.Duration
	if t.claimed.Load() {
		patience = t.transactionTimeout
	}
	decoder := &event.Decoder{Plan: event.NewPlan(state.Layout, state.Prefix, s), Widths: state.Widths}
	out, images, name := batcher{change.NewBatch(s), emit}, change.NewBatch(s), t.nameOf(s.Name)
	// A key is in one partition, so each is folded alone.
	for partition, since := range state.Since {
		f := newFold(s, t.scratch())
		_, err := t.cluster.read(ctx, span{state.Topic, int32(partition), since, patience}, func(r *kgo.Record) error {
			if place, ours := placeOf(r, name); !ours || r.Value == nil || bytes.HasPrefix(place, []byte(gonePlace)) {
				return nil
			}
			images.Truncate(0)
			if err := decoder.Decode(images, r.Value); err != nil {
				return fmt.Errorf("read offset %d of partition %d of topic %s: %w", r.Offset, partition, r.Topic, err)
			} else if images.Len() == 0 {
				f.reset()
			}
			return f.apply(images)
		})
		if err == nil {
			err = f.drain(ctx, out)
		}
		if f.reset(); err != nil {
			return err
		}
	}
	return out.flush()
}
