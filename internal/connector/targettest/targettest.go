// Package targettest is the conformance suite that every connector.Target runs.
package targettest

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

// Open returns a new instance of one target for a pipeline, as another process
// would have it. The suite closes it.
type Open func(t *testing.T, pipeline string) connector.Target

// Run checks the contract. fresh returns the way to open a new, empty target.
func Run(t *testing.T, fresh func(t *testing.T) Open) {
	for name, test := range map[string]func(*rig){
		"EveryType": everyType, "Histories": histories, "KeySwap": keySwap, "ReplaceIsAtomic": replaceIsAtomic,
		"Truncate": truncate, "DoubledKeys": doubledKeys, "NewColumn": newColumn, "UnchangedWithoutOldRow": unchangedWithoutOldRow,
		"Abandon": abandon, "StaleCheckpoint": staleCheckpoint, "Fencing": fencing, "Record": record, "Ownership": ownership,
		"OddNames": oddNames, "LostStage": lostStage, "TextKeys": textKeys,
		"Find": find, "FindMany": findMany, "Versions": versions, "Markers": markers, "Request": request,
	} {
		t.Run(name, func(t *testing.T) {
			r := &rig{t: t, opener: fresh(t)}
			r.Driver = NewDriver(t, r.open(Pipeline))
			test(r)
		})
	}
}

type rig struct {
	*Driver
	t      *testing.T
	opener Open
	opened []connector.Target
}

func (r *rig) open(pipeline string) connector.Target {
	target := r.opener(r.t, pipeline)
	r.opened = append(r.opened, target)
	r.t.Cleanup(func() { r.close(target) })
	return target
}

func (r *rig) close(target connector.Target) {
	if i := slices.Index(r.opened, target); i >= 0 {
		r.opened = slices.Delete(r.opened, i, i+1)
		r.Must(target.Close())
	}
}

func (r *rig) restart() {
	r.close(r.Target)
	r.Use(r.open(Pipeline))
}

// inserts returns a batch with a row for each pair of a key and a text.
func inserts(s *change.Schema, pairs ...any) *change.Batch {
	b := change.NewBatch(s)
	for pair := range slices.Chunk(pairs, 2) {
		Append(b, change.Insert, pair...)
	}
	return b
}

func everyType(r *rig) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, s := range []*change.Schema{Table("keyed", 1, EveryType()...), Table("keyless", 0, EveryType()...)} {
		loaded := RandomRows(random, s, 0, 300)
		r.Load(s, loaded, RandomRows(random, s, 300, 50))
		r.Apply(RandomRows(random, s, 1000, 100))
		r.Check(s)

		// Every type is found again as part of an identity, and read back as an unchanged value.
		b := change.NewBatch(s)
		for row := range 100 {
			b.AppendDelete(loaded, row)
			if len(s.Key) > 0 {
				Append(b, change.Update, append([]any{row + 100}, slices.Repeat([]any{Unchanged{}}, len(s.Columns))...)...)
			}
		}
		r.Apply(b)
		r.Check(s)
	}
}

func histories(r *rig) {
	for seed := range uint64(4) {
		s := Table(fmt.Sprint("t", seed), int(seed%2), Int, Int, Text)
		h := History{Rand: rand.New(rand.NewPCG(seed, 0)), Schema: s, Keys: []int{3, 5, 400, 400}[seed]}
		for range 20 {
			r.Apply(h.Next(1+h.Rand.IntN(60)), h.Next(1+h.Rand.IntN(5)))
			if h.Rand.IntN(8) == 0 {
				r.restart()
			}
			r.Check(s)
		}
	}
}

func keySwap(r *rig) {
	s := Table("t", 1, Int, Text)
	r.Load(s, inserts(s, 1, "a", 2, "b"))
	b := change.NewBatch(s)
	for _, move := range [][2]int{{1, -1}, {2, 1}, {-1, 2}} {
		Append(Append(b, change.Before, move[0]), change.Update, move[1], Unchanged{})
	}
	r.Apply(b)
	r.Expect(s, `1|"b"`, `2|"a"`)
}

func replaceIsAtomic(r *rig) {
	s := Table("t", 1, Int, Text)
	r.Load(s, inserts(s, 1, "old", 2, "gone"))
	reshaped := Table("t", 1, Int, Int, Text)
	staged := r.Stage(Append(change.NewBatch(reshaped), change.Insert, 1, 7, "new"), change.NewBatch(reshaped))
	r.Check(s)

	// Progress is recorded with no rows, and another process uses the handles.
	step := r.Step(s)
	step.Next.Load = &connector.Load{Schema: reshaped, Staged: staged, Todo: []connector.Chunk{"x"}}
	r.Must(r.Begin().Commit(r.t.Context(), []connector.Step{step})...)
	r.last[s.Name] = step.Next.Version
	r.restart()
	r.Check(s)
	if diff := cmp.Diff(step.Next, r.Inspect(s).Checkpoint); diff != "" {
		r.t.Fatalf("stored checkpoint (-want +got):\n%s", diff)
	}

	txn := r.Begin()
	r.Must(txn.Replace(r.t.Context(), reshaped, staged))
	r.Must(r.Commit(txn, reshaped))
	r.Expect(reshaped, `1|7|"new"`)
}

func truncate(r *rig) {
	s := Table("t", 1, Int, Text)
	r.Load(s, inserts(s, 1, "loaded"))
	txn := r.Begin()
	r.Must(txn.Write(r.t.Context(), inserts(s, 2, "before")), txn.Write(r.t.Context(), Append(change.NewBatch(s), change.Truncate)), txn.Write(r.t.Context(), inserts(s, 3, "after")))
	r.Must(r.Commit(txn, s))
	r.Expect(s, `3|"after"`)
}

func doubledKeys(r *rig) {
	s := Table("t", 1, Int, Text)
	staged, txn := r.Stage(inserts(s, 1, "a", 2, "a", 3, "a"), inserts(s, 1, "b", 2, "b")), r.Begin()
	r.Must(txn.Replace(r.t.Context(), s, staged))
	r.Must(txn.Write(r.t.Context(), Append(Append(change.NewBatch(s), change.Delete, 1), change.Delete, 2)))
	r.Must(txn.Write(r.t.Context(), inserts(s, 2, "c", 2, "c")))
	r.Must(r.Commit(txn, s))
	r.Expect(s, `2|"c"`, `3|"a"`)
}

func newColumn(r *rig) {
	for keys := range 2 {
		name := fmt.Sprint("t", keys)
		s, wider, widest := Table(name, keys, Int, Text), Table(name, keys, Int, Text, Text), Table(name, keys, Int, Text, Text, Int)
		r.Load(s, inserts(s, 1, "a", 2, "b"))
		r.Apply(inserts(s, 3, "c"), Append(Append(change.NewBatch(wider), change.Insert, 4, "d", "new"), change.Delete, 2, "b"))
		r.Must(r.Commit(r.Begin(), widest))
		r.restart()
		r.Apply(Append(change.NewBatch(widest), change.Delete, 3, "c"))
		r.Expect(widest, `1|"a"|NULL|NULL`, `4|"d"|"new"|NULL`)
	}
}

func unchangedWithoutOldRow(r *rig) {
	if _, ok := r.Target.(connector.Forgetful); ok {
		r.t.Skip("the target has no old rows")
	}
	s := Table("t", 1, Int, Text)
	r.Load(s, inserts(s, 1, "a"))
	txn := r.Begin()
	err := txn.Write(r.t.Context(), Append(change.NewBatch(s), change.Update, 2, Unchanged{}))
	if err == nil {
		err = r.Commit(txn, s)
	}
	if txn.Rollback(); change.ClassOf(err) != change.Reload {
		r.t.Fatalf("got %v, want a Reload fault", err)
	}
	r.Check(s)
}

func abandon(r *rig) {
	a, b := Table("a", 1, Int, Text), Table("b", 1, Int, Text)
	r.Load(a, inserts(a, 1, "kept"))
	txn := r.Begin()
	r.Must(txn.Write(r.t.Context(), inserts(a, 1, "abandoned", 2, "abandoned")), txn.Write(r.t.Context(), inserts(b, 1, "b")))
	txn.Abandon(a.Name)
	r.Must(r.Commit(txn, b))
	r.Expect(b, `1|"b"`)
	r.Check(a)

	txn = r.Begin()
	r.Must(txn.Write(r.t.Context(), Append(change.NewBatch(a), change.Delete, 1)))
	txn.Rollback()
	r.Apply(Append(change.NewBatch(a), change.Update, 1, Unchanged{}))
	r.Expect(a, `1|"kept"`)
}

func (r *rig) expectConflict(txn connector.Txn, step connector.Step) {
	r.t.Helper()
	if err := txn.Commit(r.t.Context(), []connector.Step{step})[0]; !errors.Is(err, connector.ErrConflict) {
		r.t.Fatalf("got %v, want ErrConflict", err)
	}
}

// A batch that is delivered again cannot overwrite a later one.
func staleCheckpoint(r *rig) {
	s := Table("t", 1, Int, Text)
	first := r.Step(s)
	r.Apply(inserts(s, 7, "c"))
	second := r.Step(s)
	r.Apply(inserts(s, 7, "d"))
	for _, step := range []connector.Step{first, second} {
		txn := r.Begin()
		r.Must(txn.Write(r.t.Context(), inserts(s, 7, "replayed")))
		r.expectConflict(txn, step)
		r.Check(s)
	}
}

// A run that wakes after a takeover changes nothing, even in a table that the new run has not written.
func fencing(r *rig) {
	s := Table("t", 1, Int, Text)
	r.Load(s, inserts(s, 1, "a"))
	frozen, step := r.Begin(), r.Step(s)
	r.Must(frozen.Write(r.t.Context(), inserts(s, 1, "old run")))
	r.Use(r.open(Pipeline))
	r.expectConflict(frozen, step)
	r.Apply(inserts(s, 2, "new run"))
	r.Check(s)
}

// A save that keeps the epoch and the run, as a resync's does, fences nobody.
func request(r *rig) {
	s := Table("t", 1, Int, Text)
	r.Load(s, inserts(s, 1, "a"))
	save := func(target connector.Target) {
		record, err := target.Record(r.t.Context())
		r.Must(err)
		record.Serial++
		r.Must(target.SaveRecord(r.t.Context(), record))
	}
	staged := r.Stage(inserts(s, 2, "staged before"))
	other := r.open(Pipeline)
	save(other)
	r.close(other)
	txn := r.Begin()
	defer txn.Rollback()
	r.Must(txn.Replace(r.t.Context(), s, staged))
	r.Must(r.Commit(txn, s))
	save(r.Target)
	r.Apply(inserts(s, 3, "written after"))
	if c := r.Inspect(s); c.Rows != 2 {
		r.t.Fatalf("the table has %d rows, want 2", c.Rows)
	}
}

func record(r *rig) {
	other := r.open(Pipeline)
	want := &connector.Record{Format: connector.Format, Serial: 1, Epoch: 1, Run: "r", Position: change.Position{At: "5", Proof: "p"}, Tables: []connector.Entry{{Name: change.Name{Schema: "a", Table: "b"}, State: "x"}}}
	for range 4 {
		want.Serial++
		r.Must(r.Target.SaveRecord(r.t.Context(), want))
	}
	for _, serial := range []int64{1, 2, want.Serial, want.Serial + 2} {
		if err := other.SaveRecord(r.t.Context(), &connector.Record{Format: connector.Format, Serial: serial}); !errors.Is(err, connector.ErrConflict) {
			r.t.Fatalf("saving serial %d after %d: got %v, want ErrConflict", serial, want.Serial, err)
		}
	}
	got, err := other.Record(r.t.Context())
	if diff := cmp.Diff(want, got); err != nil || diff != "" {
		r.t.Fatalf("Record: %v (-want +got):\n%s", err, diff)
	}
	if got, err := r.open("other").Record(r.t.Context()); got != nil || err != nil {
		r.t.Fatalf("another pipeline's record is %v, %v", got, err)
	}

	want.Serial, want.Format = want.Serial+1, connector.Format+1
	r.Must(other.SaveRecord(r.t.Context(), want))
	if _, err := other.Record(r.t.Context()); change.ClassOf(err) != change.StopJob {
		r.t.Fatalf("a record from a later release gives %v, want a StopJob fault", err)
	}
}

func ownership(r *rig) {
	s := Table("t", 1, Int, Text)
	if c := r.Inspect(s); c.Checkpoint != nil || c.Rows != 0 {
		r.t.Fatalf("a missing table is %+v", c)
	}
	r.Load(s, inserts(s, 1, "a"))
	other := r.open("other")
	if _, err := other.Inspect(r.t.Context(), s.Name); change.ClassOf(err) != change.StopTable {
		r.t.Fatalf("another pipeline's Inspect gives %v, want a StopTable fault", err)
	}
	findings, err := other.Check(r.t.Context(), []*change.Schema{s})
	if err != nil || !slices.ContainsFunc(findings, func(f connector.Finding) bool { return f.Blocking && f.Fix != "" }) {
		r.t.Fatalf("another pipeline's Check gives %v, %v", findings, err)
	}
}

func oddNames(r *rig) {
	var tables []*change.Schema
	for i, name := range []string{`Q1.sa"les`, "a/b", "a~2Fb", "..", "50% 'off'; --", "order"} {
		s := Table(name, 1, Int, Text, Int, Int, Int, Int, Int)
		for c, column := range []string{"order", "Net €", "net €", "a b", "a_b", "a.b`", "_tr_op"} {
			s.Columns[c].Name = column
		}
		r.Load(s, Append(change.NewBatch(s), change.Insert, 1, name, 2, 3, 4, 5, 6))
		r.Apply(Append(Append(change.NewBatch(s), change.Update, 1, Unchanged{}, i, 3, 4, 5, 6), change.Insert, 2))
		tables = append(tables, s)
	}
	r.restart()
	for _, s := range tables {
		r.Check(s)
	}
}

func lostStage(r *rig) {
	s := Table("t", 1, Int, Text)
	r.Load(s, inserts(s, 1, "a"))
	staged := r.Stage(inserts(s, 2, "b"))
	r.Must(r.Target.Discard(r.t.Context(), s.Name, staged))
	txn := r.Begin()
	err := txn.Replace(r.t.Context(), s, staged)
	if txn.Rollback(); change.ClassOf(err) != change.Reload {
		r.t.Fatalf("got %v, want a Reload fault", err)
	}
	r.Check(s)
}

// Keys are equal only if their bytes are, and a key's columns do not run together.
func textKeys(r *rig) {
	s := Table("t", 2, Text, Text)
	r.Load(s, inserts(s, "ab", "", "AB", "", "ab ", "", "a", "b", "", "ab", "e", "", "é", ""))
	r.Apply(Append(Append(change.NewBatch(s), change.Delete, "ab", ""), change.Delete, "e", ""))
	r.Check(s)
}
