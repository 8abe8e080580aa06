package kafka

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector/targettest"
	"github.com/tailrace/tailrace/internal/lab"
)

var committed = change.Txn{At: change.Position{At: "00000001/000000FF"}, Time: time.UnixMicro(1700000000123456), ID: "42"}

var processedAt = regexp.MustCompile(`("op":"."),"ts_ms":\d{13},"ts_us":\d{16},"ts_ns":\d{19}`)

// verbatim returns each record's headers, key and value, less the time at which it was made.
func (b *broker) verbatim(topic string) (lines []string) {
	for _, r := range b.consume(topic) {
		lines = append(lines, fmt.Sprintf("%s %s %s", r.Headers, r.Key, processedAt.ReplaceAll(r.Value, []byte("$1"))))
	}
	return lines
}

func TestEnvelope(t *testing.T) {
	b, s := newBroker(t, nil), table("pets", 1, integer, words)
	s.System = "postgres"
	d, loaded := b.drive(), rows(s, 1, "Rex")
	loaded.Origins = []change.Origin{{Txn: committed}}
	d.Load(s, loaded)
	changes := add(add(add(add(add(change.NewBatch(s), change.Insert, 2, "Tom"), change.Update, 2, nil), change.Before, 1), change.Update, 50, "Rex"), change.Delete, 2)
	changes.Origins = []change.Origin{{Txn: committed, Ordinal: 7}}
	emptied := add(change.NewBatch(s), change.Truncate)
	emptied.Origins = []change.Origin{{Txn: committed, Ordinal: 12}}
	if err := attempt(d, changes, emptied); err != nil {
		t.Fatal(err)
	}

	source := func(snapshot bool) string {
		return fmt.Sprintf(`"source":{"version":"tailrace","connector":"postgresql","name":"test","ts_ms":1700000000123,"snapshot":"%t","db":"shop",`+
			`"sequence":"[null,\"4294967551\"]","ts_us":1700000000123456,"ts_ns":1700000000123456000,"schema":"main","table":"pets",`+
			`"txId":42,"lsn":4294967551,"xmin":null},"transaction":null`, snapshot)
	}
	const id = "tailrace.id=test.main.pets:00000001/000000FF:"
	equal(t, []string{
		`tailrace.id=test.main.pets:load-1700000000123456:0 {"c0":1} {"before":null,"after":{"c0":1,"c1":"Rex"},` + source(true) + `,"op":"r"}`,
		id + `7 {"c0":2} {"before":null,"after":{"c0":2,"c1":"Tom"},` + source(false) + `,"op":"c"}`,
		id + `8 {"c0":2} {"before":null,"after":{"c0":2,"c1":null},` + source(false) + `,"op":"u"}`,
		id + `9,__debezium.newkey={"c0":50} {"c0":1} {"before":{"c0":1,"c1":null},"after":null,` + source(false) + `,"op":"d"}`,
		id + `9.t,__debezium.newkey={"c0":50} {"c0":1} `,
		id + `10,__debezium.oldkey={"c0":1} {"c0":50} {"before":null,"after":{"c0":50,"c1":"Rex"},` + source(false) + `,"op":"c"}`,
		id + `11 {"c0":2} {"before":{"c0":2,"c1":null},"after":null,` + source(false) + `,"op":"d"}`,
		id + `11.t {"c0":2} `,
		id + `12 {"c0":null} {"before":null,"after":null,` + source(false) + `,"op":"t"}`,
	}, b.verbatim(petsTopic))
	d.Expect(s)
}

func TestFlatJSON(t *testing.T) {
	b, s := newBroker(t, options{"format": "json"}), table("log", 0, integer, words)
	s.Columns[1].Name = "_tr_op"
	changes := add(add(rows(s, 1, "a"), change.Before, 1, "a"), change.Update, 1, "b")
	changes.Origins = []change.Origin{{Txn: committed}}
	b.drive().Apply(changes)
	const id, at = "tailrace.id=test.main.log:00000001/000000FF:", `"_tr_time":"2023-11-14T22:13:20.123456Z"`
	equal(t, []string{
		id + `0  {"_tr_op":"I",` + at + `,"c0":1,"_tr_op_":"a"}`,
		id + `1  {"_tr_op":"D",` + at + `,"c0":1,"_tr_op_":"a"}`,
		id + `2  {"_tr_op":"I",` + at + `,"c0":1,"_tr_op_":"b"}`,
	}, b.verbatim("test.main.log"))
}

// A tombstone has a null value under the very bytes of the key, though a column came in between.
func TestTombstones(t *testing.T) {
	for _, on := range []bool{true, false} {
		b := newBroker(t, options{"schemas.enable": "true", "tombstones.on.delete": fmt.Sprint(on)})
		d := b.drive()
		d.Apply(rows(pets, 1, "Rex"))
		d.Apply(add(change.NewBatch(table("pets", 1, integer, words, words)), change.Delete, 1))
		var nulls []bool
		for _, r := range b.consume(petsTopic) {
			equal(t, `{"schema":{"type":"struct","fields":[{"type":"int64","optional":false,"field":"c0"}],"optional":false,"name":"test.main.pets.Key"},"payload":{"c0":1}}`, string(r.Key))
			nulls = append(nulls, r.Value == nil)
		}
		equal(t, map[bool][]bool{true: {false, false, true}, false: {false, false}}[on], nulls)
	}
}

func TestOldImagesAndLostCells(t *testing.T) {
	b, whole := newBroker(t, nil), table("whole", 1, integer, words)
	whole.WholeOld = true
	d, unchanged := b.drive(), targettest.Unchanged{}
	d.Must(attempt(d, add(add(change.NewBatch(whole), change.Before, 1, "Rex"), change.Update, 1, unchanged)))
	if got := string(b.consume("test.main.whole")[0].Value); !strings.HasPrefix(got, `{"before":{"c0":1,"c1":"Rex"},"after":{"c0":1,"c1":"Rex"}`) {
		t.Fatal(got)
	}
	changes := add(add(rows(pets, 1, "Rex"), change.Before, 1), change.Update, 2, unchanged)
	d.Must(attempt(d, add(add(changes, change.Update, 1, unchanged), change.Update, 1, unchanged)))
	b.expect(petsTopic, `c {"c0":1} {"c0":1,"c1":"Rex"}`, `d {"c0":1}`, `tombstone {"c0":1}`, `c {"c0":2} {"c0":2,"c1":"Rex"}`,
		`u {"c0":1} {"c0":1,"c1":null}`, `u {"c0":1} {"c0":1,"c1":null}`)
	equal(t, []int64{0, 2}, []int64{d.Inspect(whole).Mapped, d.Inspect(pets).Mapped})
}

// librdkafka's murmur2_random is written to match the Java producer.
func TestPartitionsAreJavas(t *testing.T) {
	b := newBroker(t, options{"topic.creation.default.partitions": "7"})
	d := b.drive()
	d.Apply(many(pets, 0, 200))
	ours, theirs, lines := map[string]int{}, map[string]int{}, ""
	for _, r := range b.consume(petsTopic) {
		ours[string(r.Key)], lines = r.Partition, lines+string(r.Key)+"|x\n"
	}
	d.Must(b.CreateTopic("theirs", 7, nil))
	produce := lab.Kcat(t, b.address(), "-P", "-t", "theirs", "-K", "|", "-X", "partitioner=murmur2_random")
	produce.Stdin = strings.NewReader(lines)
	d.Must(produce.Run())
	for _, r := range b.consume("theirs") {
		theirs[string(r.Key)] = r.Partition
	}
	equal(t, 200, len(ours))
	equal(t, theirs, ours)

	// A truncate is in order with the changes to every key.
	d.Must(attempt(d, add(change.NewBatch(pets), change.Truncate), many(pets, 5, 1)))
	d.Expect(pets, `5|"pet"`)
}

func TestOneTopicForAll(t *testing.T) {
	b, toys := newBroker(t, options{"topic": "all"}), table("toys", 1, integer, words)
	d := b.drive()
	d.Load(pets, rows(pets, 1, "Rex"))
	d.Load(toys, rows(toys, 1, "ball"))
	d.Must(attempt(d, add(change.NewBatch(toys), change.Truncate)))
	b.expect("all", `r {"c0":1,"__dbz__physicalTableIdentifier":"test.main.pets"} {"c0":1,"c1":"Rex"}`,
		`r {"c0":1,"__dbz__physicalTableIdentifier":"test.main.toys"} {"c0":1,"c1":"ball"}`, "t")
	d.Check(pets)
	d.Expect(toys)
}

func TestResync(t *testing.T) {
	b := newBroker(t, nil)
	d, seen := b.drive(), 0
	resync := func(s *change.Schema, loaded *change.Batch, want ...string) {
		t.Helper()
		d.Load(s, loaded)
		d.Check(s)
		all := b.summary(petsTopic)
		equal(t, want, all[seen:])
		seen = len(all)
	}
	resync(pets, rows(pets, 1, "same", 2, "old", 3, "gone"), `r {"c0":1} {"c0":1,"c1":"same"}`, `r {"c0":2} {"c0":2,"c1":"old"}`, `r {"c0":3} {"c0":3,"c1":"gone"}`)
	resync(pets, rows(pets, 1, "same", 2, "new", 4, "born"),
		`r {"c0":4} {"c0":4,"c1":"born"}`, `d {"c0":3}`, `tombstone {"c0":3}`, `r {"c0":2} {"c0":2,"c1":"new"}`)
	retyped := table("pets", 1, integer, integer)
	resync(retyped, rows(retyped, 1, 7, 4, 8), `d {"c0":2}`, `tombstone {"c0":2}`, `r {"c0":1} {"c0":1,"c1":7}`, `r {"c0":4} {"c0":4,"c1":8}`)
	resync(retyped, rows(retyped, 1, 7), `d {"c0":4}`, `tombstone {"c0":4}`)
	rekeyed := table("pets", 1, words)
	resync(rekeyed, rows(rekeyed, "1"), `d {"c0":1}`, `tombstone {"c0":1}`, `r {"c0":"1"} {"c0":"1"}`)

	keyless := table("pets", 0, words)
	staged, txn := d.Stage(rows(keyless, "1")), d.Begin()
	expectFault(t, txn.Replace(t.Context(), keyless, staged), change.StopTable, "no key", "cleanup.policy")
	txn.Rollback()

	log, wider := table("log", 0, words), table("log", 0, integer)
	d.Load(log, rows(log, "a", "a"))
	d.Load(log, rows(log, "a", "b"))
	d.Load(wider, rows(wider, 1))
	d.Check(wider)
	b.expect("test.main.log", `r {"c0":"a"}`, `r {"c0":"a"}`, `r {"c0":"b"}`, "d", "t", `r {"c0":1}`)
}

func TestResyncBeyondMemory(t *testing.T) {
	b := newBroker(t, options{"topic.creation.default.partitions": "2"})
	b.memory = 128 << 10
	d := b.drive()
	d.Load(pets, many(pets, 0, 6000))
	d.Load(pets, many(pets, 2000, 3000), many(pets, 5000, 2000))
	d.Check(pets)
	counts, ids := map[string]int{}, map[string]bool{}
	for _, r := range b.consume(petsTopic) {
		var value struct{ Op string }
		_ = json.Unmarshal(r.Value, &value)
		counts[value.Op]++
		ids[r.Headers] = true
	}
	equal(t, map[string]int{"r": 7000, "d": 2000, "": 2000}, counts)
	equal(t, 11000, len(ids))
}

func TestScanBeyondMemory(t *testing.T) {
	b := newBroker(t, nil)
	b.memory = 16 << 10
	d := b.drive()
	for keys := range 2 {
		s := table(fmt.Sprint("t", keys), keys, integer, integer, words)
		h := targettest.History{Rand: rand.New(rand.NewPCG(7, 8)), Schema: s, Keys: 1500, Padding: 200}
		changes, lost := filled(h.Next(6000))
		equal(t, 0, lost)
		d.Apply(changes)
		d.Check(s)
	}
}

func TestTopicNames(t *testing.T) {
	equal(t, "p.public.order_lines-2024", qualified("p", change.Name{Schema: "public", Table: "order_lines-2024"}))
	equal(t, "p.a--2Eb.--C3--A9--2D", qualified("p", change.Name{Schema: "a.b", Table: "é-"}))
	random, owners := rand.New(rand.NewPCG(9, 9)), map[string]change.Name{}
	part := func() (text string) {
		for range random.IntN(5) {
			text += []string{"-", "--", ".", "2E", "2D", "_", "é", "@", "`", strings.Repeat("€", 40)}[random.IntN(10)]
		}
		return text
	}
	for range 20000 {
		name := change.Name{Schema: part(), Table: part()}
		topic := qualified("p", name)
		if owner, taken := owners[topic]; taken && owner != name || !legalTopic.MatchString(topic) || len(topic) > maxTopicName {
			t.Fatalf("%q has the topic %q, which is that of %q", name, topic, owner)
		}
		owners[topic] = name
	}
}

func TestTopicsAreCreated(t *testing.T) {
	b, log := newBroker(t, nil), table("log", 0, words)
	d := b.drive()
	d.Apply(rows(pets, 1, "Rex"))
	d.Apply(rows(log, "a"))
	var compacted []bool
	for _, name := range []string{"_tailrace.test", petsTopic, "test.main.log"} {
		config, err := b.open().cluster.config(t.Context(), name)
		d.Must(err)
		compacted = append(compacted, config.compacted)
	}
	equal(t, []bool{true, true, false}, compacted)

	for i := range 20 {
		d.Apply(add(change.NewBatch(pets), change.Update, 1, fmt.Sprint(i)))
	}
	b.Compact()
	d.Use(b.open())
	d.Check(pets)
	if !slices.Contains(b.summary(petsTopic), `u {"c0":1} {"c0":1,"c1":"19"}`) {
		t.Fatal("compaction has lost the last change")
	}
}
