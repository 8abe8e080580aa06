package deltalake_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
	"github.com/tailrace/tailrace/internal/connector/deltalake"
	tt "github.com/tailrace/tailrace/internal/connector/targettest"
	"github.com/tailrace/tailrace/internal/lab"
)

func TestMain(m *testing.M) { os.Exit(lab.Main(m)) }

// place is a lake in a folder, with its cache.
type place struct {
	dir, cache, deletes string
	memory              int64
	feed                bool
}

func newPlace(t *testing.T, deletes string) *place {
	return &place{dir: filepath.Join(t.TempDir(), "lake"), cache: t.TempDir(), deletes: deletes, memory: 64 << 20}
}

// failOnWarning makes upkeep that fails in the background fail the test.
type failOnWarning struct{ t *testing.T }

func (w failOnWarning) Write(p []byte) (int, error) {
	w.t.Errorf("logged: %s", p)
	return len(p), nil
}

func (p *place) open(t *testing.T, pipeline string) connector.Target {
	t.Helper()
	target, err := deltalake.Kind.OpenTarget(t.Context(), connector.Config{
		URL: "delta:" + p.dir, Settings: map[string]string{"deletes": p.deletes}, Pipeline: pipeline,
		ChangeFeed: func(change.Name) bool { return p.feed },
		Cache:      p.cache, Memory: p.memory, Log: slog.New(slog.NewTextHandler(failOnWarning{t}, nil)),
	})
	if err != nil {
		t.Fatal(err)
	}
	return target
}

func (p *place) drive(t *testing.T) *tt.Driver {
	d := tt.NewDriver(t, p.open(t, tt.Pipeline))
	t.Cleanup(func() { d.Must(d.Target.Close()) })
	return d
}

func (p *place) restart(t *testing.T, d *tt.Driver) {
	d.Must(d.Target.Close())
	d.Use(p.open(t, tt.Pipeline))
}

func (p *place) table(s *change.Schema) string { return filepath.Join(p.dir, "main", s.Name.Table) }

// expectInDeltalake has deltalake read a table of numbers and plain texts.
func (p *place) expectInDeltalake(t *testing.T, d *tt.Driver, s *change.Schema) {
	t.Helper()
	var want []string
	for _, row := range d.Models[s.Name].Rows() {
		want = append(want, strings.ReplaceAll(row, `"`, ""))
	}
	slices.Sort(want)
	if got := lab.DeltaRows(t, p.table(s), "select * from t"); !slices.Equal(got, want) {
		t.Fatalf("deltalake reads %d rows, want %d:\n%.2000q\n%.2000q", len(got), len(want), got, want)
	}
}

func TestConformance(t *testing.T) {
	for _, deletes := range []string{"vectors", "rewrite"} {
		t.Run(deletes, func(t *testing.T) {
			tt.Run(t, func(t *testing.T) tt.Open { return newPlace(t, deletes).open })
		})
	}
}

// Transactions far larger than memory, with compaction beside them and a cache
// that is kept, lost, stale or damaged.
func TestLongHistories(t *testing.T) {
	for seed, c := range []struct {
		deletes             string
		keyed, keys, length int
	}{{"vectors", 1, 3000, 3000}, {"vectors", 1, 5, 50_000}, {"rewrite", 1, 1000, 3000}, {"vectors", 0, 50, 0}, {"rewrite", 0, 2000, 0}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			p := newPlace(t, c.deletes)
			p.memory = []int64{64 << 20, 4 << 20}[seed%2]
			d, s := p.drive(t), tt.Table("t", c.keyed, tt.Int, tt.Int, tt.Text)
			h := tt.History{Rand: rand.New(rand.NewPCG(uint64(seed), 9)), Schema: s, Keys: c.keys, Padding: c.length}
			stale := t.TempDir()
			for i := range 45 {
				size := []int{3, 40, 40, min(1500, 10_000_000/(c.length+1))}[h.Rand.IntN(4)]
				d.Apply(h.Next(size), h.Next(size), h.Next(1))
				if i%5 != 4 {
					continue
				}
				d.Must(d.Target.Close())
				switch i / 5 {
				case 1:
					d.Must(os.CopyFS(stale, os.DirFS(p.cache)))
				case 2:
					d.Must(os.RemoveAll(p.cache))
				case 4:
					d.Must(os.RemoveAll(p.cache), os.CopyFS(p.cache, os.DirFS(stale)))
				case 6:
					zeroHalfOfEachFile(t, p.cache)
				}
				d.Use(p.open(t, tt.Pipeline))
				d.Check(s)
			}
			p.expectInDeltalake(t, d, s)
			if c.deletes == "rewrite" {
				// This reader refuses a table with deletion vectors. It may abort if Python exits in the usual way.
				got := lab.Python(t, "import os, sys, deltalake; print(deltalake.DeltaTable(sys.argv[1]).to_pyarrow_table().num_rows, end='', flush=True); os._exit(0)", p.table(s))
				if want := fmt.Sprint(len(d.Models[s.Name].Rows())); string(got) != want {
					t.Fatalf("a reader without vectors sees %s rows, want %s", got, want)
				}
			}
		})
	}
}

func zeroHalfOfEachFile(t *testing.T, dir string) {
	files, _ := filepath.Glob(dir + "/*/*")
	if len(files) == 0 {
		t.Fatal("no index was saved")
	}
	for _, file := range files {
		data, err := os.ReadFile(file)
		clear(data[:len(data)/2])
		if err = errors.Join(err, os.WriteFile(file, data, 0o600)); err != nil {
			t.Fatal(err)
		}
	}
}

func liveFiles(t *testing.T, dir string) int {
	var n int
	out := lab.Python(t, "import sys, deltalake; print(len(deltalake.DeltaTable(sys.argv[1]).file_uris()))", dir)
	if _, err := fmt.Sscan(string(out), &n); err != nil {
		t.Fatal(err)
	}
	return n
}

func TestManySmallCommitsLeaveFewFiles(t *testing.T) {
	p := newPlace(t, "")
	d, s := p.drive(t), tt.Table("t", 1, tt.Int, tt.Text)
	for i := range 400 {
		d.Apply(tt.Append(tt.Append(change.NewBatch(s), change.Insert, i, "a"), change.Update, i/2, "b"))
	}
	p.restart(t, d)
	d.Check(s)
	p.expectInDeltalake(t, d, s)
	if n := liveFiles(t, p.table(s)); n > 16 {
		t.Fatalf("%d live files", n)
	}
}

func TestCommitWritesOnlyItsChanges(t *testing.T) {
	p := newPlace(t, "")
	d, s := p.drive(t), tt.Table("t", 1, tt.Int, tt.Text, tt.Text)
	d.Load(s, tt.RandomRows(rand.New(rand.NewPCG(1, 1)), s, 0, 100_000))
	size := func() (total int64) {
		d.Must(filepath.Walk(p.dir, func(_ string, info fs.FileInfo, err error) error {
			total += info.Size()
			return err
		}))
		return total
	}
	before := size()
	d.Apply(tt.Append(tt.Append(change.NewBatch(s), change.Update, 5, "x", tt.Unchanged{}), change.Delete, 99_000))
	if grown := size() - before; grown > 10_000 {
		t.Fatalf("two changes wrote %d bytes into a table of %d", grown, before)
	}
	d.Check(s)
}

func TestOtherEngines(t *testing.T) {
	const prelude = "import sys, deltalake, pyarrow as pa\ntable = deltalake.DeltaTable(sys.argv[1])\n"
	for name, c := range map[string]struct {
		script           string
		vectors, damaged bool
	}{
		"compaction":                      {script: "table.optimize.compact()"},
		"compaction and vacuum, unproven": {script: "table.optimize.compact(); table.vacuum(0, dry_run=False, enforce_retention_duration=False)", damaged: true},
		"compaction that revives rows":    {script: "table.optimize.compact()", vectors: true, damaged: true},
		"delete":                          {script: "table.delete('c0 = 1')", damaged: true},
		"update":                          {script: "table.update({'c1': \"'z'\"}, predicate='c0 = 1')", damaged: true},
		"append":                          {script: "deltalake.write_deltalake(table, pa.table({'c0': [9], 'c1': ['z']}), mode='append')", damaged: true},
		"restore":                         {script: "table.restore(0)", damaged: true},
		"property":                        {script: "table.alter.set_table_properties({'delta.checkpointInterval': '50'})"},
	} {
		t.Run(name, func(t *testing.T) {
			p := newPlace(t, "")
			d, s := p.drive(t), tt.Table("t", 1, tt.Int, tt.Text)
			for i := range 3 {
				d.Apply(tt.Append(tt.Append(change.NewBatch(s), change.Insert, 2*i, "a"), change.Insert, 2*i+1, "b"))
			}
			if c.vectors {
				d.Apply(tt.Append(change.NewBatch(s), change.Delete, 0))
			}

			// The other engine commits between our write and our commit.
			update, txn := tt.Append(change.NewBatch(s), change.Update, 3, "ours"), d.Begin()
			d.Must(txn.Write(t.Context(), update))
			lab.Python(t, prelude+c.script, p.table(s))
			if err := d.Commit(txn, s); name == "property" {
				d.Must(err)
			} else if !errors.Is(err, connector.ErrConflict) {
				t.Fatalf("got %v, want ErrConflict", err)
			}

			if damage := d.Inspect(s).Damage; (damage != "") != c.damaged {
				t.Fatalf("damage is %q", damage)
			}
			if c.damaged {
				// Neither a commit of a load's progress nor a restart hides the damage.
				d.Must(d.Commit(d.Begin(), s))
				p.restart(t, d)
				txn := d.Begin()
				err := txn.Write(t.Context(), update)
				if txn.Rollback(); change.ClassOf(err) != change.Reload {
					t.Fatalf("writing a damaged table gives %v", err)
				}
				d.Load(s, tt.Append(tt.Append(change.NewBatch(s), change.Insert, 3, "a"), change.Insert, 4, "b"))
			}
			d.Apply(update)
			d.Check(s)
			p.expectInDeltalake(t, d, s)
		})
	}
}

// Another engine's compaction of every type has the same rows as our files.
func TestForeignCompactionOfEveryType(t *testing.T) {
	p := newPlace(t, "")
	d, s := p.drive(t), tt.Table("t", 0, tt.EveryType()...)
	random := rand.New(rand.NewPCG(3, 3))
	first := tt.RandomRows(random, s, 0, 2000)
	d.Load(s, first, tt.RandomRows(random, s, 2000, 2000))
	lab.Python(t, `import sys, deltalake
table = deltalake.DeltaTable(sys.argv[1])
table.alter.set_table_properties({"delta.dataSkippingNumIndexedCols": "1"})  # it cannot read its own bounds on long decimals
assert table.optimize.compact()["numFilesRemoved"] == 2`, p.table(s))
	d.Check(s)
	deletes := change.NewBatch(s)
	deletes.AppendDelete(first, 7)
	d.Apply(deletes)
	d.Check(s)
}

func TestTableThatIsNotOursIsLeftAlone(t *testing.T) {
	p := newPlace(t, "")
	d, s := p.drive(t), tt.Table("t", 1, tt.Int)
	lab.Python(t, "import sys, deltalake, pyarrow as pa; deltalake.write_deltalake(sys.argv[1], pa.table({'c0': [9]}))", p.table(s))
	txn := d.Begin()
	defer txn.Rollback()
	_, inspectErr := d.Target.Inspect(t.Context(), s.Name)
	for _, err := range []error{inspectErr, txn.Replace(t.Context(), s, nil), d.Commit(txn, s)} {
		if change.ClassOf(err) != change.StopTable {
			t.Errorf("got %v, want a StopTable fault", err)
		}
	}
	if got := lab.DeltaRows(t, p.table(s), "select * from t"); !slices.Equal(got, []string{"9"}) {
		t.Fatalf("the table holds %q", got)
	}
}

func TestLostDataFileAsksForAReload(t *testing.T) {
	for _, damage := range []func(string) error{os.Remove, func(path string) error { return os.Truncate(path, 20) }} {
		p := newPlace(t, "")
		p.feed = true // which must not need the lost rows to commit the reload
		d, s := p.drive(t), tt.Table("t", 1, tt.Int)
		row := tt.Append(change.NewBatch(s), change.Insert, 1)
		d.Load(s, row)
		files, _ := filepath.Glob(p.table(s) + "/*.parquet")
		d.Must(damage(files[0]))
		txn := d.Begin()
		err := txn.Write(t.Context(), row)
		if txn.Rollback(); change.ClassOf(err) != change.Reload {
			t.Fatalf("got %v, want a Reload fault", err)
		}
		d.Load(s, row)
		d.Check(s)
	}
}

func TestInfinityIsMappedAndCounted(t *testing.T) {
	date, stamp := change.Type{Kind: change.Date}, change.Type{Kind: change.TimestampTZ}
	row := func(s *change.Schema, day int32, micros int64) *change.Batch {
		b, dayCell := change.NewBatch(s), binary.LittleEndian.AppendUint32(nil, uint32(day))
		b.Columns[0].Append(dayCell)
		b.Columns[1].Append(binary.LittleEndian.AppendUint64(nil, uint64(micros)))
		b.Columns[2].Append(change.AppendElement(change.AppendNullElement(nil), dayCell))
		b.Ops = append(b.Ops, change.Insert)
		return b
	}
	d, s := newPlace(t, "").drive(t), tt.Table("t", 0, date, stamp, change.Type{Kind: change.List, Elem: &date})
	late := row(s, change.DateInfinity, change.TimestampInfinity)
	d.Load(s, late)
	d.Apply(row(s, change.DateNegInfinity, change.TimestampNegInfinity))
	d.Expect(s, "9999-12-31|9999-12-31T23:59:59.999999Z|[NULL,9999-12-31]", "0001-01-01|0001-01-01T00:00:00Z|[NULL,0001-01-01]")
	late.Ops[0] = change.Delete
	d.Apply(late)
	if c := d.Inspect(s); c.Mapped != 6 || c.Rows != 1 {
		t.Fatalf("got %+v, want 1 row and 6 mapped values", c)
	}

	txn := d.Begin()
	defer txn.Rollback()
	err := txn.Write(t.Context(), row(tt.Table("keyed", 1, date, stamp, s.Columns[2].Type), change.DateInfinity, 0))
	if change.ClassOf(err) != change.BadValue || !strings.Contains(err.Error(), "c0=infinity") {
		t.Fatalf("an infinite key gives %v", err)
	}
}

func TestNamesStayInsideTheLake(t *testing.T) {
	p := newPlace(t, "")
	d := p.drive(t)
	for _, name := range []change.Name{{Schema: "..", Table: ".."}, {Schema: "a", Table: "../../x"}, {Schema: "_tailrace", Table: tt.Pipeline}} {
		s := tt.Table("", 1, tt.Int)
		s.Name = name
		d.Load(s, tt.Append(change.NewBatch(s), change.Insert, 1))
		d.Check(s)
	}
	logs, _ := filepath.Glob(p.dir + "/*/*/_delta_log")
	if beside, _ := os.ReadDir(filepath.Dir(p.dir)); len(logs) != 3 || len(beside) != 1 {
		t.Fatalf("tables are at %q, and beside the lake is %v", logs, beside)
	}
}

func TestBadSettings(t *testing.T) {
	for want, c := range map[string]connector.Config{
		"names no folder":    {URL: "delta:"},
		`deletes cannot be`:  {URL: "delta:x", Settings: map[string]string{"deletes": "copy"}},
		`retention cannot b`: {URL: "delta:x", Settings: map[string]string{"retention": "5s"}},
	} {
		if _, err := deltalake.Kind.OpenTarget(t.Context(), c); change.ClassOf(err) != change.Usage || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v gives %v, want %q", c, err, want)
		}
	}
}

// deltalake misapplies a vector if it reads parts of its file in parallel, which it does by default.
func TestParallelScanByDeltalakeIsRight(t *testing.T) {
	for name, padding := range map[string]int{"small": 0, "large": 200} {
		t.Run(name, func(t *testing.T) {
			p := newPlace(t, "")
			d, s := p.drive(t), tt.Table("t", 1, tt.Int, tt.Text)
			rows, deletes, random := change.NewBatch(s), change.NewBatch(s), rand.NewChaCha8([32]byte{})
			noise := make([]byte, padding)
			for i := range 60_000 {
				_, _ = random.Read(noise)
				if tt.Append(rows, change.Insert, i, fmt.Sprintf("%x", noise)); i*i%101 == 5 {
					tt.Append(deletes, change.Delete, i)
				}
			}
			d.Load(s, rows)
			d.Apply(deletes)
			lab.Python(t, `import sys, deltalake, pyarrow as pa
query = deltalake.QueryBuilder().register("t", deltalake.DeltaTable(sys.argv[1]))
for sql in "select * from t", "select * from t order by c0":
    got = sorted(pa.table(query.execute(sql).read_all())["c0"].to_pylist())
    assert got == [i for i in range(60000) if i * i % 101 != 5], sql`, p.table(s))
		})
	}
}

func TestHalfDeletedLogStopsTheTable(t *testing.T) {
	p := newPlace(t, "")
	d, s := p.drive(t), tt.Table("t", 1, tt.Int)
	log := filepath.Join(p.table(s), "_delta_log")
	d.Must(os.MkdirAll(log, 0o700), os.WriteFile(log+"/_last_checkpoint", []byte(`{"version":100,"size":3}`), 0o600))
	if err := d.Commit(d.Begin(), s); change.ClassOf(err) != change.StopTable {
		t.Fatalf("got %v, want a StopTable fault", err)
	}
}

func TestCompactionNoticesALostFile(t *testing.T) {
	p := newPlace(t, "")
	d, s := p.drive(t), tt.Table("t", 0, tt.Int)
	for i := range 8 {
		if d.Apply(tt.Append(change.NewBatch(s), change.Insert, i)); i == 0 {
			files, _ := filepath.Glob(p.table(s) + "/*.parquet")
			d.Must(os.Remove(files[0]))
		}
	}
	for deadline := time.Now().Add(time.Minute); d.Inspect(s).Damage == ""; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the table is not reported as damaged")
		}
	}
}
