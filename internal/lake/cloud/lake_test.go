package cloud_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	tt "github.com/tailrace/tailrace/internal/connector/targettest"
	"github.com/tailrace/tailrace/internal/lab"
)

func TestConformance(t *testing.T) {
	onEach(t, func(t *testing.T, r *rig) {
		tt.Run(t, func(t *testing.T) tt.Open {
			direct := &rig{t: t, url: r.store.NewFolder(), settings: map[string]string{"endpoint": r.store.Endpoint}}
			return func(_ *testing.T, pipeline string) connector.Target {
				target, err := direct.tryOpen(pipeline)
				direct.must(err)
				return target
			}
		})
	})
}

func TestDeltalakeReadsTheResult(t *testing.T) {
	onEach(t, func(t *testing.T, r *rig) {
		d, s := r.drive(), tt.Table("é #~!__0x41__..", 1, tt.Int, tt.Int, tt.Text)
		h := tt.History{Rand: rand.New(rand.NewPCG(1, 1)), Schema: s, Keys: 300}
		for range 12 {
			d.Apply(h.Next(40))
		}
		var want []string
		for _, row := range d.Models[s.Name].Rows() {
			want = append(want, strings.ReplaceAll(row, `"`, ""))
		}
		slices.Sort(want)
		if got := lab.DeltaRows(t, r.store.Readable(t, r.url+"/main/!C3!A9!20!23!7E!21!5F_0x41__.!2E"), "select * from t"); !slices.Equal(got, want) || len(got) == 0 {
			t.Fatalf("deltalake reads %q, want %q", got, want)
		}
	})
}

// The store carries out every write and deletion, and its first reply to each is lost.
func TestLostReplies(t *testing.T) {
	onEach(t, func(t *testing.T, r *rig) {
		var seen sync.Map
		var lost atomic.Int32
		r.Meddle(func(w http.ResponseWriter, q *http.Request, store http.Handler) {
			if _, again := seen.LoadOrStore(q.Method+q.RequestURI, true); again || q.Method == http.MethodGet || q.Method == http.MethodHead {
				store.ServeHTTP(w, q)
				return
			}
			store.ServeHTTP(httptest.NewRecorder(), q)
			lost.Add(1)
			lab.HangUp()
		})
		d, s := r.drive(), tt.Table("t", 0, tt.Int) // with no key, a repeated commit would show
		d.Apply(tt.Append(row(s, change.Insert, 1), change.Insert, 2))
		d.Apply(row(s, change.Delete, 1))
		d.Target = r.open()
		if d.Check(s); lost.Load() < 8 {
			t.Fatalf("only %d replies were lost", lost.Load())
		}
	})
}

// The store goes down just before a log entry lands, or just after, and later comes back.
func TestOutageDuringACommit(t *testing.T) {
	onEach(t, func(t *testing.T, r *rig) {
		d, s := r.drive(), tt.Table("t", 0, tt.Int)
		d.Apply(row(s, change.Insert, 0))
		for i, lands := range []bool{false, true} {
			var down atomic.Bool
			r.Meddle(func(w http.ResponseWriter, q *http.Request, store http.Handler) {
				if commits := isWrite(q) && strings.Contains(q.RequestURI, "_delta_log"); !commits && !down.Load() {
					store.ServeHTTP(w, q)
					return
				}
				if !down.Swap(true) && lands {
					store.ServeHTTP(httptest.NewRecorder(), q)
				}
				lab.HangUp()
			})
			b, step := row(s, change.Insert, i+1), d.Step(s)
			requireFault(t, try(d, b), change.Passing, "cannot reach")
			r.Meddle(nil)
			if got := d.Inspect(s).Checkpoint.Version; (got == step.Next.Version) != lands {
				t.Fatalf("the table is at %+v after a commit to %+v that landed: %t", got, step.Next.Version, lands)
			}
			if !lands {
				d.Apply(b)
			}
		}
		d.Target = r.open()
		d.Expect(s, "0", "1", "2")
	})
}

// Two writers of one epoch, which only the store can tell apart, send the same log entry at once.
func TestRacingWriters(t *testing.T) {
	onEach(t, func(t *testing.T, r *rig) {
		d, s := r.drive(), tt.Table("t", 0, tt.Int)
		d.Apply(row(s, change.Insert, -1))
		targets, want := []connector.Target{d.Target, r.open()}, []string{"-1"}
		for round := range 5 {
			var arrived atomic.Int32
			both := make(chan struct{})
			r.Meddle(func(w http.ResponseWriter, q *http.Request, store http.Handler) {
				if isWrite(q) && strings.Contains(q.RequestURI, "_delta_log") {
					if arrived.Add(1) == 2 {
						close(both)
					}
					select {
					case <-both:
					case <-q.Context().Done():
					}
				}
				store.ServeHTTP(w, q)
			})
			var racers sync.WaitGroup
			errs := make([]error, 2)
			for i, target := range targets {
				d.Target = target
				step := d.Step(s)
				step.Expected = d.Inspect(s).Checkpoint.Version
				step.Next.Commits = step.Expected.Commits + 1
				txn := d.Begin()
				d.Must(txn.Write(t.Context(), row(s, change.Insert, 2*round+i)))
				defer txn.Rollback()
				racers.Go(func() { errs[i] = txn.Commit(t.Context(), []connector.Step{step})[0] })
			}
			racers.Wait()
			winner := slices.Index(errs, nil)
			if winner < 0 || !errors.Is(errs[1-winner], connector.ErrConflict) {
				t.Fatalf("the race ended in %v", errs)
			}
			want = append(want, fmt.Sprint(2*round+winner))
			d.Expect(s, want...)
			d.Target = targets[0]
			d.Expect(s, want...)
		}
	})
}

func TestRequestsAreFew(t *testing.T) {
	onEach(t, func(t *testing.T, r *rig) {
		atMost := func(limit int, what string, do func()) {
			t.Helper()
			r.Requests()
			do()
			requests := r.Requests()
			if t.Log(len(requests), "for", what); len(requests) > limit {
				t.Errorf("%s took %d requests, want at most %d:\n%s", what, len(requests), limit, strings.Join(requests, "\n"))
			}
		}
		d, s := r.drive(), tt.Table("t", 1, tt.Int, tt.Text)
		d.Load(s, tt.Append(row(s, change.Insert, 1, "a"), change.Insert, 2, "b"))
		d.Apply(row(s, change.Insert, 3, "c"))
		atMost(11, "a commit", func() { d.Apply(row(s, change.Update, 1, "d")) })
		atMost(13, "ten idle rounds", func() {
			for range 10 {
				_, err := d.Target.Record(t.Context())
				d.Must(err)
				d.Inspect(s)
			}
		})

		wide := tt.Table("wide", 1, append([]change.Type{tt.Int}, slices.Repeat([]change.Type{tt.Text}, 40)...)...)
		random, updates := rand.New(rand.NewPCG(1, 1)), change.NewBatch(wide)
		d.Load(wide, tt.RandomRows(random, wide, 0, 5000))
		for _, key := range random.Perm(5000)[:200] {
			tt.Append(updates, change.Update, append([]any{key}, slices.Repeat([]any{tt.Unchanged{}}, 40)...)...)
		}
		atMost(40, "filling 8,000 scattered cells", func() { d.Apply(updates) })
		atMost(25, "scanning 41 columns", func() { d.Check(wide) })
	})
}

// An idle run trusts what it knows only until the record shows a later run.
func TestSupersededRunLooksAgain(t *testing.T) {
	r := only(t, "gs")
	d, s := r.drive(), tt.Table("t", 1, tt.Int)
	d.Apply(row(s, change.Insert, 1))
	old := d.Target
	d.Use(r.open())
	d.Apply(row(s, change.Insert, 2))
	record, err := old.Record(t.Context())
	d.Must(err)
	if d.Target = old; record.Epoch != 2 || d.Inspect(s).Rows != 2 {
		t.Fatalf("the old run sees %+v and %+v", record, d.Inspect(s))
	}
}
