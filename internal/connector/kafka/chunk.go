package kafka

import (
	"sync"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace/tailrace/internal/connector/kafka/event"
)

const (
	// chunkBytes is the size at which a chunk is sent.
	chunkBytes = 1 << 20
	// recordBytes is what a record costs here and in the client, beyond its data.
	recordBytes = 320
)

// chunk holds records from when they are encoded until the brokers have answered for all of them.
type chunk struct {
	data    []byte
	records []kgo.Record
	headers []kgo.RecordHeader
	// owners holds the table of each record.
	owners []*tableWrite
}

var chunks = sync.Pool{New: func() any { return &chunk{data: make([]byte, 0, chunkBytes+chunkBytes/8)} }}

func (c *chunk) size() int { return len(c.data) + recordBytes*len(c.records) }

// add returns the new record, which is valid until the next call.
func (c *chunk) add(w *tableWrite, topic string, e *event.Event) *kgo.Record {
	start := len(c.headers)
	c.headers = append(c.headers, kgo.RecordHeader{Key: idHeader, Value: e.ID})
	if e.OldKey != nil {
		c.headers = append(c.headers, kgo.RecordHeader{Key: oldKeyHeader, Value: e.OldKey})
	} else if e.NewKey != nil {
		c.headers = append(c.headers, kgo.RecordHeader{Key: newKeyHeader, Value: e.NewKey})
	}
	c.records = append(c.records, kgo.Record{Topic: topic, Key: e.Key, Value: e.Value, Headers: c.headers[start:]})
	c.owners = append(c.owners, w)
	return &c.records[len(c.records)-1]
}

// recycle is for a chunk that no client refers to.
func (c *chunk) recycle() {
	if cap(c.data) <= 4*chunkBytes {
		clear(c.records)
		clear(c.owners)
		c.data, c.records, c.headers, c.owners = c.data[:0], c.records[:0], c.headers[:0], c.owners[:0]
		chunks.Put(c)
	}
}
