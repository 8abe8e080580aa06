package kafka

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/kafka/event"
)

// The partitions of the state topic. The record has its own, so that an old
// run's open transactions cannot hide it from the run that is to abort them.
const (
	recordPartition = iota
	tablesPartition
	statePartitions
)

const recordKey = "record"

// tableState is what the state topic holds of a table. It is never changed once shared.
type tableState struct {
	Format     int                   `json:"format"`
	Checkpoint *connector.Checkpoint `json:"checkpoint"`
	Rows       int64                 `json:"rows"`
	Mapped     int64                 `json:"mapped,omitempty"`

	Layout  event.Layout `json:"layout"`
	Prefix  string       `json:"prefix"`
	Topic   string       `json:"topic"`
	TopicID []byte       `json:"topic_id"`
	// Since holds, for each partition that keys are spread over, the offset from
	// which its records make up the table. All of those fit the checkpoint's schema.
	Since []int64 `json:"since"`
	// Widths gives the number of columns in each Avro schema of those records.
	Widths map[uint32]int `json:"widths,omitempty"`
}

// stateLog is the latest value of each key in one partition of the state topic.
type stateLog[T any] struct {
	cluster   *cluster
	topic     string
	partition int32

	// reading guards topicID, next and readAt.
	reading sync.Mutex
	topicID [16]byte
	next    int64
	readAt  time.Time

	mu      sync.Mutex
	entries map[string]entry[T]
}

// entry holds a value as it was stored, or decoded, or both.
type entry[T any] struct {
	offset int64
	stored []byte
	value  *T
}

// sync reads what has been committed since the last time, unless that was less than age ago.
func (l *stateLog[T]) sync(ctx context.Context, age, patience time.Duration) error {
	l.reading.Lock()
	defer l.reading.Unlock()
	if time.Since(l.readAt) < age {
		return nil
	}
	started := time.Now()
	l.cluster.forget(l.topic)
	t, err := l.cluster.topic(ctx, l.topic)
	if err != nil {
		return ofPipeline(err)
	}
	if t.id != l.topicID || !t.exists() {
		l.topicID = t.id
		l.rewind()
	}
	if t.exists() && len(t.leaders) < statePartitions {
		return change.Faultf(change.StopJob, "topic %s has too few partitions", l.topic).WithFix("give it %d", statePartitions)
	} else if t.exists() {
		if err = l.read(ctx, patience); errors.Is(err, kerr.OffsetOutOfRange) { // the cluster was restored
			l.rewind()
			err = l.read(ctx, patience)
		}
	}
	if err == nil {
		l.readAt = started
	}
	return ofPipeline(err)
}

// reread is sync from nothing, since even what this process has committed may be gone.
func (l *stateLog[T]) reread(ctx context.Context) error {
	l.reading.Lock()
	l.rewind()
	l.reading.Unlock()
	return l.sync(ctx, 0, settleTime)
}

func (l *stateLog[T]) rewind() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.next, l.readAt = 0, time.Time{}
	clear(l.entries)
}

func (l *stateLog[T]) read(ctx context.Context, patience time.Duration) (err error) {
	l.next, err = l.cluster.read(ctx, span{l.topic, l.partition, l.next, patience}, func(r *kgo.Record) error {
		l.put(string(r.Key), entry[T]{offset: r.Offset, stored: bytes.Clone(r.Value)})
		return nil
	})
	return err
}

// put takes in a committed value, unless a later one is known.
func (l *stateLog[T]) put(key string, e entry[T]) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if known, ok := l.entries[key]; !ok || known.offset < e.offset {
		l.entries[key] = e
	}
}

// get returns nil for a key with no value. The caller does not change the value.
func (l *stateLog[T]) get(key string) (*T, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	e := l.entries[key]
	if e.value != nil || e.stored == nil {
		return e.value, nil
	}
	data := e.stored
	if zipped, err := gzip.NewReader(bytes.NewReader(data)); err == nil {
		data, _ = io.ReadAll(zipped) // Decode refuses what is cut short
	}
	var err error
	if e.value, err = connector.Decode[T](data); err == nil {
		l.entries[key] = e
	}
	return e.value, err
}

// has reports whether a key's value is stored as those bytes.
func (l *stateLog[T]) has(key string, stored []byte) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return stored != nil && bytes.Equal(l.entries[key].stored, stored)
}

func (l *stateLog[T]) keys() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Keys(l.entries))
}

// zipAbove keeps the record of a pipeline with many thousands of tables within what a topic takes.
const zipAbove = 256 << 10

// record returns the Kafka record that stores a value.
func (l *stateLog[T]) record(key string, value *T) (*kgo.Record, error) {
	data, err := json.Marshal(value)
	if len(data) > zipAbove {
		var zipped bytes.Buffer
		w := gzip.NewWriter(&zipped)
		_, _ = w.Write(data) // to memory
		err = w.Close()
		data = zipped.Bytes()
	}
	return &kgo.Record{Topic: l.topic, Partition: l.partition, Key: []byte(key), Value: data}, err
}

// stateDesign has small segments because the last one is never compacted, and every start reads it.
func (t *target) stateDesign() design {
	return design{t.records.topic, statePartitions, t.replicas, map[string]string{
		"cleanup.policy": "compact", "segment.bytes": "67108864", "min.compaction.lag.ms": "0", "max.message.bytes": "8388608",
	}}
}
