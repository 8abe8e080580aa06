package kafka

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// A partition's edges, as ListOffsets names them.
const (
	earliest = -2
	latest   = -1
)

const fetchBytes = 1 << 20

var decompressor = kgo.DefaultDecompressor()

// span is a part of a partition to be read.
type span struct {
	topic     string
	partition int32
	from      int64
	// patience is how long to wait for a transaction that was open at the start
	// of the read. With none, the read ends where the first such one began.
	patience time.Duration
}

var errOpenTransaction = errors.New("a transaction in it has not ended")

// read passes on the committed records of a span, and returns where the next read would start.
func (c *cluster) read(ctx context.Context, s span, each func(*kgo.Record) error) (next int64, err error) {
	next, end, progressAt := s.from, int64(-1), time.Now()
	for err == nil && (end < 0 || next < end) {
		var got kgo.FetchPartition
		from := next
		if got, next, err = c.fetch(ctx, s, from); errors.Is(err, kerr.OffsetOutOfRange) {
			if next, err = c.offset(ctx, s.topic, s.partition, earliest); err == nil && next <= from {
				err = kerr.OffsetOutOfRange // the log has lost its end
			}
			continue
		} else if err != nil {
			break
		}
		if end < 0 {
			if end = got.HighWatermark; s.patience == 0 {
				end = got.LastStableOffset
			}
		}
		for _, r := range got.Records {
			if err := each(r); err != nil {
				return from, err
			}
		}
		switch {
		case next > from, next >= end:
			progressAt = time.Now()
		case time.Since(progressAt) > max(s.patience, settleTime):
			err = errOpenTransaction
		case !pause(ctx, 5*time.Millisecond):
			err = ctx.Err()
		}
	}
	return next, fault(err, "read topic %s", s.topic)
}

// fetch asks the partition's leader directly, since a consumer cannot tell when it has read all that is committed.
func (c *cluster) fetch(ctx context.Context, s span, from int64) (got kgo.FetchPartition, next int64, err error) {
	part := kmsg.NewFetchRequestTopicPartition()
	part.Partition, part.FetchOffset, part.PartitionMaxBytes = s.partition, from, fetchBytes
	err = c.withTopic(ctx, s.topic, func(t topic) error {
		req := kmsg.NewPtrFetchRequest()
		req.IsolationLevel, req.SessionEpoch = 1, -1
		req.Topics = []kmsg.FetchRequestTopic{{Topic: t.name, TopicID: t.id, Partitions: []kmsg.FetchRequestTopicPartition{part}}}
		resp, err := ask[*kmsg.FetchResponse](ctx, c, t, s.partition, req)
		if err != nil {
			return err
		} else if len(resp.Topics) != 1 || len(resp.Topics[0].Partitions) != 1 {
			return cmp.Or(kerr.ErrorForCode(resp.ErrorCode), errIncomplete)
		}
		options := kgo.ProcessFetchPartitionOpts{Offset: from, IsolationLevel: kgo.ReadCommitted(), Topic: t.name, Partition: s.partition}
		got, next = kgo.ProcessFetchPartition(options, &resp.Topics[0].Partitions[0], decompressor, nil)
		return got.Err
	})
	return got, max(from, next), err
}

// offset returns the earliest offset of a partition, or the one after its latest, committed or not.
func (c *cluster) offset(ctx context.Context, name string, partition int32, edge int64) (offset int64, err error) {
	part := kmsg.NewListOffsetsRequestTopicPartition()
	part.Partition, part.Timestamp = partition, edge
	err = c.withTopic(ctx, name, func(t topic) error {
		req := kmsg.NewPtrListOffsetsRequest()
		req.Topics = []kmsg.ListOffsetsRequestTopic{{Topic: name, Partitions: []kmsg.ListOffsetsRequestTopicPartition{part}}}
		resp, err := ask[*kmsg.ListOffsetsResponse](ctx, c, t, partition, req)
		if err != nil {
			return err
		} else if len(resp.Topics) != 1 || len(resp.Topics[0].Partitions) != 1 {
			return errIncomplete
		}
		offset = resp.Topics[0].Partitions[0].Offset
		return kerr.ErrorForCode(resp.Topics[0].Partitions[0].ErrorCode)
	})
	return offset, fault(err, "read the offsets of topic %s", name)
}

// ask sends a request to a partition's leader.
func ask[R kmsg.Response](ctx context.Context, c *cluster, t topic, partition int32, req kmsg.Request) (R, error) {
	var none R
	if int(partition) >= len(t.leaders) || t.leaders[partition] < 0 {
		return none, kerr.LeaderNotAvailable
	}
	resp, err := c.client.Broker(int(t.leaders[partition])).RetriableRequest(ctx, req)
	if err != nil {
		return none, err
	}
	return resp.(R), nil
}
