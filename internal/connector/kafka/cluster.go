package kafka

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	// metadataAge is how long what was read of a topic is believed.
	metadataAge = time.Second
	// settleTime is how long brokers may take to agree on a new topic or leader, or to end a transaction.
	settleTime = 10 * time.Second
	// maxRecordBytes is just under what brokers take in one request by default.
	maxRecordBytes = 96 << 20
)

// cluster reads and creates topics.
type cluster struct {
	client *kgo.Client

	mu     sync.Mutex
	topics map[string]topic
	// limits holds the size of the largest batch of each topic whose configuration was read.
	limits sync.Map
	// changes counts the times that a topic has changed in a way that a running producer would not follow.
	changes atomic.Int64
}

// topic is a topic as it was at readAt. One that does not exist has no leaders.
type topic struct {
	name    string
	id      [16]byte
	leaders []int32 // by partition
	err     error
	readAt  time.Time
}

func (t topic) exists() bool { return len(t.leaders) > 0 }

// topic reads, along with the topic if need be, all others that are due. So a look at each of many costs one request.
func (c *cluster) topic(ctx context.Context, name string) (topic, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.topics[name].readAt) >= metadataAge {
		c.topics[name] = topic{}
		req := kmsg.NewPtrMetadataRequest()
		req.AllowAutoTopicCreation = false
		for name, t := range c.topics {
			if time.Since(t.readAt) >= metadataAge {
				req.Topics = append(req.Topics, kmsg.MetadataRequestTopic{Topic: &name})
			}
		}
		resp, err := req.RequestWith(ctx, c.client)
		if err != nil {
			return topic{}, fault(err, "connect to Kafka")
		}
		for _, got := range resp.Topics {
			if got.Topic != nil {
				c.topics[*got.Topic] = newTopic(got)
			}
		}
	}
	return c.topics[name], fault(c.topics[name].err, "look up topic %s", name)
}

func newTopic(got kmsg.MetadataResponseTopic) topic {
	t := topic{name: *got.Topic, id: got.TopicID, leaders: make([]int32, len(got.Partitions)), readAt: time.Now()}
	if got.ErrorCode != kerr.UnknownTopicOrPartition.Code {
		t.err = kerr.ErrorForCode(got.ErrorCode)
	}
	for _, p := range got.Partitions {
		if p.Partition >= 0 && int(p.Partition) < len(t.leaders) {
			t.leaders[p.Partition] = p.Leader
		}
	}
	return t
}

// forget makes the next look at the topic ask the brokers.
func (c *cluster) forget(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.topics, name)
}

// withTopic calls do until the topic exists and its leaders have settled.
func (c *cluster) withTopic(ctx context.Context, name string, do func(topic) error) error {
	for start := time.Now(); ; {
		t, err := c.topic(ctx, name)
		if err == nil && !t.exists() {
			err = kerr.UnknownTopicOrPartition
		} else if err == nil {
			err = do(t)
		}
		if err == nil {
			return nil
		}
		if c.forget(name); !kerr.IsRetriable(err) || time.Since(start) > settleTime || !pause(ctx, 50*time.Millisecond) {
			return err
		}
	}
}

// pause reports whether ctx has lasted that long.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// design is how a topic is to be created.
type design struct {
	name                 string
	partitions, replicas int64
	configs              map[string]string
}

// create makes a topic unless it exists. With trial set, it only asks whether it could.
func (c *cluster) create(ctx context.Context, d design, trial bool) error {
	want := kmsg.CreateTopicsRequestTopic{Topic: d.name, NumPartitions: int32(d.partitions), ReplicationFactor: int16(d.replicas)}
	for name, value := range d.configs {
		want.Configs = append(want.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: name, Value: &value})
	}
	req := kmsg.NewPtrCreateTopicsRequest()
	req.Topics, req.ValidateOnly = []kmsg.CreateTopicsRequestTopic{want}, trial
	resp, err := req.RequestWith(ctx, c.client)
	if err == nil && len(resp.Topics) == 1 && resp.Topics[0].ErrorCode != kerr.TopicAlreadyExists.Code {
		err = brokerError(resp.Topics[0].ErrorCode, resp.Topics[0].ErrorMessage)
	}
	return fault(err, "create topic %s", d.name)
}

// ensure returns a topic as it is now, once it has been created if need be.
func (c *cluster) ensure(ctx context.Context, d design) (topic, error) {
	c.forget(d.name)
	t, err := c.topic(ctx, d.name)
	if err != nil || t.exists() {
		return t, err
	}
	if err := c.create(ctx, d, false); err != nil {
		return t, err
	}
	c.forget(d.name)
	err = c.withTopic(ctx, d.name, func(created topic) error {
		t = created
		return nil
	})
	return t, fault(err, "wait for the new topic %s", d.name)
}

// topicConfig is what a producer must know of a topic's configuration.
type topicConfig struct {
	maxBytes  int
	compacted bool
}

func (c *cluster) config(ctx context.Context, name string) (config topicConfig, err error) {
	req := kmsg.NewPtrDescribeConfigsRequest()
	req.Resources = []kmsg.DescribeConfigsRequestResource{
		{ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: name, ConfigNames: []string{"max.message.bytes", "cleanup.policy"}},
	}
	config.maxBytes = defaultBatchBytes
	err = c.withTopic(ctx, name, func(topic) error {
		resp, err := req.RequestWith(ctx, c.client)
		if err != nil {
			return err
		} else if len(resp.Resources) != 1 {
			return errIncomplete
		}
		for _, entry := range resp.Resources[0].Configs {
			switch {
			case entry.Value == nil:
			case entry.Name == "cleanup.policy":
				config.compacted = strings.Contains(*entry.Value, "compact")
			case entry.Name == "max.message.bytes":
				config.maxBytes, err = strconv.Atoi(*entry.Value)
			}
		}
		return errors.Join(err, brokerError(resp.Resources[0].ErrorCode, resp.Resources[0].ErrorMessage))
	})
	if config.maxBytes = min(config.maxBytes, maxRecordBytes); err == nil {
		if was, known := c.limits.Swap(name, config.maxBytes); known && was != config.maxBytes {
			c.changes.Add(1)
		}
	}
	return config, fault(err, "read the configuration of topic %s", name)
}

// defaultBatchBytes is within the brokers' default for max.message.bytes.
const defaultBatchBytes = 1_000_000

// batchLimit tells a producer how large a topic's batches may be.
func (c *cluster) batchLimit(name string) int32 {
	if limit, ok := c.limits.Load(name); ok {
		return int32(limit.(int))
	}
	return defaultBatchBytes
}

var errIncomplete = errors.New("the broker's answer is incomplete")
