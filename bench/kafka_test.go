//go:build bench

package bench

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace/tailrace/internal/lab"
)

func TestKafka(t *testing.T) {
	s := newSource(t, orders)
	var topics []topic
	var loads, peer, ours samples
	for i := range *repetitions {
		k := newTopic(t, s, fmt.Sprint("kafka", i+1))
		topics, loads = append(topics, k), append(loads, k.run(t, k.command(t, "--once")))
		k.requireEvents(t, map[string]int{"r": s.rows}, "true")
	}
	load := newSection(t, "Load %s to Kafka, %d rows", s.table, s.rows)
	load.time("tailrace", loads)
	load.ownMemory(loads)

	b := s.writeBacklog(t)
	for _, k := range topics {
		peer = append(peer, b.recvlogical(t))
		ours = append(ours, k.run(t, k.command(t, "--once")))
		n := s.transactions
		k.requireEvents(t, map[string]int{"c": 50 * n, "u": 40 * n, "d": 10 * n, "tombstone": 10 * n}, "id > loaded() OR updated_at >= '2026-01-01 00:00+00'")
	}
	backlog := newSection(t, "Backlog of %s to Kafka, %d changes", s.table, 100*s.transactions)
	backlog.time("pg_recvlogical to nowhere", peer)
	backlog.time("tailrace", ours)
	backlog.ratio("speed against pg_recvlogical", peer, ours, goal{atLeast: 1})
	backlog.ownMemory(ours)

	topics[0].latency(t)
}

// topic is a pipeline into a kfake of its own, which runs in this process and so beside the one that is measured.
type topic struct {
	pipeline
	cluster        *kfake.Cluster
	brokers, topic string
}

func newTopic(t *testing.T, s *source, name string) topic {
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.DefaultNumPartitions(3))
	must(t, err)
	t.Cleanup(cluster.Close)
	brokers := cluster.ListenAddrs()[0]
	return topic{s.newPipeline(t, name, "kafka://"+brokers), cluster, brokers, name + ".public." + s.table}
}

// requireEvents counts the topic's events, compares the last of each key with
// the source's rows that meet a condition, and then empties the topic.
func (k topic) requireEvents(t *testing.T, want map[string]int, condition string) {
	t.Logf("checking topic %s", k.topic)
	counts, rows := map[string]int{}, map[int64]string{}
	lab.Consume(t, k.brokers, k.topic, func(r lab.KafkaRecord) {
		e := struct {
			Op    string
			After struct {
				ID        int64
				Status    string
				UpdatedAt string `json:"updated_at"`
			}
		}{Op: "tombstone"}
		if r.Value != nil {
			must(t, json.Unmarshal(r.Value, &e))
		}
		if counts[e.Op]++; e.After.ID != 0 {
			rows[e.After.ID] = fmt.Sprint(e.After.ID, " ", e.After.Status, " ", e.After.UpdatedAt)
		}
	})
	if !maps.Equal(counts, want) {
		t.Fatalf("the topic has the events %v, want %v", counts, want)
	}
	source := lab.Query(t, k.url, `SELECT concat_ws(' ', id, status, to_char(updated_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'))
		FROM orders WHERE `+condition)
	if slices.Sort(source); !slices.Equal(source, slices.Sorted(maps.Values(rows))) {
		t.Fatalf("the topic's %d rows differ from the source's %d", len(rows), len(source))
	}
	for _, p := range k.cluster.PartitionInfos(k.topic) {
		must(t, k.cluster.DeleteRecords(k.topic, p.Partition, p.HighWatermark))
	}
}

// latency times each change from its commit in the source until a read_committed consumer has it.
func (k topic) latency(t *testing.T) {
	const perSecond, perTransaction, warmUp = 10_000, 20, 2
	seconds := max(3, scaled(20))
	total := (warmUp + seconds) * perSecond
	t.Logf("writing %d changes a second for %d s", perSecond, warmUp+seconds)
	lab.Exec(t, k.url, fmt.Sprintf("CREATE TABLE stock AS SELECT * FROM gen(1, %d)", perTransaction))
	k.settle(t)
	running := watch(t, k.command(t, "--tables", k.table))
	consumer, err := kgo.NewClient(kgo.SeedBrokers(k.brokers), kgo.ConsumeTopics(k.topic), kgo.FetchIsolationLevel(kgo.ReadCommitted()))
	must(t, err)
	defer consumer.Close()
	ctx, cancel := context.WithTimeout(t.Context(), time.Duration(seconds)*time.Second+2*time.Minute)
	defer cancel()
	received := make(chan []float64)
	go func() {
		var delays []float64
		for len(delays) < total && ctx.Err() == nil {
			records, now := consumer.PollFetches(ctx).Records(), time.Now().UnixMicro()
			for _, r := range records {
				_, rest, _ := bytes.Cut(r.Value, []byte(`"ts_us":`)) // the first is the source's
				committed, _ := strconv.ParseInt(string(rest[:max(0, bytes.IndexByte(rest, ','))]), 10, 64)
				delays = append(delays, float64(now-committed)/1000)
			}
		}
		received <- delays
	}()

	conn, _ := connect(t, k.url)
	defer conn.Close(t.Context())
	columns := strings.Join(lab.Query(t, k.url, "SELECT attname FROM pg_attribute WHERE attrelid = 'stock'::regclass AND attnum > 1 ORDER BY attnum"), ", ")
	_, err = conn.Prepare(ctx, "add", "INSERT INTO orders SELECT id + $1::bigint, "+columns+" FROM stock", nil)
	must(t, err)
	start := time.Now()
	for n := 0; n < total; n += perTransaction {
		time.Sleep(time.Until(start.Add(time.Duration(n) * time.Second / perSecond)))
		must(t, conn.ExecPrepared(ctx, "add", [][]byte{fmt.Append(nil, 1<<40+n)}, nil, nil).Read().Err)
	}
	rate := float64(total) / time.Since(start).Seconds()
	delays := <-received
	running.Stop(syscall.SIGINT)
	whole := running.finish(t)
	k.requireEvents(t, map[string]int{"c": total}, "id > 1::bigint << 40")

	delays = slices.Sorted(slices.Values(delays[warmUp*perSecond:]))
	report := newSection(t, "Commit to visible in Kafka, %d s", seconds)
	report.figure("changes a second", "%.0f", rate, goal{atLeast: 0.99 * perSecond})
	report.figure("median", "%.0f ms", median(delays), goal{})
	report.figure("p99", "%.0f ms", delays[len(delays)*99/100], goal{atMost: 100})
	report.ownMemory(samples{whole})
}
