package kafka

import (
	"bytes"
	"context"
	"maps"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector/kafka/event"
)

// The headers of a record.
const (
	idHeader     = "tailrace.id"
	oldKeyHeader = "__debezium.oldkey"
	newKeyHeader = "__debezium.newkey"
)

// outlet makes the records of one table in one shape, for one topic. Only the txn that writes the table uses it.
type outlet struct {
	*event.Encoder
	topic   string
	topicID []byte
	// limit is the size of the largest record.
	limit int
	// partitioner hashes keys with murmur2, as the Java producer does.
	partitioner kgo.TopicPartitioner
	// home is what is hashed for a table with no key, whose records so stay in order.
	home kgo.Record
}

// outlet returns the table's last outlet if that fits, and notes its Avro schema in state.
func (t *target) outlet(ctx context.Context, s *change.Schema, state *tableState) (*outlet, error) {
	last, _ := t.outlets.Load(s.Name)
	o, _ := last.(*outlet)
	if o == nil || o.topic != state.Topic || !bytes.Equal(o.topicID, state.TopicID) || o.Schema != s && (!o.Schema.SameShape(s) || o.Schema.System != s.System) {
		var err error
		if o, err = t.newOutlet(ctx, s, state); err != nil {
			return nil, err
		}
		t.outlets.Store(s.Name, o)
	}
	if _, known := state.Widths[o.ValueID]; t.registry != nil && !known {
		widths := map[uint32]int{o.ValueID: len(s.Columns)}
		maps.Copy(widths, state.Widths)
		state.Widths = widths
	}
	return o, nil
}

func (t *target) newOutlet(ctx context.Context, s *change.Schema, state *tableState) (*outlet, error) {
	config, err := t.cluster.config(ctx, state.Topic)
	if err != nil {
		return nil, err
	} else if config.compacted && len(s.Key) == 0 {
		return nil, errNeedsKey(s, state.Topic)
	}
	plan := event.NewPlan(t.layout, t.prefix, s)
	plan.Database = t.config.Database
	options := event.Options{Name: t.nameOf(s.Name), Tombstones: t.tombstones, KeyedTruncates: config.compacted}
	if t.registry != nil {
		key, value := plan.AvroSchemas()
		keySubject, valueSubject := "key", "value"
		if t.layout.Shared {
			keySubject, valueSubject = key.Name, value.Name
		}
		if len(s.Key) > 0 {
			options.KeyID, err = t.registry.register(ctx, state.Topic+"-"+keySubject, key.Text)
		}
		if err == nil {
			options.ValueID, err = t.registry.register(ctx, state.Topic+"-"+valueSubject, value.Text)
		}
	}
	return &outlet{
		Encoder: event.NewEncoder(plan, options), topic: state.Topic, topicID: state.TopicID, limit: min(config.maxBytes, int(t.maxRequest)),
		partitioner: kgo.StickyKeyPartitioner(nil).ForTopic(state.Topic), home: kgo.Record{Key: []byte(options.Name)},
	}, err
}

func (o *outlet) partition(r *kgo.Record, partitions int) int32 {
	if partitions == 1 {
		return 0
	} else if r.Key == nil {
		r = &o.home
	}
	return int32(o.partitioner.Partition(r, partitions))
}

// framing is more than a batch's header, a record's lengths and the names of its headers take.
const framing = 160

// vet fails if the topic would not take an event.
func (o *outlet) vet(e *event.Event, b *change.Batch, row int) error {
	size := framing + len(e.Key) + len(e.Value) + len(e.ID) + len(e.OldKey) + len(e.NewKey)
	if size <= o.limit {
		return nil
	}
	return change.Faultf(change.StopTable, "%s makes a record of %d bytes, and topic %s takes %d", b.DescribeRow(row), size, o.topic, o.limit).
		WithFix(fixTooLarge)
}

// placeOf returns the rest of a record's event id, if the record is one of that table's.
func placeOf(r *kgo.Record, name string) ([]byte, bool) {
	for _, h := range r.Headers {
		if h.Key == idHeader {
			table, place, _ := bytes.Cut(h.Value, []byte(":"))
			return place, string(table) == name
		}
	}
	return nil, false
}
