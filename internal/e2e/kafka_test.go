package e2e

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tailrace/tailrace/internal/lab"
)

// kafka is a fake cluster, and a pipeline named shop that writes to it.
type kafka struct {
	*pipeline
	cluster *kfake.Cluster
	brokers string
}

func newKafka(t *testing.T, source, query string) kafka {
	cluster, err := kfake.NewCluster(kfake.NumBrokers(3), kfake.DefaultNumPartitions(3))
	must(t, err)
	t.Cleanup(cluster.Close)
	brokers := strings.Join(cluster.ListenAddrs(), ",")
	return kafka{newPipeline(t, source, "kafka://"+brokers+query, "--name", "shop"), cluster, brokers}
}

// envelope is the value of a record. A tombstone's Op is "".
type envelope struct {
	Op    string
	After map[string]json.RawMessage
}

func (k kafka) consume(table string, each func(key string, e envelope)) {
	ids := map[string]bool{}
	lab.Consume(k.t, k.brokers, "shop.public."+table, func(r lab.KafkaRecord) {
		var e envelope
		if r.Value != nil {
			must(k.t, json.Unmarshal(r.Value, &e))
		}
		if ids[r.Headers] {
			k.t.Fatalf("two records have %s", r.Headers)
		}
		ids[r.Headers] = true
		each(string(r.Key), e)
	})
}

// requireEachChangeOnce follows each row's revision, which every update raises by one, up to what the source has.
func (k kafka) requireEachChangeOnce(source, table, key, balance string) (changes int) {
	revisions, rows := map[string]int{}, map[string]string{}
	k.consume(table, func(id string, e envelope) {
		var revision int
		must(k.t, json.Unmarshal(e.After["revision"], &revision))
		last, seen := revisions[id]
		if seen && (e.Op != "u" || revision != last+1) || !seen && e.Op != "r" && (e.Op != "c" || revision != 0) {
			k.t.Fatalf("%s %s: op %q brings revision %d after %d (seen: %t)", table, id, e.Op, revision, last, seen)
		}
		if e.Op != "r" {
			changes++
		}
		revisions[id], rows[id] = revision, fmt.Sprintf("%s %d %s", e.After[key], revision, e.After[balance])
	})
	want := lab.Query(k.t, source, fmt.Sprintf("SELECT concat_ws(' ', %s, revision, %s) FROM %s", key, balance, table))
	var got []string
	for _, row := range rows {
		got = append(got, row)
	}
	if slices.Sort(want); !slices.Equal(want, slices.Sorted(slices.Values(got))) {
		k.t.Fatalf("the %d rows in the topic of %s differ from the source's %d", len(got), table, len(want))
	}
	return changes
}

const countRevisions = `
ALTER TABLE pgbench_history ADD hid bigserial PRIMARY KEY;
CREATE FUNCTION revise() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.revision = OLD.revision + 1; RETURN NEW; END';
DO $$ DECLARE t text; BEGIN FOREACH t IN ARRAY '{accounts,branches,tellers,history}'::text[] LOOP
  EXECUTE format('ALTER TABLE pgbench_%s ADD revision int NOT NULL DEFAULT 0', t);
  EXECUTE format('CREATE TRIGGER revise BEFORE UPDATE ON pgbench_%s FOR EACH ROW EXECUTE FUNCTION revise()', t);
END LOOP; END $$`

func TestKafkaKilledUnderPgbench(t *testing.T) {
	pg := newest(t)
	source := pg.NewDatabase(t)
	launch(t, exec.Command(pg.Bin("pgbench"), "--initialize", "--quiet", source)).exits(0)
	lab.Exec(t, source, countRevisions)
	k := newKafka(t, source, "")
	lab.Binary(t) // built before the writes begin
	writer := launch(t, exec.Command(pg.Bin("pgbench"), "--no-vacuum", "--client=2", "--rate=200", "--time=3600", source))

	// The first run dies with part of its largest table in the topic.
	const accounts = "shop.public.pgbench_accounts"
	taken := 0
	stall := k.cluster.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Topic: accounts, Err: kerr.NotEnoughReplicas, Count: -1, When: func(kmsg.Request) bool {
		taken++
		return taken > 20
	}})
	run := k.start()
	run.await("the load to stall", func() bool { return stall.Hits() > 0 })
	run.kill()
	stall.Remove()
	if !slices.ContainsFunc(k.cluster.PartitionInfos(accounts), func(p *kfake.PartitionInfo) bool { return p.HighWatermark > p.LastStableOffset }) {
		t.Fatal("the killed run had no records in an open transaction")
	}
	killAtRandom(k.pipeline, rand.New(rand.NewPCG(*seed, 0)), "public.pgbench_history")

	writer.kill()
	eventually(t, "pgbench's sessions to end", func() bool {
		return len(lab.Query(t, source, "SELECT 1 FROM pg_stat_activity WHERE application_name = 'pgbench' AND datname = current_database()")) == 0
	})
	k.once()
	for table, columns := range map[string][2]string{
		"accounts": {"aid", "abalance"}, "branches": {"bid", "bbalance"}, "tellers": {"tid", "tbalance"}, "history": {"hid", "delta"},
	} {
		if k.requireEachChangeOnce(source, "pgbench_"+table, columns[0], columns[1]) == 0 && table != "accounts" {
			t.Fatalf("no change to %s was streamed", table)
		}
	}
}

func TestKafkaFollowsATableThroughItsLife(t *testing.T) {
	source := newest(t).NewDatabase(t)
	lab.Exec(t, source, `CREATE TABLE d (id int PRIMARY KEY, n int, body text); ALTER TABLE d ALTER body SET STORAGE EXTERNAL;
		INSERT INTO d VALUES (1, 0, repeat('q', 9000)), (2, 0, 'b')`)
	k := newKafka(t, source, "?topic.creation.default.partitions=1&max.request.size=100000")
	seen := 0
	expect := func(want ...string) {
		t.Helper()
		var got []string
		k.consume("d", func(key string, e envelope) {
			got = append(got, strings.TrimSpace(fmt.Sprintf("%s %s %s %d", e.Op, key, e.After["n"], len(e.After["body"]))))
		})
		if diff := cmp.Diff(want, got[seen:]); diff != "" {
			t.Fatalf("(-want +got):\n%s", diff)
		}
		seen = len(got)
	}
	k.once()
	expect(`r {"id":1} 0 9002`, `r {"id":2} 0 3`)

	// The log has no body for the first two, so it is read from the source.
	lab.Exec(t, source, "UPDATE d SET n = 1 WHERE id = 1")
	k.once()
	lab.Exec(t, source, "UPDATE d SET id = 50 WHERE id = 1; DELETE FROM d WHERE id = 2")
	k.once()
	expect(`u {"id":1} 1 9002`, `d {"id":1}  0`, `{"id":1}  0`, `c {"id":50} 1 9002`, `d {"id":2}  0`, `{"id":2}  0`)

	// A record that is too large stops the table, and is the next one once the limit allows it.
	lab.Exec(t, source, "INSERT INTO d VALUES (7, 0, repeat('x', 300000)); UPDATE d SET n = 2, body = '' WHERE id = 7")
	stopped := k.start("--once").exits(1)
	requireMentions(t, stopped.output()+stopped.log(), "id=7", "max.message.bytes")
	k.args[1] = "kafka://" + k.brokers
	k.once()
	expect(`c {"id":7} 0 300002`, `u {"id":7} 2 2`)

	// A lost log stops the table until the user resyncs it.
	lab.Exec(t, source, "DELETE FROM d WHERE id = 50; INSERT INTO d VALUES (8, 0, '')")
	eventually(t, "the slot to be dropped", func() bool {
		return len(lab.Query(t, source, "SELECT pg_drop_replication_slot(slot_name)"+ourSlot+" AND NOT active")) == 1
	})
	k.start("--once").exits(1)
	k.do(0, "resync", "--table", "public.d")
	k.once()
	expect(`r {"id":8} 0 2`, `d {"id":50}  0`, `{"id":50}  0`)
}
