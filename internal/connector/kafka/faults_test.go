package kafka

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// eachProtocol runs a test with Kafka 4's transactions, and with those of Kafka 3.
func eachProtocol(t *testing.T, settings options, test func(*testing.T, *broker)) {
	t.Parallel()
	t.Run("4", func(t *testing.T) { test(t, newBroker(t, settings)) })
	t.Run("3", func(t *testing.T) { test(t, newBroker(t, settings, kfake.MaxVersions(kversion.V3_5_0()))) })
}

func TestLookingFencesAndCreatesNothing(t *testing.T) {
	b := newBroker(t, nil)
	look := func() {
		t.Helper()
		writes := b.Fault(kfake.Fault{Observe: true, Count: -1, Keys: []kmsg.Key{kmsg.InitProducerID, kmsg.Produce}})
		defer writes.Remove()
		other := b.open()
		findings, checkErr := other.Check(t.Context(), []*change.Schema{pets})
		_, recordErr := other.Record(t.Context())
		_, inspectErr := other.Inspect(t.Context(), pets.Name)
		scanErr := other.Scan(t.Context(), pets.Name, func(*change.Batch) error { return nil })
		if err := errors.Join(checkErr, recordErr, inspectErr, scanErr); err != nil || len(findings) > 0 || writes.Hits() > 0 {
			t.Fatalf("%v, %v and %d writes", err, findings, writes.Hits())
		}
	}
	look()
	if b.TopicInfo(petsTopic) != nil || b.TopicInfo("_tailrace.test") != nil {
		t.Fatal("a topic was created")
	}
	d := b.drive()
	txn := d.Begin()
	d.Must(txn.Write(t.Context(), many(pets, 0, 5000)), flush(t, txn))
	look()
	d.Must(d.Commit(txn, pets))
	look()
}

// The old run has records out when the new one claims the pipeline.
func TestTakeover(t *testing.T) {
	eachProtocol(t, nil, func(t *testing.T, b *broker) {
		old := b.drive()
		old.Apply(rows(pets, 1, "a"))
		frozen, later := old.Begin(), old.Begin()
		old.Must(frozen.Write(t.Context(), many(pets, 10, 5000)))
		step := old.Step(pets)

		d := *old
		d.Use(b.open())
		d.Apply(rows(pets, 2, "b"))
		b.expect(petsTopic, `c {"c0":1} {"c0":1,"c1":"a"}`, `c {"c0":2} {"c0":2,"c1":"b"}`)

		starts := b.Fault(kfake.Fault{Observe: true, Count: -1, Keys: []kmsg.Key{kmsg.InitProducerID}})
		for _, txn := range []connector.Txn{frozen, later} {
			if err := txn.Commit(t.Context(), []connector.Step{step})[0]; !errors.Is(err, connector.ErrConflict) {
				t.Fatalf("got %v, want ErrConflict", err)
			}
		}
		equal(t, 0, starts.Hits())
		for range writers {
			d.Apply(add(change.NewBatch(pets), change.Update, 2, "c"))
		}
		d.Check(pets)
	})
}

func TestRacingClaims(t *testing.T) {
	b := newBroker(t, nil)
	for serial := range int64(8) {
		var claims sync.WaitGroup
		errs := make([]error, 3)
		for i := range errs {
			other := b.open()
			claims.Go(func() {
				errs[i] = other.SaveRecord(t.Context(), &connector.Record{Format: connector.Format, Serial: serial + 1, Epoch: serial + 1, Run: fmt.Sprint(i)})
			})
		}
		claims.Wait()
		last := b.open()
		stored, err := last.Record(t.Context())
		if err == nil && (stored == nil || stored.Serial == serial) { // each fenced another
			err = last.SaveRecord(t.Context(), &connector.Record{Format: connector.Format, Serial: serial + 1})
		}
		for i := range errs {
			if err != nil || errs[i] == nil && stored.Run != fmt.Sprint(i) {
				t.Fatalf("the claims gave %v, and the record is %+v, %v", errs, stored, err)
			}
		}
	}
}

func TestCommitWithUnknownOutcome(t *testing.T) {
	eachProtocol(t, options{"delivery.timeout.ms": "1000"}, func(t *testing.T, b *broker) {
		d := b.drive()
		d.Apply(rows(pets, 1, "a"))
		// The first never reaches the coordinator. The second is carried out, but its answers are lost.
		for commits, answer := range []*kerr.Error{kerr.CoordinatorLoadInProgress, kerr.RequestTimedOut} {
			ends := b.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.EndTxn}, Err: answer, Count: -1})
			if answer == kerr.RequestTimedOut {
				ends.Remove()
				b.commitUnheard()
			}
			starts := b.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.InitProducerID}, Err: kerr.UnknownServerError, Count: -1})
			expectFault(t, attempt(d, rows(pets, 2, "b")), change.Passing)
			_, err := d.Target.Inspect(t.Context(), pets.Name)
			expectFault(t, err, change.Passing)
			ends.Remove()
			starts.Remove()
			c := d.Inspect(pets)
			equal(t, []int64{int64(1 + commits), int64(1 + commits)}, []int64{c.Checkpoint.Commits, c.Rows})
		}
		b.expect(petsTopic, `c {"c0":1} {"c0":1,"c1":"a"}`, `c {"c0":2} {"c0":2,"c1":"b"}`)
	})
}

// commitUnheard carries out the next EndTxn, and tells its sender of an error.
func (b *broker) commitUnheard() {
	relay, relaying := b.open().cluster.client, false
	b.ControlKey(int16(kmsg.EndTxn), func(req kmsg.Request) (kmsg.Response, error, bool) {
		if relaying {
			return nil, nil, false
		}
		relaying = true
		resp, end := req.ResponseKind().(*kmsg.EndTxnResponse), *req.(*kmsg.EndTxnRequest)
		b.SleepControl(func() { _, _ = end.RequestWith(b.t.Context(), relay) })
		resp.ErrorCode = kerr.UnknownServerError.Code
		return resp, nil, true
	})
}

// One row counts up while the brokers time out, lose answers and move the partition.
func TestOrderThroughOutages(t *testing.T) {
	eachProtocol(t, options{"delivery.timeout.ms": "1000"}, func(t *testing.T, b *broker) {
		d, s := b.drive(), table("counter", 1, integer, integer)
		const batches, each = 20, 100
		for i := range batches {
			changes := change.NewBatch(s)
			changes.Origins = []change.Origin{{Ordinal: int64(i * each)}}
			for n := range each {
				add(changes, change.Update, 1, i*each+n)
			}
			switch i % 10 {
			case 3:
				outage := b.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Err: kerr.RequestTimedOut, Count: -1})
				expectFault(t, attempt(d, changes), change.Passing, "did not answer")
				outage.Remove()
				equal(t, int64(i), d.Inspect(s).Checkpoint.Commits)
			case 5:
				b.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Err: kerr.NotEnoughReplicasAfterAppend})
			case 7:
				b.ShufflePartitionLeaders()
			}
			for tries := 0; attempt(d, changes) != nil; tries++ {
				if tries == 5 || d.Inspect(s).Checkpoint.Commits != int64(i) {
					t.Fatal("the commit does not recover")
				}
			}
		}
		records := b.consume("test.main.counter")
		equal(t, batches*each, len(records))
		for n, r := range records {
			if !strings.Contains(string(r.Value), fmt.Sprintf(`"c1":%d}`, n)) || !strings.HasSuffix(r.Headers, fmt.Sprint(":", n)) {
				t.Fatalf("record %d is %s %s", n, r.Headers, r.Value)
			}
		}
	})
}

func TestAbandonAfterSending(t *testing.T) {
	b, toys := newBroker(t, nil), table("toys", 1, integer, words)
	d := b.drive()
	txn := d.Begin()
	d.Must(txn.Write(t.Context(), rows(toys, 1, "ball")), txn.Write(t.Context(), many(pets, 0, 5000)))
	txn.Abandon(pets.Name)
	expectFault(t, d.Commit(txn, toys), change.Passing)
	equal(t, connector.Copy{}, d.Inspect(toys))
	d.Apply(rows(toys, 1, "ball"))
	b.expect(petsTopic)
	b.expect("test.main.toys", `c {"c0":1} {"c0":1,"c1":"ball"}`)
}

func TestRefusedTableStopsAlone(t *testing.T) {
	b, toys := newBroker(t, nil), table("toys", 1, integer, words)
	d := b.drive()
	b.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Topic: petsTopic, Err: kerr.TopicAuthorizationFailed, Count: -1})
	txn := d.Begin()
	d.Must(txn.Write(t.Context(), rows(pets, 1, "Rex")), txn.Write(t.Context(), many(toys, 0, 30000)))
	errs := txn.Commit(t.Context(), []connector.Step{d.Step(pets), d.Step(toys)})
	expectFault(t, errs[0], change.StopTable, petsTopic, "grant")
	expectFault(t, errs[1], change.Passing)
	d.Apply(rows(toys, 1, "ball"))
	d.Check(toys)
}

func TestOversizedRecord(t *testing.T) {
	b := newBroker(t, options{"compression.type": "none"})
	d := b.drive()
	d.Must(b.CreateTopic(petsTopic, 1, options{"max.message.bytes": "100000"}), b.CreateTopic("test.main.big", 1, options{"max.message.bytes": "9000000"}))
	noise := func(size int) string {
		var text strings.Builder
		for text.Len() < size {
			text.WriteString(rand.Text())
		}
		return text.String()[:size]
	}
	expectFault(t, attempt(d, add(rows(pets, 7, noise(300_000)), change.Update, 7, "small")), change.StopTable, "c0=7", "takes 100000", "max.message.bytes")
	b.expect(petsTopic)

	// Whatever is let through, the broker takes.
	size := 100_000
	for ; attempt(d, rows(pets, 7, noise(size))) != nil; size -= 10 {
		if d.Inspect(pets).Checkpoint != nil || size < 99_000 {
			t.Fatalf("a text of %d bytes is refused", size)
		}
	}
	d.Apply(many(pets, 10, 5000))
	big := table("big", 1, integer, words)
	d.Apply(rows(big, 1, noise(8_000_000)))
	d.Check(big)
}

func TestChangedTopicsAreNoticed(t *testing.T) {
	for damage, harm := range map[string]func(*broker) error{
		"has 3 partitions where it had 1": func(b *broker) error {
			req := kmsg.NewPtrCreatePartitionsRequest()
			req.Topics = []kmsg.CreatePartitionsRequestTopic{{Topic: petsTopic, Count: 3}}
			_, err := req.RequestWith(t.Context(), b.open().cluster.client)
			return err
		},
		"was deleted": func(b *broker) error { return b.DeleteTopic(petsTopic) },
		"was deleted and created again": func(b *broker) error {
			return errors.Join(b.DeleteTopic(petsTopic), b.CreateTopic(petsTopic, 1, nil))
		},
	} {
		t.Run(damage, func(t *testing.T) {
			t.Parallel()
			b := newBroker(t, options{"delivery.timeout.ms": "5000"})
			d := b.drive()
			for i := range writers {
				d.Apply(many(pets, 10*i, 10))
			}
			d.Must(harm(b))
			for start := time.Now(); d.Inspect(pets).Damage == "" && time.Since(start) < time.Minute; {
				time.Sleep(50 * time.Millisecond)
			}
			equal(t, "topic "+petsTopic+" "+damage, strings.TrimSuffix(d.Inspect(pets).Damage, ", which moves keys"))
			d.Load(pets, many(pets, 5, 20))
			for i := range writers {
				d.Apply(add(change.NewBatch(pets), change.Delete, 5+i))
			}
			d.Check(pets)
		})
	}
}

func TestChangedSettingsAreNoticed(t *testing.T) {
	b := newBroker(t, nil)
	d := b.drive()
	d.Apply(rows(pets, 1, "Rex"))
	_, err := b.open(options{"format": "json"}).Inspect(t.Context(), pets.Name)
	expectFault(t, err, change.StopTable, "another format", "set those as they were")

	d.Use(b.open(options{"format": "json", "topic.prefix": "flat"}))
	equal(t, "its topic was test.main.pets and is now flat.main.pets", d.Inspect(pets).Damage)
	d.Load(pets, rows(pets, 2, "Tom"))
	d.Check(pets)
	b.expect(petsTopic, `c {"c0":1} {"c0":1,"c1":"Rex"}`)
}

func TestLostStateDoublesNothing(t *testing.T) {
	b := newBroker(t, nil)
	d := b.drive()
	d.Apply(rows(pets, 1, "Rex"))
	d.Must(b.DeleteTopic("_tailrace.test"))
	d.Use(d.Target)
	_, err := d.Target.Inspect(t.Context(), pets.Name)
	expectFault(t, err, change.StopTable, "no checkpoint")

	d.Must(b.CreateTopic("_tailrace.other", 2, nil))
	expectFault(t, b.openAs("other").SaveRecord(t.Context(), &connector.Record{Serial: 1}), change.StopJob, "cleanup.policy")
}

func TestRestoredCluster(t *testing.T) {
	dir, backup := t.TempDir(), t.TempDir()
	b := newBroker(t, nil, kfake.NumBrokers(1), kfake.DataDir(dir))
	restart := func(between func() error, from string) {
		port := netip.MustParseAddrPort(b.address()).Port()
		b.Close()
		if err := between(); err != nil {
			t.Fatal(err)
		}
		b.Cluster = newBroker(t, nil, kfake.Ports(int(port)), kfake.DataDir(from)).Cluster
	}
	d := b.drive()
	d.Apply(rows(pets, 1, "yesterday"))
	restart(func() error { return os.CopyFS(backup, os.DirFS(dir)) }, dir)
	d.Use(b.open())
	d.Apply(rows(pets, 2, "today"))
	d.Use(d.Target)
	restart(func() error { return nil }, backup)

	// The process that wrote today's rows goes by what the cluster now has.
	d.Use(d.Target)
	equal(t, 2, d.Epoch)
	equal(t, 1, d.Inspect(pets).Checkpoint.Commits)
	d.Expect(pets, `1|"yesterday"`)
}

func TestTransactionTimeout(t *testing.T) {
	t.Parallel()
	b := newBroker(t, nil)
	expectFault(t, b.open(options{"transaction.timeout.ms": "900001"}).SaveRecord(t.Context(), &connector.Record{Serial: 1}), change.StopJob, "transaction.max.timeout.ms")
	d := b.drive(options{"transaction.timeout.ms": "1000"})
	for _, class := range []change.Class{change.Passing, change.StopTable} {
		txn := d.Begin()
		d.Must(txn.Write(t.Context(), many(pets, 0, 5000)), flush(t, txn))
		time.Sleep(1200 * time.Millisecond)
		expectFault(t, d.Commit(txn, pets), class, "longer than 1s", "transaction.timeout.ms")
	}
	b.expect(petsTopic)
}

func TestManyTransactionsAtOnce(t *testing.T) {
	b := newBroker(t, nil)
	first := b.drive()
	var group sync.WaitGroup
	errs := make([]error, 3*writers)
	for i := range errs {
		s := table(fmt.Sprint("t", i), 1, integer, words)
		staged, txn, step := first.Stage(many(s, 0, 3000)), first.Begin(), first.Step(s)
		group.Go(func() {
			if i%2 == 0 {
				errs[i] = txn.Replace(t.Context(), s, staged)
			} else {
				errs[i] = txn.Write(t.Context(), many(s, 0, 3000))
			}
			errs[i] = errors.Join(errs[i], txn.Commit(t.Context(), []connector.Step{step})[0])
		})
	}
	group.Wait()
	first.Must(errs...)
	for i := range errs {
		equal(t, 3000, len(b.consume(fmt.Sprint("test.main.t", i))))
	}
}

func TestStagedFiles(t *testing.T) {
	b := newBroker(t, nil)
	d := b.drive()
	files := func() []string {
		names, _ := filepath.Glob(filepath.Join(b.cache, "staged", "*"))
		return names
	}
	staged, txn := d.Stage(many(pets, 0, 50000)), d.Begin()
	info, err := os.Stat(files()[0])
	d.Must(err, os.Truncate(files()[0], info.Size()-1))
	expectFault(t, txn.Replace(t.Context(), pets, staged), change.Reload)
	txn.Rollback()
	b.expect(petsTopic)

	d.Load(pets, rows(pets, 1, "Rex"))
	equal(t, 0, len(files()))
	d.Stage(rows(pets, 1, "left by a crash"))
	d.Use(b.open())
	equal(t, 0, len(files()))
}

func TestLargeRecordOfThePipeline(t *testing.T) {
	b := newBroker(t, nil)
	want := &connector.Record{Format: connector.Format, Serial: 1}
	for i := range 50_000 {
		want.Tables = append(want.Tables, connector.Entry{Name: change.Name{Schema: "public", Table: fmt.Sprint("table", i)}, State: "streaming", Reload: strings.Repeat("x", 100)})
	}
	err := b.open().SaveRecord(t.Context(), want)
	got, readErr := b.open().Record(t.Context())
	if err != nil || readErr != nil || len(got.Tables) != len(want.Tables) {
		t.Fatal(err, readErr)
	}
}

func TestWeakerAcks(t *testing.T) {
	for _, acks := range []string{"1", "0"} {
		b := newBroker(t, options{"acks": acks})
		d := b.drive()
		b.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Topic: petsTopic, Count: -1, Err: kerr.InvalidRequiredAcks,
			When: func(r kmsg.Request) bool { return fmt.Sprint(r.(*kmsg.ProduceRequest).Acks) != acks }})
		b.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.EndTxn}, Err: kerr.InvalidTxnState})
		expectFault(t, attempt(d, rows(pets, 1, "Rex")), change.Passing)
		d.Inspect(pets)
		d.Apply(rows(pets, 1, "Rex"))
		for start := time.Now(); len(b.summary(petsTopic)) < 2 && time.Since(start) < time.Minute; {
			time.Sleep(10 * time.Millisecond)
		}
		b.expect(petsTopic, `c {"c0":1} {"c0":1,"c1":"Rex"}`, `c {"c0":1} {"c0":1,"c1":"Rex"}`)
		findings, err := d.Target.Check(t.Context(), []*change.Schema{pets})
		if err != nil || len(findings) != 1 || findings[0].Blocking {
			t.Fatal(findings, err)
		}
	}
}

// flush waits until the brokers have what a transaction has sent.
func flush(t *testing.T, x connector.Txn) error { return x.(*txn).producer.client.Flush(t.Context()) }
