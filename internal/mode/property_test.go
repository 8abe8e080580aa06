package mode

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/targettest"
	"github.com/tailrace/tailrace/internal/lab"
	"github.com/tailrace/tailrace/internal/spec"
)

// model follows a source table of three columns change by change, and works out what each mode should hold.
type model struct {
	keyed, whole, olds bool
	// rows is the source, and states what it was after each transaction.
	rows   [][]string
	states []snapshot
	// flagged holds deleted rows, changes the audit rows less their sequence, and added the inserted rows.
	flagged, added [][]string
	changes        [][]string
	origin         change.Origin
}

type snapshot struct {
	time int64
	rows [][]string
}

var nulls = []string{"NULL", "NULL", "NULL"}

func (m *model) find(rows [][]string, r []string) int {
	return slices.IndexFunc(rows, func(o []string) bool { return m.keyed && o[0] == r[0] || slices.Equal(o, r) })
}

func (m *model) note(op string, r, old []string) {
	line := append(slices.Clone(r), op, fmt.Sprint(m.origin.Time.UnixMicro()), m.origin.At.At, "NULL")
	if m.olds {
		line = append(line, old...)
	}
	m.changes = append(m.changes, line)
}

// change replaces old by r. Either may be nil.
func (m *model) change(old, r []string, whole bool) {
	stays := m.keyed && old != nil && r != nil && old[0] == r[0]
	if old != nil {
		m.rows = slices.Delete(m.rows, m.find(m.rows, old), m.find(m.rows, old)+1)
	}
	switch {
	case old == nil, stays:
	case whole || m.olds:
		m.note("D", old, old)
	default:
		m.note("D", []string{old[0], "NULL", "NULL"}, old)
	}
	if old != nil && !stays && (m.keyed || r == nil) {
		m.flagged = append(m.flagged, old)
	}
	if r == nil {
		return
	}
	if i := m.find(m.flagged, r); m.keyed && i >= 0 {
		m.flagged = slices.Delete(m.flagged, i, i+1)
	}
	if m.rows = append(m.rows, r); old == nil {
		old, m.added = nulls, append(m.added, r)
	}
	m.note(map[bool]string{true: "U", false: "I"}[stays], r, old)
}

func (m *model) commit() {
	time := m.origin.Time.UnixMicro()
	if n := len(m.states); n > 0 {
		time = max(time, m.states[n-1].time+1)
	}
	m.states = append(m.states, snapshot{time, slices.Clone(m.rows)})
}

// versions returns the rows of a history table with a key.
func (m *model) versions() (all [][]string) {
	open := map[string][]string{}
	for _, s := range m.states {
		for key, v := range open {
			if !slices.ContainsFunc(s.rows, func(r []string) bool { return slices.Equal(r, v[:3]) }) {
				v[4] = fmt.Sprint(s.time)
				delete(open, key)
			}
		}
		for _, r := range s.rows {
			if open[r[0]] == nil {
				open[r[0]] = append(slices.Clone(r), fmt.Sprint(s.time), "NULL")
				all = append(all, open[r[0]])
			}
		}
	}
	return all
}

// trial runs a random source beside its model.
type trial struct {
	*rig
	model
	random  *rand.Rand
	history *targettest.History
	clock   int64
}

// next begins a transaction, at a time that may repeat or go back.
func (x *trial) next(row int) change.Origin {
	x.clock += x.random.Int64N(30) - 8
	x.model.origin = x.rig.origin(row, x.clock)
	return x.model.origin
}

func cellsOf(r []string) []any {
	key, _ := strconv.Atoi(r[0])
	n, _ := strconv.Atoi(r[1])
	if r[2] == "NULL" {
		return []any{key, n, nil}
	}
	return []any{key, n, r[2]}
}

// step passes the generator's next change to the model, and appends it to b.
func (x *trial) step(m *model, b *change.Batch) {
	one := x.history.Next(1)
	last := one.Len() - 1
	var old, r []string
	if one.Ops[0] != change.Insert {
		old = m.rows[m.find(m.rows, literals(one, 0))]
	}
	if one.Ops[last] != change.Delete {
		if r = literals(one, last); one.HasUnchanged(last) {
			r[2] = old[2]
		}
	}
	m.change(old, r, m.whole)
	switch {
	case !m.whole || old == nil:
		b.AppendRange(one, 0, one.Len())
	case r == nil:
		targettest.Append(b, change.Delete, cellsOf(old)...)
	default:
		targettest.Append(b, change.Before, cellsOf(old)...).AppendRange(one, last, last+1)
	}
}

// stream commits some transactions, which may span batches.
func (x *trial) stream() {
	batches := []*change.Batch{change.NewBatch(x.s)}
	for range 1 + x.random.IntN(12) {
		b := batches[len(batches)-1]
		origin := x.next(b.Len())
		b.Origins = append(b.Origins, origin)
		if x.random.IntN(40) == 0 {
			b.Origins, origin.Row = b.Origins[:len(b.Origins)-1], 0
			truncate := x.batch([]any{change.Truncate})
			truncate.Origins, batches = []change.Origin{origin}, append(batches, truncate, change.NewBatch(x.s))
			x.note("T", nulls, nulls)
			x.flagged, x.rows = append(x.flagged, x.rows...), nil
			x.history = &targettest.History{Rand: x.random, Schema: x.s, Keys: x.history.Keys}
			x.model.commit()
			continue
		}
		for n := range 1 + x.random.IntN(8) {
			if n > 0 && x.random.IntN(5) == 0 {
				b, origin.Row = change.NewBatch(x.s), 0
				b.Origins, batches = []change.Origin{origin}, append(batches, b)
			}
			x.step(&x.model, b)
		}
		x.model.commit()
	}
	x.Must(x.write(batches...))
}

// reload lets the source change unseen, and loads it.
func (x *trial) reload(first bool) {
	unseen := &model{keyed: x.keyed, rows: slices.Clone(x.rows)}
	for range x.random.IntN(15) {
		x.step(unseen, change.NewBatch(x.s))
	}
	chunks := []*change.Batch{change.NewBatch(x.s), change.NewBatch(x.s)}
	for i, r := range unseen.rows {
		targettest.Append(chunks[i%2], change.Insert, cellsOf(r)...)
	}
	x.load(x.next(0), chunks...)
	if !first {
		x.note("R", nulls, nulls)
	}
	added, left := slices.Clone(x.added), slices.Clone(x.rows)
	for _, r := range unseen.rows {
		var old []string
		if i := x.find(left, r); i >= 0 {
			old = left[i]
			left = slices.Delete(left, i, i+1)
		}
		if !slices.Equal(old, r) {
			x.change(old, r, true)
		}
	}
	for _, old := range left {
		x.change(old, nil, true)
	}
	x.added, left = added, slices.Clone(added)
	for _, r := range unseen.rows {
		if i := slices.IndexFunc(left, func(o []string) bool { return slices.Equal(o, r) }); i >= 0 {
			left = slices.Delete(left, i, i+1)
		} else {
			x.added = append(x.added, r)
		}
	}
	if first {
		for _, line := range x.changes {
			line[3] = "L"
		}
	}
	if !first || len(x.rows) > 0 {
		x.model.commit()
	}
}

func number(text string) int64 {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return 1 << 62
	}
	return n
}

// check compares physical rows with the model.
func (x *trial) check(physical [][]string) {
	x.t.Helper()
	switch x.settings.Mode {
	case spec.Append:
		x.same("appended rows", lines(x.added), lines(physical))
		return
	case spec.SoftDelete:
		var flagged [][]string
		for _, r := range physical {
			if r[3] == "D" {
				flagged = append(flagged, r[:3])
			}
		}
		x.same("deleted rows", lines(x.flagged), lines(flagged))
	case spec.Audit:
		x.checkAudit(physical)
	default:
		x.checkHistory(physical)
	}
	x.same("current rows", lines(x.rows), lines(x.scan(x.Target)))
}

func (x *trial) checkAudit(physical [][]string) {
	x.t.Helper()
	const seq, tx = 5, 5
	slices.SortFunc(physical, func(a, b []string) int { return cmp.Compare(number(a[seq]), number(b[seq])) })
	var got [][]string
	for i, r := range physical {
		if i > 0 && r[seq] == physical[i-1][seq] {
			x.t.Fatalf("the sequence number %s is given twice", r[seq])
		}
		got = append(got, slices.Delete(slices.Clone(r), seq, seq+1))
	}
	// The rows of a load have no order among themselves.
	loads := map[string]bool{}
	numbered := func(rows [][]string) []string {
		out, start := lines(rows), 0
		for i, r := range rows {
			loads[r[tx]] = loads[r[tx]] || r[3] == "L" || r[3] == "R"
			if !loads[r[tx]] || r[3] == "R" || i > 0 && (rows[i-1][3] == "R" || rows[i-1][tx] != r[tx]) {
				start = i
			}
			out[i] = fmt.Sprintf("%04d: %s", start, out[i])
		}
		return out
	}
	x.same("changes", numbered(x.changes), numbered(got))
}

func (x *trial) checkHistory(physical [][]string) {
	x.t.Helper()
	// Only a transaction that outgrows the window may leave more versions than it needs.
	if x.keyed && x.options.Memory > 1<<20 {
		x.same("versions", lines(x.versions()), lines(physical))
	}
	for _, s := range x.states[max(0, len(x.states)-15):] {
		valid := slices.DeleteFunc(slices.Clone(physical), func(r []string) bool { return s.time < number(r[3]) || number(r[4]) <= s.time })
		for i := range valid {
			valid[i] = valid[i][:3]
		}
		x.same(fmt.Sprint("rows as of ", s.time), lines(s.rows), lines(valid))
	}
}

func runTrial(t *testing.T, open func() connector.Target, mode spec.Mode, seed uint64) *trial {
	random := rand.New(rand.NewPCG(seed, 7))
	m := model{keyed: seed%4 != 3, olds: mode == spec.Audit && seed/4%2 == 0}
	s, columns := targettest.Table("t", 0, integer, integer, text), ^spec.Old
	if m.keyed {
		s.Key, s.WholeOld = []int{0}, seed%4 == 2
	}
	if m.whole = s.WholeOld || !m.keyed; m.olds {
		columns |= spec.Old
	}
	x := &trial{rig: newRig(t, open, mode, columns, s), model: m, random: random, clock: 10_000}
	x.history = &targettest.History{Rand: random, Schema: s, Keys: []int{3, 8, 60}[random.IntN(3)]}
	x.options.Memory = []int64{200, 3000, 8 << 20}[seed%3]
	x.restart()
	x.reload(true)
	for range 8 {
		switch random.IntN(6) {
		case 0:
			x.restart()
		case 1:
			x.reload(false)
		}
		x.stream()
		x.check(x.scan(x.inner))
	}
	return x
}

var modes = []spec.Mode{spec.SoftDelete, spec.Audit, spec.History, spec.Append}

func TestModesAgreeWithTheirModels(t *testing.T) {
	for _, mode := range modes {
		for seed := range uint64(48) {
			t.Run(fmt.Sprint(mode, seed), func(t *testing.T) { runTrial(t, inMemory(t), mode, seed) })
		}
	}
}

func TestModesOnDelta(t *testing.T) {
	const micros = `arrow_cast(%s, 'Int64') AS %[1]s`
	added := map[spec.Mode]string{
		spec.SoftDelete: ", _tr_op",
		spec.Audit:      ", _tr_op, " + fmt.Sprintf(micros, "_tr_time") + ", _tr_seq, _tr_tx, _tr_user, c0_old, c1_old, c2_old",
		spec.History:    fmt.Sprintf(", "+micros, "_tr_valid_from") + fmt.Sprintf(", "+micros, "_tr_valid_to"),
	}
	for _, mode := range modes {
		for _, seed := range []uint64{3, 8, 1} {
			t.Run(fmt.Sprint(mode, seed), func(t *testing.T) {
				t.Parallel()
				dir := t.TempDir()
				x := runTrial(t, onDelta(t, dir, targettest.Pipeline), mode, seed)
				if seed != 8 {
					return
				}
				var read [][]string
				for _, line := range lab.DeltaRows(t, filepath.Join(dir, "main", "t"), "SELECT c0, c1, c2"+added[mode]+" FROM t") {
					read = append(read, strings.Split(line, "|"))
				}
				x.check(read)
			})
		}
	}
}

func TestMergedTablesPassThrough(t *testing.T) {
	targettest.Run(t, func(t *testing.T) targettest.Open {
		dir := t.TempDir()
		return func(t *testing.T, pipeline string) connector.Target {
			return Wrap(onDelta(t, dir, pipeline)(), Options{Settings: func(change.Name) spec.Apply { return spec.DefaultApply() }})
		}
	})
}
