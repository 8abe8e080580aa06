package mode

import (
	"bytes"
	"errors"
	"fmt"
	"math/big"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/sourcetest"
	"github.com/tailrace/tailrace/internal/connector/targettest"
	"github.com/tailrace/tailrace/internal/spec"
)

// pets returns the table (id, name) with no optional column of ours.
func pets(t *testing.T, mode spec.Mode) *rig {
	s := targettest.Table("t", 1, integer, text)
	s.Columns[0].Name, s.Columns[1].Name = "id", "name"
	return newRig(t, onDelta(t, t.TempDir(), targettest.Pipeline), mode, 0, s)
}

// alter gives the table other columns after its first.
func (r *rig) alter(columns ...change.Column) {
	s := *r.s
	s.Columns = append(s.Columns[:1:1], columns...)
	r.s = &s
}

func column(name string, id int, t change.Type) change.Column {
	return change.Column{Name: name, ID: id, Type: t}
}

func (r *rig) expectFault(err error, class change.Class, text string) {
	r.t.Helper()
	if err == nil || change.ClassOf(err) != class || !strings.Contains(err.Error()+change.FixOf(err), text) {
		r.t.Fatalf("got %v, want a fault of class %d about %q", err, class, text)
	}
}

func TestSoftDeleteKeepsValues(t *testing.T) {
	r := pets(t, spec.SoftDelete)
	r.loadRows(1, ins(1, "Rex"), ins(2, "Tom"), ins(3, "Bo"))
	r.commit(2, del(1), ins(4, "brief"), del(4), del(2), before(3), upd(5, unchanged))
	r.expect("id name _tr_op", "1 Rex D", "2 Tom D", "3 Bo D", "4 brief D", "5 Bo I")
	r.commit(3, ins(2, "back"))
	r.expect("id name _tr_op", "1 Rex D", "2 back I", "3 Bo D", "4 brief D", "5 Bo I")
	r.commit(4, []any{change.Truncate})
	r.expect("id name _tr_op", "1 Rex D", "2 back D", "3 Bo D", "4 brief D", "5 Bo D")
}

func TestLogOrderOutranksClocks(t *testing.T) {
	r := pets(t, spec.History)
	r.loadRows(100, ins(1, "a"))
	r.commit(50, upd(1, "b"), upd(1, "c"))
	r.commit(50, upd(1, "d"))
	r.commit(200, upd(1, "d"))
	r.commit(300, del(1))
	r.expect("id name _tr_valid_from _tr_valid_to", "1 a 100 101", "1 c 101 102", "1 d 102 300")
}

func TestAuditAfterTruncate(t *testing.T) {
	r := pets(t, spec.Audit)
	r.loadRows(1, ins(1, "a"))
	r.commit(2, []any{change.Truncate})
	r.restart()
	b := r.batch(upd(1, unchanged))
	b.Origins = []change.Origin{r.origin(0, 3)}
	r.expectFault(r.write(b), change.Reload, "the copy lacks")
	r.loadRows(4, ins(1, "a"))
	r.expect("id name _tr_op _tr_seq", "1 a L 1", "NULL NULL T 2", "NULL NULL R 3", "1 a I 4")
}

func TestReloadsByPolling(t *testing.T) {
	r := pets(t, spec.Audit)
	poll := func(rows ...[]any) {
		origin := r.origin(0, int64(r.txns+1))
		origin.At = change.Position{}
		r.load(origin, r.batch(rows...))
	}
	poll(ins(1, "a"), ins(2, "b"))
	poll(ins(1, "a"), ins(2, "c"))
	poll(ins(1, "a"))
	poll()
	r.expect("id name _tr_op _tr_seq", "1 a L 1", "2 b L 2", "2 c U 3", "2 c D 4", "1 a D 5")
}

func TestCopyThatWasNeverLoaded(t *testing.T) {
	for key, want := range map[int]map[spec.Mode][]string{
		0: {spec.SoftDelete: {"1 a D", "2 b U"}, spec.History: {"2 b 5 NULL"}},
		1: {spec.SoftDelete: {"1 a D", "2 b U"}, spec.History: {"2 b 5 NULL"}, spec.Audit: {"1 a D 1", "2 b U 2"}},
	} {
		for mode, rows := range want {
			r := newRig(t, inMemory(t), mode, 0, targettest.Table("t", key, integer, text))
			r.commit(5, del(1, "a"), before(2, "x"), upd(2, "b"))
			r.same(fmt.Sprint(mode, key), rows, lines(r.scan(r.inner)))
		}
	}
}

func TestOnlyWhatIsNeededIsRead(t *testing.T) {
	for _, c := range []struct {
		mode    spec.Mode
		columns spec.Added
		whole   bool
		changes [][]any
		reads   int
	}{
		{spec.Audit, 0, false, [][]any{ins(3, "c"), upd(1, "x"), before(1), upd(4, "y"), del(2)}, 0},
		{spec.Audit, spec.Old, true, [][]any{before(1, "a"), upd(1, unchanged), del(2, "b")}, 0},
		{spec.SoftDelete, 0, false, [][]any{ins(3, "c"), upd(1, "x")}, 0},
		{spec.History, 0, false, [][]any{ins(3, "c"), before(1), upd(4, unchanged), del(2)}, 1},
	} {
		m, s := &memory{t: t}, targettest.Table("t", 1, integer, text)
		s.WholeOld = c.whole
		r := newRig(t, func() connector.Target { return m }, c.mode, c.columns, s)
		r.loadRows(1, ins(1, "a"), ins(2, "b"))
		if r.commit(2, c.changes...); m.reads != c.reads {
			t.Errorf("%s read the table %d times, want %d", c.mode, m.reads, c.reads)
		}
	}
}

// Rows that move are read in parts if their values would not fit in memory together.
func TestLargeRowsThatMove(t *testing.T) {
	m := &memory{t: t}
	r := newRig(t, func() connector.Target { return m }, spec.SoftDelete, 0, targettest.Table("t", 1, integer, text))
	var rows, moves [][]any
	var want []string
	for id := 40; id > 0; id-- {
		value := strings.Repeat(fmt.Sprint(id), 100_000)
		rows, moves, want = append(rows, ins(id, value)), append(moves, before(id), upd(id+1, unchanged)), append(want, fmt.Sprint(id+1, " ", value))
	}
	r.loadRows(1, rows...)
	r.commit(2, moves...)
	if slices.Sort(want); !slices.Equal(want, slices.Sorted(slices.Values(lines(r.scan(r.Target))))) || m.reads < 4 {
		t.Fatalf("the rows are wrong, or came in only %d readings", m.reads)
	}
}

func TestEveryTypeSurvives(t *testing.T) {
	for _, mode := range []spec.Mode{spec.SoftDelete, spec.Audit, spec.History} {
		for key := range 2 {
			r := newRig(t, onDelta(t, t.TempDir(), targettest.Pipeline), mode, spec.Old, targettest.Table("t", key, targettest.EveryType()...))
			loaded := targettest.RandomRows(rand.New(rand.NewPCG(1, 1)), r.s, 0, 60)
			r.load(r.origin(0, 1), loaded)
			b := change.NewBatch(r.s)
			for i := range 20 {
				if b.AppendDelete(loaded, i); key == 1 {
					targettest.Append(b, change.Before, 20+i)
					targettest.Append(b, change.Update, append([]any{100 + i}, slices.Repeat([]any{unchanged}, len(b.Columns))...)...)
				}
			}
			b.Origins = []change.Origin{r.origin(0, 2)}
			r.Must(r.write(b))
			want := sourcetest.NewModel(r.s)
			r.Must(want.Apply(loaded), want.Apply(b))
			r.Expect(r.s, want.Rows()...)
		}
	}
}

// shouting says that it stores the second column in upper case.
type shouting struct{ *memory }

func (shouting) AsStored(b *change.Batch) (*change.Batch, error) {
	out := change.NewBatch(b.Schema)
	out.AppendRange(b, 0, b.Len())
	out.Columns[1].Data = bytes.ToUpper(out.Columns[1].Data)
	return out, nil
}

// A value that the target stores as another is still recognised.
func TestMappedValues(t *testing.T) {
	m := shouting{&memory{t: t}}
	r := newRig(t, func() connector.Target { return m }, spec.History, 0, targettest.Table("t", 0, integer, text))
	r.loadRows(1, ins(1, "A"))
	r.loadRows(2, ins(1, "a"))
	r.commit(3, del(1, "a"))
	r.expect("c0 c1 _tr_valid_from _tr_valid_to", "1 A 1 3")
}

func TestNewColumnsAndTakenNames(t *testing.T) {
	r := pets(t, spec.Audit)
	r.settings.Columns = spec.Old
	r.restart()
	r.alter(column("_TR_op", 2, text))
	r.loadRows(1, ins(1, "mine"))
	r.alter(column("_TR_op", 2, text), column("id_old", 3, text))
	r.commit(2, upd(1, unchanged, "new"))
	r.restart()
	r.expect("id _TR_op _tr_op_2 _tr_seq id_old _TR_op_old id_old_2 id_old_old", "1 mine L 1 NULL NULL NULL NULL", "1 mine U 2 1 mine new NULL")
	r.same("current rows", []string{"1 mine new"}, lines(r.scan(r.Target)))
	if got := r.Inspect(r.s).Checkpoint.Schema; !got.Equal(r.s) {
		t.Fatalf("the checkpoint has the columns %v", got.Columns)
	}
}

func TestReshapingLosesNoValue(t *testing.T) {
	r := pets(t, spec.History)
	r.alter(column("a", 2, text), column("b", 3, text), column("c", 4, text), column("n", 5, integer), column("m", 6, text))
	r.loadRows(1, ins(1, "a", "b", "c", 7, "x"))
	// a is renamed, b dropped, c dropped and added again; n widens, and m becomes a type that cannot hold it.
	r.alter(column("z", 2, text), column("n", 5, text), column("m", 6, integer), column("c", 7, text))
	r.loadRows(2, ins(1, "a", "7", 9, nil))
	r.commit(3, upd(1, unchanged, "8", 9, "new"))
	r.expect("id z n m c _tr_valid_from _tr_valid_to b c_2 m_2",
		"1 a 7 NULL NULL 1 2 b c x", "1 a 7 9 NULL 2 3 NULL NULL NULL", "1 a 8 9 new 3 NULL NULL NULL NULL")
}

func TestColumnsWithoutNumbers(t *testing.T) {
	schema := func(names string) *change.Schema {
		s := &change.Schema{Positional: true}
		for i, name := range strings.Fields(names) {
			s.Columns = append(s.Columns, column(name, i+1, text))
		}
		return s
	}
	for now, want := range map[string][]int{"a c": {0, 2}, "x y c": {0, 1, 2}, "a b x": {0, 1, -1}, "a c x": {0, 2, -1}} {
		if got := matchColumns(schema("a b c"), schema(now)); !slices.Equal(got, want) {
			t.Errorf("a b c to %s: got %v, want %v", now, got, want)
		}
	}
}

func TestWideningIsExact(t *testing.T) {
	types, widened := targettest.EveryType(), 0
	for _, from := range types {
		b := targettest.RandomRows(rand.New(rand.NewPCG(2, 2)), targettest.Table("t", 1, integer, from), 0, 40)
		for _, to := range types {
			widen := widening(from, to)
			for i := 0; widen != nil && i < b.Len(); i++ {
				if cell := b.Columns[1].Cell(i); b.Columns[1].States[i] == change.Present {
					was, now := from.Format(cell), to.Format(widen(nil, cell))
					a, number := new(big.Rat).SetString(was)
					z, _ := new(big.Rat).SetString(now)
					if was != now && (!number || z == nil || a.Cmp(z) != 0) && (to.Kind != change.Float64 || change.Float(cell) != change.Float(widen(nil, cell))) {
						t.Fatalf("%s %s became %s %s", from, was, to, now)
					}
					widened++
				}
			}
		}
	}
	if widened == 0 {
		t.Fatal("nothing was widened")
	}
}

func TestNewKey(t *testing.T) {
	for mode, want := range map[spec.Mode][]string{
		spec.History:    {"1 a 1 3", "2 a 1 2", "1 a 3 4", "5 a 4 NULL"},
		spec.Audit:      {"1 a L 1", "2 a L 2", "2 NULL D 3", "NULL NULL R 4", "NULL NULL T 5", "1 a I 6", "5 a U 7"},
		spec.SoftDelete: {"5 a U"},
	} {
		r := pets(t, mode)
		r.loadRows(1, ins(1, "a"), ins(2, "a"))
		r.commit(2, del(2))
		r.alter(r.s.Columns[1])
		if r.s.Key = []int{1}; mode == spec.SoftDelete {
			_, err := r.Target.Stage(t.Context(), r.s)
			r.expectFault(err, change.StopTable, "--change")
			r.options.OtherMode = Reload
			r.restart()
		}
		r.loadRows(3, ins(1, "a"))
		r.commit(4, upd(5, "a"))
		r.same(string(mode), want, lines(r.scan(r.inner)))
	}
}

func TestChangeOfMode(t *testing.T) {
	r := pets(t, spec.Merge)
	r.loadRows(1, ins(1, "a"))
	changeTo := func(mode spec.Mode, prefix string) {
		r.settings.Mode, r.settings.Prefix, r.options.OtherMode = mode, prefix, Refuse
		refused := Wrap(r.inner, r.options)
		_, err := refused.Inspect(t.Context(), r.s.Name)
		r.expectFault(err, change.Usage, "--change")
		r.expectFault(refused.SaveRecord(t.Context(), &connector.Record{Tables: []connector.Entry{{Name: r.s.Name}}}), change.Usage, "--change")

		r.options.OtherMode = Reload
		r.restart()
		if r.Inspect(r.s).Damage == "" || r.Target.(connector.Journal).KeepsPast(r.s.Name) {
			t.Fatalf("a change to %s does not lead to a reload", mode)
		}
		r.expectFault(r.write(r.batch(ins(9))), change.Reload, "mode")
		r.Must(r.write()) // as for a load's progress
		r.loadRows(int64(r.txns+1), ins(2, "b"))
		if r.Inspect(r.s).Damage != "" || r.Target.(connector.Journal).KeepsPast(r.s.Name) != mode.KeepsPast() {
			t.Fatalf("the change to %s has not ended", mode)
		}
	}
	changeTo(spec.History, "_tr_")
	r.commit(3, upd(2, "c"))
	changeTo(spec.History, "x_")
	r.expect("id name x_valid_from x_valid_to", "2 b 2 3", "2 c 3 4", "2 b 4 NULL")
	changeTo(spec.Merge, "_tr_")
	r.commit(9, ins(3, "c"))
	r.expect("id name", "2 b", "3 c")
}

func TestDamagedTableKeepsItsPast(t *testing.T) {
	m := &memory{t: t}
	r := newRig(t, func() connector.Target { return m }, spec.History, 0, targettest.Table("t", 1, integer, text))
	r.loadRows(1, ins(1, "a"), ins(2, "b"))
	r.commit(2, del(2))
	m.rows, m.damage = m.rows[1:], "someone deleted a row"
	r.Inspect(r.s)
	if r.loadRows(3, ins(1, "a")); m.damage != "" {
		t.Fatal("the table was not replaced")
	}
	r.expect("c0 c1 _tr_valid_from _tr_valid_to", "1 a 3 NULL", "2 b 1 2")
}

func TestLoadsAreNotResumed(t *testing.T) {
	r := pets(t, spec.SoftDelete)
	b := r.batch(ins(1, "a"))
	b.Origins = []change.Origin{r.origin(0, 1)}
	staged := r.Stage(b)
	if r.restart(); r.Target.(connector.Journal).Mirrors(r.s.Name) {
		t.Fatal("the engine would resume this table's load")
	}
	r.expectFault(r.Begin().Replace(t.Context(), r.s, staged), change.Reload, "interrupted")
}

// One table's failure, met while another is written or at the commit, stops that table alone.
func TestOneTableFailsAlone(t *testing.T) {
	for _, memory := range []int64{100, 1 << 20} {
		r := pets(t, spec.History)
		r.options.Memory = memory
		r.restart()
		other := targettest.Table("other", 1, integer, text)
		bad, good := targettest.Append(change.NewBatch(other), change.Update, 1, unchanged), r.batch(ins(1, "a"))
		bad.Origins = []change.Origin{r.origin(0, 1)}
		good.Origins = bad.Origins
		txn := r.Begin()
		early := txn.Write(t.Context(), bad)
		r.Must(txn.Write(t.Context(), good))
		r.expectFault(errors.Join(early, r.Commit(txn, other, r.s)), change.Reload, "the copy lacks")
		r.expect("id name _tr_valid_from _tr_valid_to", "1 a 1 NULL")
		if held := r.Target.(*target).held.Load(); held != 0 || r.Inspect(other).Checkpoint != nil {
			t.Fatalf("%d bytes are still held, or the failed table was committed", held)
		}
	}
}

func FuzzStoredState(f *testing.F) {
	settings := spec.Apply{Mode: spec.Audit, Prefix: "_tr_", Columns: spec.Old}
	var c connector.Checkpoint
	if err := (state{layout: newLayout(settings, targettest.Table("t", 1, integer, text))}).encode(&c); err != nil {
		f.Fatal(err)
	}
	f.Add([]byte(c.ModeState))
	f.Add([]byte(`{"layout":{"values":[99]}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		damaged := c
		damaged.ModeState = data
		s, err := decode(connector.Copy{Checkpoint: &damaged})
		if err == nil {
			s.view(change.NewBatch(c.Schema))
		} else if change.ClassOf(err) == change.Passing {
			t.Fatalf("%v would be retried", err)
		}
	})
}
