package relational_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	. "github.com/tailrace/tailrace/internal/connector/targettest" //nolint:revive // The cases are made of its words.
	"github.com/tailrace/tailrace/internal/relational"
)

func TestTransactionsLargerThanTheWindow(t *testing.T) {
	each(t, func(r *rig) {
		r.Use(r.open(200_000))
		for seed := range uint64(3) {
			s := Table(fmt.Sprint("t", seed), int(seed%2), Int, Int, Text)
			s.WholeOld = seed == 2 // It gets an index.
			h := History{Rand: rand.New(rand.NewPCG(seed, 1)), Schema: s, Keys: 300}
			for range 3 {
				r.Apply(h.Next(400), h.Next(30), h.Next(30), h.Next(400), h.Next(5))
				r.Check(s)
			}
		}
	})
}

func TestKeylessRowsOfEveryTypeAreFoundByTheIndex(t *testing.T) {
	each(t, func(r *rig) {
		types := EveryType()
		slices.Reverse(types[1:]) // Those that are hard to index come first.
		s := Table("t", 0, types...)
		s.WholeOld = true
		loaded := RandomRows(rand.New(rand.NewPCG(5, 6)), s, 0, 60)
		r.Load(s, loaded, loaded)
		b := change.NewBatch(s)
		for row := range 80 {
			b.AppendDelete(loaded, row%60)
		}
		r.Apply(b)
		r.Check(s)
		r.expectFault(r.try(b), change.Reload)
	})
}

func TestOneTableFailsAlone(t *testing.T) {
	each(t, func(r *rig) {
		r.sql("CREATE TABLE bad (c0 bigint PRIMARY KEY, c1 bigint CHECK (c1 > 0))")
		good, bad := Table("good", 1, Int, Int), Table("bad", 1, Int, Int)
		r.Load(good)
		r.Load(bad)
		txn := r.Begin()
		r.Must(txn.Write(r.t.Context(), rows(good, insert(1, 1))), txn.Write(r.t.Context(), rows(bad, insert(1, 1), insert(2, 0), insert(3, 1))))
		r.expectFault(r.Commit(txn, good, bad), change.StopTable, "c0=2")
		r.Remember(rows(good, insert(1, 1)))
		r.Check(good)
		r.Check(bad)

		// Once the database has some of its rows, the others have to be replayed.
		r.Use(r.open(tiny))
		txn = r.Begin()
		r.Must(txn.Write(r.t.Context(), rows(bad, insert(1, 1))), txn.Write(r.t.Context(), rows(good, insert(2, 2))))
		txn.Abandon(bad.Name)
		r.Must(txn.Write(r.t.Context(), rows(good, insert(3, 3))))
		r.expectFault(r.Commit(txn, good), change.Passing)
		r.Check(good)
		r.Check(bad)
	})
}

func TestFrozenRunLosesItsLocks(t *testing.T) {
	each(t, func(r *rig) {
		s := Table("t", 1, Int, Text)
		r.Use(r.open(tiny))
		r.Load(s, rows(s, insert(1, "a")))
		frozen, step := r.Begin(), r.Step(s)
		r.Must(frozen.Write(r.t.Context(), rows(s, update(1, "old run"))))
		r.Use(r.open(0))
		r.Apply(rows(s, update(1, "new run")))
		if frozen.Commit(r.t.Context(), []connector.Step{step})[0] == nil {
			r.t.Fatal("the old run has committed")
		}
		r.Check(s)
	}, "postgres", "owner", "mysql", "mariadb")
}

func TestTransactionsAndStagersAtOnce(t *testing.T) {
	each(t, func(r *rig) {
		r.Use(r.open(tiny))
		var group sync.WaitGroup
		errs := make([]error, 4)
		for i := range errs {
			s := Table(fmt.Sprint("t", i), 1, Int, Text)
			step, ctx, txn := r.Step(s), r.t.Context(), r.Begin()
			group.Go(func() {
				defer txn.Rollback()
				stager, err := r.Target.Stage(ctx, s)
				if errs[i] = err; err == nil {
					err = stager.Write(ctx, rows(s, insert(1, "a")))
					staged, failed := stager.Finish(ctx)
					errs[i] = errors.Join(err, failed, txn.Replace(ctx, s, []connector.Staged{staged}), txn.Write(ctx, rows(s, insert(2, "b"))), txn.Commit(ctx, []connector.Step{step})[0])
				}
			})
		}
		group.Wait()
		r.Must(errs...)
		r.expect("SELECT count(*) FROM t0, t1, t2, t3", "16")
	})
}

func TestChunksThatNoLoadUses(t *testing.T) {
	each(t, func(r *rig) {
		s, other := Table("t", 1, Int, Text), Table("other", 1, Int, Text)
		r.Stage(rows(s, insert(1, "unrecorded"), insert(9, "unrecorded")))
		unfinished, err := r.Target.Stage(r.t.Context(), s)
		r.Must(err)
		r.Must(unfinished.Write(r.t.Context(), rows(s, insert(8, "unfinished"))))
		unfinished.Abort()
		r.Load(s, rows(s, insert(1, "a")))
		r.Check(s)
		if r.Stage(rows(other, insert(1, "left by a crash"))); len(r.stages()) != 1 {
			r.t.Fatalf("the stages are %v", r.stages())
		}
		if r.Use(r.open(0)); r.stages() != nil {
			r.t.Fatalf("%v is left", r.stages())
		}
	})
}

func reshaped(s *change.Schema, key []int, columns ...change.Column) *change.Schema {
	out := *s
	out.Key, out.Columns = key, columns
	return &out
}

func TestReloadAltersTheTableInPlace(t *testing.T) {
	each(t, func(r *rig) {
		column := func(id int, name string, t change.Type) change.Column {
			return change.Column{ID: id, Name: name, Type: t}
		}
		s := Table("t", 1, Int, Text, Text, Text)
		r.Load(s, rows(s, insert(1, "a", "b", "c"), insert(2, "a", "b", "c")))
		r.sql("ALTER TABLE t ADD note varchar(9); UPDATE t SET note = 'mine'; CREATE INDEX by_note ON t (note); CREATE VIEW v AS SELECT note FROM t")
		load := func(s *change.Schema, all ...[]any) {
			r.t.Helper()
			r.Load(s, rows(s, all...))
			r.Check(s)
			r.Apply(rows(s, append([]any{change.Delete}, all[0][1:]...), all[0]))
			r.Check(s)
		}
		// c1 takes the name of c2, which goes, and c3 gets another type.
		load(reshaped(s, []int{0}, column(1, "id", Int), column(2, "c2", Text), column(4, "c3", Int), column(5, "c1", Int)), insert(1, "a", 3, 5), insert(3, "n", 3, 5))
		r.expect("SELECT note FROM v", "NULL", "mine")
		load(reshaped(s, []int{0}, column(1, "id", Int), column(2, "c3", Text), column(4, "c2", Int)), insert(1, "swapped", 4))
		load(reshaped(s, []int{1}, column(1, "id", Int), column(2, "c3", Text)), insert(nil, "x"), insert(nil, "y"))
		r.expect("SELECT count(*) FROM v", "2")
		load(reshaped(s, nil, column(1, "id", Int), column(2, "c3", Text)), insert(1, nil), insert(1, nil))
		load(reshaped(s, []int{0}, column(6, "k", Text)), insert("k"))
		r.expect("SELECT * FROM t", r.pick("NULL|k", "k|NULL", "NULL|k"))
		r.sql("DROP INDEX by_note" + r.pick("", "", " ON t"))
	})
}

func TestDroppedTableIsDamage(t *testing.T) {
	each(t, func(r *rig) {
		s := Table("t", 1, Int, Text)
		for _, harm := range []string{"DROP TABLE t", "DROP TABLE t; CREATE TABLE t (c0 bigint PRIMARY KEY, c1 text); INSERT INTO t VALUES (5, 'restored')"} {
			r.Load(s, rows(s, insert(1, "a")))
			r.Apply(rows(s, insert(2, "b")))
			r.sql(r.pick("CLUSTER t USING t_pkey", "VACUUM", "OPTIMIZE TABLE t"))
			r.Check(s)
			if r.sql(harm); r.Inspect(s).Damage == "" {
				r.t.Fatalf("%s is no damage", harm)
			}
			r.expectFault(r.try(rows(s, insert(3, "c"))), change.Reload)
		}
		r.Load(s, rows(s, insert(1, "a")))
		r.Check(s)
	})
}

func TestNamesThatAreTooLongOrTaken(t *testing.T) {
	each(t, func(r *rig) {
		long := strings.Repeat("é", 70)
		for _, name := range []string{long + "1", long + "2", "sqlite_x", "t"} {
			s := Table(name, 1, Int, Int, Int, Int, Int, Int)
			for i, column := range []string{long + "1", long + "2", "xmin", "a ", "𝄞", "_rowid_"} {
				s.Columns[i].Name = column
			}
			r.Load(s, rows(s, insert(1, 2, 3, 4, 5, 6)))
			r.Check(s)
		}
		if r.isPostgres() {
			return
		}
		twin := Table("T", 1, Int)
		twin.Name.Schema = "other"
		_, err := r.Target.Inspect(r.t.Context(), twin.Name)
		r.expectFault(err, change.StopTable, "main.t", "other.T")
		r.expectFault(r.tryLoad(rows(twin)), change.StopTable, "both")
	})
}

func TestTextOfEveryTypeReadsBack(t *testing.T) {
	s := Table("t", 0, EveryType()...)
	b := RandomRows(rand.New(rand.NewPCG(7, 8)), s, 0, 200)
	for c, column := range s.Columns {
		for row := range b.Len() {
			if v := &b.Columns[c]; v.States[row] == change.Present {
				if text := relational.AppendText(nil, column.Type, v.Cell(row)); !slices.Equal(cell(column.Type, string(text)), v.Cell(row)) {
					t.Fatalf("%s: %s does not read back from %s", column.Type, b.Literal(row, c), text)
				}
			}
		}
	}
}

// FuzzParseText checks that whatever is parsed has a text which gives the same cell.
func FuzzParseText(f *testing.F) {
	types := EveryType()
	for i := range types {
		for _, text := range []string{"1", "-0044-03-15", "12026-01-01 10:00:00.000001Z", "-infinity", `[null,"\\x00",1.5]`} {
			f.Add(uint(i), text)
		}
	}
	f.Fuzz(func(t *testing.T, i uint, text string) {
		typ := types[i%uint(len(types))]
		if first, err := relational.ParseText(nil, typ, []byte(text)); err == nil {
			if again, err := relational.ParseText(nil, typ, relational.AppendText(nil, typ, first)); err != nil || !slices.Equal(first, again) {
				t.Fatalf("%q as %s gives %x, and then %x, %v", text, typ, first, again, err)
			}
		}
	})
}

func TestInspectFollowsCommitsAmongManyTables(t *testing.T) {
	each(t, func(r *rig) {
		for i := range 5000 {
			r.Inspect(Table(fmt.Sprint("idle", i), 1, Int))
		}
		s, first := Table("t", 1, Int), r.Target
		for key := range 3 {
			r.Apply(rows(s, insert(key)))
			r.Check(s)
		}
		r.Use(r.open(0))
		r.Apply(rows(s, insert(3)))
		r.Use(first)
		r.Check(s)
	}, "sqlite")
}
