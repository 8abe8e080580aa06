package kafka

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/targettest"
	"github.com/tailrace/tailrace/internal/lab"
)

type options = map[string]string

var (
	table, add     = targettest.Table, targettest.Append
	integer, words = targettest.Int, targettest.Text
	pets           = table("pets", 1, integer, words)
)

const petsTopic = "test.main.pets"

// broker is a fake cluster, with the settings and the cache that its targets share.
type broker struct {
	*kfake.Cluster
	t        *testing.T
	settings options
	cache    string
	memory   int64
}

func newBroker(t *testing.T, settings options, opts ...kfake.Opt) *broker {
	c, err := kfake.NewCluster(append([]kfake.Opt{kfake.NumBrokers(2), kfake.DefaultNumPartitions(1)}, opts...)...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	return &broker{c, t, settings, t.TempDir(), 32 << 20}
}

func (b *broker) address() string { return strings.Join(b.ListenAddrs(), ",") }

func (b *broker) config(pipeline string, more ...options) connector.Config {
	settings := options{}
	for _, m := range append([]options{b.settings}, more...) {
		maps.Copy(settings, m)
	}
	return connector.Config{
		URL: "kafka://" + b.address(), Settings: settings, Pipeline: pipeline, Database: "shop", Cache: b.cache, Memory: b.memory, Log: slog.New(slog.DiscardHandler),
	}
}

func (b *broker) openAs(pipeline string, more ...options) *target {
	b.t.Helper()
	opened, err := Kind.OpenTarget(b.t.Context(), b.config(pipeline, more...))
	if err != nil {
		b.t.Fatal(err)
	}
	b.t.Cleanup(func() { _ = opened.Close() })
	return opened.(*target)
}

func (b *broker) open(more ...options) *target { return b.openAs(targettest.Pipeline, more...) }

func (b *broker) drive(more ...options) *targettest.Driver {
	b.t.Helper()
	return targettest.NewDriver(b.t, b.open(more...))
}

func (b *broker) consume(topic string, args ...string) (records []lab.KafkaRecord) {
	b.t.Helper()
	lab.Consume(b.t, b.address(), topic, func(r lab.KafkaRecord) { records = append(records, r) }, args...)
	return records
}

// expect compares a topic's records, each as `op key after`, or `tombstone key`.
func (b *broker) expect(topic string, want ...string) {
	b.t.Helper()
	equal(b.t, want, b.summary(topic))
}

func (b *broker) summary(topic string) (lines []string) {
	b.t.Helper()
	for _, r := range b.consume(topic) {
		var value struct {
			Op    string
			After json.RawMessage
		}
		if r.Value == nil {
			value.Op = "tombstone"
		} else if err := json.Unmarshal(r.Value, &value); err != nil {
			b.t.Fatal(err)
		}
		lines = append(lines, strings.Join(strings.Fields(fmt.Sprintf("%s %s %s", value.Op, r.Key, strings.TrimPrefix(string(value.After), "null"))), " "))
	}
	return lines
}

func equal[T any](t *testing.T, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("(-want +got):\n%s", diff)
	}
}

// expectFault fails the test unless err has the class, and its text or its fix has each part.
func expectFault(t *testing.T, err error, class change.Class, parts ...string) {
	t.Helper()
	if err == nil || change.ClassOf(err) != class {
		t.Fatalf("got %v of class %d, want class %d", err, change.ClassOf(err), class)
	}
	for _, part := range parts {
		if text := err.Error() + "\n" + change.FixOf(err); !strings.Contains(text, part) {
			t.Fatalf("%q lacks %q", text, part)
		}
	}
}

// rows returns Inserts, from each row's cells in turn.
func rows(s *change.Schema, cells ...any) *change.Batch {
	b := change.NewBatch(s)
	for row := range slices.Chunk(cells, len(s.Columns)) {
		add(b, change.Insert, row...)
	}
	return b
}

// many returns n pets, with keys from first. About 1,400 fill a chunk.
func many(s *change.Schema, first, n int) *change.Batch {
	b := change.NewBatch(s)
	for i := range n {
		add(b, change.Insert, first+i, "pet")
	}
	return b
}

// attempt writes batches and commits them, and returns the first error.
func attempt(d *targettest.Driver, batches ...*change.Batch) error {
	txn := d.Begin()
	defer txn.Rollback()
	for _, b := range batches {
		if err := txn.Write(d.T.Context(), b); err != nil {
			return err
		}
	}
	return d.Commit(txn, batches[0].Schema)
}

// reminded fills Unchanged cells before the target sees them, as the engine does from the source.
// It also makes an Update of an Insert that replaces a row, which the target would count as a new row.
type reminded struct{ *target }

type remindedTxn struct {
	connector.Txn
	target *target
	// history holds each table's committed rows, and then the changes to it.
	history map[change.Name][]*change.Batch
}

func (r reminded) Begin(ctx context.Context) (connector.Txn, error) {
	txn, err := r.target.Begin(ctx)
	return &remindedTxn{txn, r.target, map[change.Name][]*change.Batch{}}, err
}

func (x *remindedTxn) Write(ctx context.Context, b *change.Batch) error {
	name, all := b.Schema.Name, change.NewBatch(b.Schema)
	keep := func(b *change.Batch) error {
		kept := change.NewBatch(b.Schema)
		kept.AppendRange(b, 0, b.Len())
		x.history[name] = append(x.history[name], kept)
		return nil
	}
	if x.history[name] == nil {
		if err := x.target.Scan(ctx, name, keep); err != nil {
			return err
		}
	}
	_ = keep(b)
	for _, earlier := range x.history[name] {
		if earlier.Schema.SameShape(b.Schema) {
			all.AppendRange(earlier, 0, earlier.Len())
		}
	}
	all, _ = filled(all)
	live := map[string]bool{}
	for row, op := range all.Ops {
		key := string(all.AppendIdentity(nil, row, b.Schema.Key))
		if op == change.Insert && live[key] && key != "" {
			all.Ops[row] = change.Update
		}
		live[key] = op == change.Insert || op == change.Update
	}
	whole := change.NewBatch(b.Schema)
	whole.AppendRange(all, all.Len()-b.Len(), all.Len())
	return x.Txn.Write(ctx, whole)
}

func TestConformance(t *testing.T) {
	for name, settings := range map[string]options{
		"debezium": {"topic.creation.default.partitions": "3"},
		"schemas":  {"schemas.enable": "true", "decimal.handling.mode": "string", "tombstones.on.delete": "false"},
		"flat":     {"format": "json", "compression.type": "zstd"},
		"avro":     {"format": "avro"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			targettest.Run(t, func(t *testing.T) targettest.Open {
				b, more := newBroker(t, settings), options{"topic.prefix": "shop"}
				b.memory = 256 << 10 // so that scans spill
				if name == "avro" {
					more["schema.registry.url"] = newFakeRegistry(t).URL
				}
				return func(_ *testing.T, pipeline string) connector.Target { return reminded{b.openAs(pipeline, more)} }
			})
		})
	}
}
