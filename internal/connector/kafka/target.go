package kafka

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

const (
	// writers is how many transactions can have records out at once. The ids are
	// stored in the brokers, so a later release may raise it but never lower it.
	writers = 4
	// loaders is how many of those can be loads, so that none holds up the stream.
	loaders = 2
)

type target struct {
	*settings
	config   connector.Config
	cluster  *cluster
	registry *registry // or nil
	records  *stateLog[connector.Record]
	tables   *stateLog[tableState]

	// claiming guards recorder, self and saved, and is held while producers are started.
	claiming sync.Mutex
	recorder *producer
	// self is who this process last tried to claim the record as, and saved the last record that it wrote.
	self  *holder
	saved []byte
	// claimed is set while this process is the writer. Then tables is current
	// with no reading, as long as no producer is broken.
	claimed atomic.Bool

	// A producer that no txn holds is in idle, or in broken, which mu guards.
	producers []*producer
	idle      chan *producer
	mu        sync.Mutex
	broken    []*producer
	// loads has an entry for each txn that is loading a table.
	loads chan struct{}

	// outlets holds a *outlet, and overran whether the last transaction timed out, by table name.
	outlets, overran sync.Map
}

func newTarget(c connector.Config, s *settings) (*target, error) {
	t := &target{settings: s, config: c, idle: make(chan *producer, writers), loads: make(chan struct{}, loaders)}
	var err error
	if s.registryURL != "" {
		if t.registry, err = newRegistry(s); err != nil {
			return nil, err
		}
	}
	client, err := kgo.NewClient(s.clientOptions...)
	if err != nil {
		return nil, usage("the Kafka settings do not go together: %w", err)
	}
	name := ownPrefix + "." + c.Pipeline
	t.cluster = &cluster{client: client, topics: map[string]topic{}}
	t.records = &stateLog[connector.Record]{cluster: t.cluster, topic: name, partition: recordPartition, entries: map[string]entry[connector.Record]{}}
	t.tables = &stateLog[tableState]{cluster: t.cluster, topic: name, partition: tablesPartition, entries: map[string]entry[tableState]{}}
	t.recorder = &producer{id: name + ".record", timeout: s.deliveryTimeout}
	for i := range writers {
		p := &producer{id: fmt.Sprint(name, ".", i), timeout: s.deliveryTimeout}
		t.producers, t.broken = append(t.producers, p), append(t.broken, p)
	}
	return t, nil
}

var _ interface {
	connector.Journal
	connector.Forgetful
} = (*target)(nil)

func (*target) Interval() time.Duration    { return 0 }
func (*target) Together() bool             { return true }
func (*target) Mirrors(change.Name) bool   { return false }
func (*target) KeepsPast(change.Name) bool { return true }
func (*target) Forgetful()                 {}

func (t *target) Close() error {
	for _, p := range append(t.producers, t.recorder) {
		p.close()
	}
	if t.cluster.client.Close(); t.registry != nil {
		t.registry.client.CloseIdleConnections()
	}
	return nil
}

// nameOf returns what a table is called in the state topic and in its events' ids.
func (t *target) nameOf(table change.Name) string { return qualified(t.config.Pipeline, table) }

func (t *target) topicOf(table change.Name) string {
	return cmp.Or(t.topic, qualified(t.prefix, table))
}

// state returns what is committed of a table, or nil. Unless this process is the writer, that may be as of age ago.
func (t *target) state(ctx context.Context, table change.Name, age time.Duration) (*tableState, error) {
	err := connector.ErrConflict
	if t.claimed.Load() {
		err = t.settle(ctx)
	}
	if errors.Is(err, connector.ErrConflict) {
		err = t.tables.sync(ctx, age, 0)
	}
	if err != nil {
		return nil, err
	}
	return t.stored(t.nameOf(table))
}

func (t *target) stored(name string) (*tableState, error) {
	state, err := t.tables.get(name)
	if state != nil && (state.Checkpoint == nil || state.Checkpoint.Schema == nil || len(state.Since) == 0) {
		return nil, change.Faultf(change.StopTable, "the state of %s in topic %s is damaged", name, t.tables.topic)
	}
	return state, err
}

// surveyAge lets a look at each of many tables share one reading of the state.
const surveyAge = 20 * time.Millisecond

func (t *target) Inspect(ctx context.Context, table change.Name) (connector.Copy, error) {
	state, err := t.state(ctx, table, surveyAge)
	if err == nil && state == nil {
		if err = t.vacant(ctx, table); change.ClassOf(err) == change.StopTable {
			// Another process may have made the table's first commit meanwhile.
			if again, _ := t.state(ctx, table, 0); again != nil {
				state, err = again, nil
			}
		}
	}
	if err != nil || state == nil {
		return connector.Copy{}, err
	}
	damage, err := t.damage(ctx, table, state)
	checkpoint := *state.Checkpoint
	return connector.Copy{Checkpoint: &checkpoint, Rows: state.Rows, Mapped: state.Mapped, Damage: damage}, err
}

// vacant fails if a table's own topic has a committed record. A topic that the user has named may hold anything.
func (t *target) vacant(ctx context.Context, table change.Name) error {
	if t.layout.Shared {
		return nil
	}
	found, err := t.cluster.topic(ctx, t.topicOf(table))
	for partition := 0; err == nil && partition < len(found.leaders); partition++ {
		_, err = t.cluster.read(ctx, span{topic: found.name, partition: int32(partition)}, func(r *kgo.Record) error {
			if _, ours := placeOf(r, t.nameOf(table)); ours && t.acks != "all" {
				return nil // left by a first load that failed
			}
			return change.Faultf(change.StopTable, "topic %s holds records that pipeline %s has no checkpoint for", found.name, t.config.Pipeline).
				WithFix("set topic.prefix to use other topics, or delete that one")
		})
	}
	return err
}

// damage says why a table's records can no longer follow those that it has.
func (t *target) damage(ctx context.Context, table change.Name, state *tableState) (string, error) {
	if name := t.topicOf(table); name != state.Topic {
		return fmt.Sprintf("its topic was %s and is now %s", state.Topic, name), nil
	}
	found, err := t.cluster.topic(ctx, state.Topic)
	if err == nil && !state.in(found) { // a broker that has just started may not know better
		t.cluster.forget(state.Topic)
		found, err = t.cluster.topic(ctx, state.Topic)
	}
	switch {
	case err != nil:
		return "", err
	case !found.exists():
		return fmt.Sprintf("topic %s was deleted", state.Topic), nil
	case !state.in(found):
		return fmt.Sprintf("topic %s was deleted and created again", state.Topic), nil
	case state.Layout != t.layout || state.Prefix != t.prefix:
		return "", change.Faultf(change.StopTable, "topic %s was written with another format, schemas.enable, decimal.handling.mode or topic.prefix", state.Topic).
			WithFix("set those as they were; or choose another topic, or delete this one, and resync the table")
	case len(found.leaders) != len(state.Since):
		return fmt.Sprintf("topic %s has %d partitions where it had %d, which moves keys", state.Topic, len(found.leaders), len(state.Since)), nil
	}
	return "", nil
}

// in reports whether the table's records are in that topic, and not in an earlier one of its name.
func (s *tableState) in(t topic) bool {
	return t.exists() && t.name == s.Topic && bytes.Equal(t.id[:], s.TopicID)
}

// designOf keeps every change of a key for a week and its last for ever, so that a new consumer gets the whole table.
func (t *target) designOf(s *change.Schema) design {
	policy := cmp.Or(t.cleanup, "compact")
	if len(s.Key) == 0 || t.layout.Shared && t.cleanup == "" {
		policy = "delete" // a compacted topic takes no record without a key
	}
	const week = "604800000"
	configs := map[string]string{"cleanup.policy": policy, "retention.ms": cmp.Or(t.retention, "-1")}
	if policy != "delete" {
		configs["min.compaction.lag.ms"], configs["delete.retention.ms"] = week, week
	}
	return design{t.topicOf(s.Name), t.partitions, t.replicas, configs}
}
