package targettest

import (
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/sourcetest"
)

// finding is an open transaction of a target that holds tables.
type finding struct {
	*rig
	txn    connector.Txn
	finder connector.Finder
}

// finding begins a transaction, and skips the case if that is no Finder.
func (r *rig) finding() finding {
	txn := r.Begin()
	r.t.Cleanup(txn.Rollback)
	finder, ok := txn.(connector.Finder)
	if !ok {
		r.t.Skip("the target holds no tables")
	}
	return finding{r, txn, finder}
}

func (f finding) write(b *change.Batch) {
	f.t.Helper()
	f.Must(f.txn.Write(f.t.Context(), b))
}

// expectRead fails the test unless read emits these rows, each once, as Inserts in the columns of s.
func (f finding) expectRead(s *change.Schema, read func(connector.Emit) error, rows []string) {
	f.t.Helper()
	keyless := *s
	keyless.Key, keyless.Versioned = nil, false
	got := sourcetest.NewModel(&keyless)
	f.Must(read(func(b *change.Batch) error {
		if !b.Schema.SameShape(s) || slices.ContainsFunc(b.Ops, func(op change.Op) bool { return op != change.Insert }) {
			return fmt.Errorf("got %v in the columns %v, want Inserts in %v", b.Ops, b.Schema.Columns, s.Columns)
		}
		return got.Apply(&change.Batch{Schema: &keyless, Ops: b.Ops, Columns: b.Columns})
	}))
	got.Expect(f.t, rows...)
}

func (f finding) expectFound(keys *change.Batch, rows ...string) {
	f.t.Helper()
	f.expectRead(keys.Schema, func(emit connector.Emit) error { return f.finder.Find(f.t.Context(), keys, emit) }, rows)
}

func (f finding) expectAll(s *change.Schema, rows ...string) {
	f.t.Helper()
	f.expectRead(s, func(emit connector.Emit) error { return f.finder.Scan(f.t.Context(), s, emit) }, rows)
}

// keys returns a batch that is NULL but for its first column.
func keys(s *change.Schema, values ...any) *change.Batch {
	b := change.NewBatch(s)
	for _, value := range values {
		Append(b, change.Delete, value)
	}
	return b
}

func find(r *rig) {
	s, wider := Table("t", 1, Int, Text), Table("t", 1, Int, Text, Int)
	f := r.finding()
	f.expectFound(keys(s, 1)) // the table does not exist yet
	f.expectAll(s)
	f.txn.Rollback()

	r.Load(s, inserts(s, 1, "a", 2, "b", 3, "c"), inserts(s, 4, nil))
	r.restart()
	f = r.finding()
	f.expectFound(keys(s, 4, 9, 1), `1|"a"`, `4|NULL`)
	f.expectFound(keys(wider, 1), `1|"a"|NULL`) // no write has brought the column yet
	f.write(Append(Append(inserts(s, 5, "new"), change.Delete, 2), change.Update, 3, "changed"))
	f.expectFound(keys(s, 1, 2, 3, 5), `1|"a"`, `3|"changed"`, `5|"new"`)
	f.expectAll(wider, `1|"a"|NULL`, `3|"changed"|NULL`, `4|NULL|NULL`, `5|"new"|NULL`)
	f.txn.Rollback()
	r.Check(s)

	staged := r.Stage(inserts(s, 7, "staged"))
	f = r.finding()
	r.Must(f.txn.Replace(r.t.Context(), s, staged))
	f.expectFound(keys(s, 1, 7), `7|"staged"`)
	f.expectAll(s, `7|"staged"`)
	f.txn.Rollback()

	keyless := Table("keyless", 0, Int, Text)
	r.Load(keyless, inserts(keyless, 1, "a", 1, "a", 1, "a"))
	f = r.finding()
	f.write(Append(inserts(keyless, 2, "b"), change.Delete, 1, "a"))
	f.expectAll(keyless, `1|"a"`, `1|"a"`, `2|"b"`)
}

// Every type is read back, over many batches, by an emit that writes each row anew.
func findMany(r *rig) {
	r.finding().txn.Rollback()
	s := Table("t", 1, EveryType()...)
	loaded := RandomRows(rand.New(rand.NewPCG(3, 4)), s, 0, 2400)
	r.Load(s, loaded)
	wanted, found := change.NewBatch(s), change.NewBatch(s)
	want := sourcetest.NewModel(s)
	for row := loaded.Len() - 1; row >= 0; row-- {
		if row%4 != 0 {
			wanted.AppendDelete(loaded, row)
			found.AppendRange(loaded, row, row+1)
		}
	}
	r.Must(want.Apply(found))
	f := r.finding()
	f.expectRead(s, func(emit connector.Emit) error {
		return f.finder.Find(r.t.Context(), wanted, func(b *change.Batch) error {
			again := change.NewBatch(s)
			again.AppendRange(b, 0, b.Len())
			f.write(again)
			return emit(b)
		})
	}, want.Rows())
	r.Must(r.Commit(f.txn, s))
	r.Check(s)
}

func versioned(types ...change.Type) *change.Schema {
	s := Table("t", 0, types...)
	s.Key, s.Versioned = []int{0, 2}, true
	return s
}

// version returns a batch of one row.
func version(s *change.Schema, op change.Op, cells ...any) *change.Batch {
	return Append(change.NewBatch(s), op, cells...)
}

func versions(r *rig) {
	r.finding().txn.Rollback()
	s := versioned(Text, Text, Int)
	// The greatest is neither first nor last, and not the greatest by its bytes.
	r.Load(s, version(s, change.Insert, "a", "middle", 255), version(s, change.Insert, "a", "last", 256), version(s, change.Insert, "a", "first", -1), version(s, change.Insert, "b", "b", 1))
	f := r.finding()
	f.expectFound(keys(s, "a", "A", "b"), `"a"|"last"|256`, `"b"|"b"|1`)
	f.write(Append(Append(version(s, change.Update, "a", "closed", 256), change.Insert, "a", "x", 300), change.Insert, "a", "y", 301))
	f.write(Append(version(s, change.Update, "a", "z", 301), change.Insert, "c", "c", 2))
	f.expectFound(keys(s, "a", "c"), `"a"|"z"|301`, `"c"|"c"|2`)
	r.Must(r.Commit(f.txn, s))

	f = r.finding()
	f.write(version(s, change.Insert, "b", "appended", 5))
	r.Must(r.Commit(f.txn, s))
	f = r.finding()
	f.write(version(s, change.Insert, "b", "rolled back", 6))
	f.txn.Rollback()
	for range 2 {
		f = r.finding()
		f.expectFound(keys(s, "a", "b"), `"a"|"z"|301`, `"b"|"appended"|5`)
		f.txn.Rollback()
		r.restart()
	}
	r.Expect(s, `"a"|"first"|-1`, `"a"|"middle"|255`, `"a"|"closed"|256`, `"a"|"x"|300`, `"a"|"z"|301`, `"b"|"b"|1`, `"b"|"appended"|5`, `"c"|"c"|2`)
}

// A Versioned key is no constraint: it may be NULL but for the version, and a Replace may repeat it.
func markers(r *rig) {
	r.finding().txn.Rollback()
	s := versioned(Int, Text, Int)
	r.Load(s, version(s, change.Insert, 0, "twin", 1), version(s, change.Insert, 0, "other twin", 1), version(s, change.Insert, nil, "mark", 2))
	f := r.finding()
	f.write(Append(Append(version(s, change.Insert, 0, "row", 3), change.Insert, nil, "mark", 4), change.Insert, nil, "mark", 5))
	f.expectFound(keys(s, 0), `0|"row"|3`)
	r.Must(r.Commit(f.txn, s))
	r.Expect(s, `0|"twin"|1`, `0|"other twin"|1`, `NULL|"mark"|2`, `0|"row"|3`, `NULL|"mark"|4`, `NULL|"mark"|5`)
}
