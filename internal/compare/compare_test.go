package compare

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/connector"
)

type pair struct {
	id   int64
	text string
}

func pairSchema(key ...int) *change.Schema {
	return &change.Schema{Key: key, Columns: []change.Column{
		{Name: "id", Type: change.Type{Kind: change.Int64}}, {Name: "text", Type: change.Type{Kind: change.String}},
	}}
}

// side emits rows from several goroutines, and fails if it is read more often than it allows.
func side(s *change.Schema, rows []pair, repeatable bool) Side {
	reads := 0
	return Side{Repeatable: repeatable, Read: func(emit connector.Emit) error {
		if reads++; reads > 1 && !repeatable {
			return errors.New("read twice")
		}
		var group errgroup.Group
		for chunk := range slices.Chunk(rows, 97) {
			b := change.NewBatch(s)
			for _, p := range chunk {
				b.Columns[0].Append(binary.LittleEndian.AppendUint64(nil, uint64(p.id)))
				if p.text == "NULL" {
					b.Columns[1].AppendEmpty(change.Null)
				} else {
					b.Columns[1].Append([]byte(p.text))
				}
				b.Ops = append(b.Ops, change.Insert)
			}
			group.Go(func() error { return emit(b) })
		}
		return group.Wait()
	}}
}

func pairAt(b *change.Batch, row int) pair {
	return pair{change.Int(b.Columns[0].Cell(row)), strings.Trim(b.Literal(row, 1), `"`)}
}

func diffLines(t *testing.T, s *change.Schema, want, have Side, scratch Scratch) (lines []string) {
	t.Helper()
	one := func(kind string) connector.Emit {
		return func(b *change.Batch) error {
			for row := range b.Len() {
				lines = append(lines, fmt.Sprint(kind, pairAt(b, row)))
			}
			return nil
		}
	}
	err := Diff(t.Context(), s, want, have, scratch, Report{one("missing"), one("extra"), func(a, b *change.Batch) error {
		for row := range a.Len() {
			lines = append(lines, fmt.Sprint("different", pairAt(a, row), pairAt(b, row)))
		}
		return nil
	}})
	if err != nil {
		t.Fatal(err)
	}
	slices.Sort(lines)
	return lines
}

func TestDiffFindsWhatWasPlanted(t *testing.T) {
	for seed := range uint64(60) {
		r := rand.New(rand.NewPCG(seed, 0))
		keyed, rate := seed%2 == 0, []int{3, 30, 1 << 30}[r.IntN(3)]
		s := pairSchema()
		if keyed {
			s = pairSchema(0)
		}
		var want, have []pair
		var planted []string
		for id := range r.Int64N(3000) {
			texts := []string{"", "NULL", "a", strings.Repeat("x", 1+r.IntN(200))}
			i := r.IntN(4)
			p, q, copies := pair{id, texts[i]}, pair{id, texts[(i+1)%4]}, 1
			if !keyed && r.IntN(500) == 0 {
				copies = 2000
				want, have = append(want, p), append(have, p)
			}
			kind := r.IntN(rate)
			for range copies {
				switch {
				case kind == 0:
					want, planted = append(want, p), append(planted, fmt.Sprint("missing", p))
				case kind == 1:
					have, planted = append(have, p), append(planted, fmt.Sprint("extra", p))
				case kind == 2 && keyed:
					want, have, planted = append(want, p), append(have, q), append(planted, fmt.Sprint("different", p, q))
				default:
					want, have = append(want, p), append(have, p)
				}
			}
		}
		r.Shuffle(len(have), func(i, j int) { have[i], have[j] = have[j], have[i] })
		slices.Sort(planted)
		scratch := Scratch{filepath.Join(t.TempDir(), "scratch"), []int64{16 << 10, 200 << 10, 64 << 20}[r.IntN(3)]}
		got := diffLines(t, s, side(s, want, r.IntN(2) == 0), side(s, have, r.IntN(2) == 0), scratch)
		if !slices.Equal(got, planted) {
			t.Fatalf("seed %d: %d differences found are not the %d planted", seed, len(got), len(planted))
		}
		left, err := os.ReadDir(scratch.Dir)
		if len(left) > 0 || scratch.Memory == 64<<20 && err == nil {
			t.Fatalf("seed %d: the scratch folder was used without need, or holds %v", seed, left)
		}
	}
}

func TestKeyHeldTwice(t *testing.T) {
	s := pairSchema(0)
	got := diffLines(t, s, side(s, []pair{{1, "a"}, {2, "b"}, {2, "b"}}, true), side(s, []pair{{1, "a"}, {1, "a"}, {2, "b"}}, true), Scratch{t.TempDir(), 1 << 20})
	if want := []string{"extra{1 a}", "missing{2 b}"}; !slices.Equal(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func TestFailuresAreReturned(t *testing.T) {
	s, rows, refusal := pairSchema(0), []pair{{1, "a"}}, errors.New("no")
	refuse := Report{Missing: func(*change.Batch) error { return refusal }}
	if err := Diff(t.Context(), s, side(s, rows, true), side(s, nil, true), Scratch{t.TempDir(), 1 << 20}, refuse); !errors.Is(err, refusal) {
		t.Errorf("a failing report gave %v", err)
	}
	if err := Diff(t.Context(), s, side(s, rows, false), side(s, rows, true), Scratch{Dir: os.DevNull}, refuse); err == nil || !strings.Contains(err.Error(), os.DevNull) {
		t.Errorf("an unusable folder gave %v", err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := Diff(ctx, s, side(s, rows, true), side(s, nil, true), Scratch{t.TempDir(), 1 << 20}, refuse); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled call gave %v", err)
	}
}

// BenchmarkDiff compares two sets of 3 million rows and 375 MB, of which one in a hundred differs.
func BenchmarkDiff(b *testing.B) {
	const rows, perBatch = 3_000_000, 4000
	s := pairSchema(0)
	for range 9 {
		s.Columns = append(s.Columns, s.Columns[1])
	}
	generate := func(changed string) Side {
		return Side{Read: func(emit connector.Emit) error {
			batch := change.NewBatch(s)
			for row := range perBatch {
				batch.Ops = append(batch.Ops, change.Insert)
				batch.Columns[0].AppendEmpty(change.Present)
				for c := 1; c < len(s.Columns); c++ {
					batch.Columns[c].Append([]byte("twelve bytes"))
				}
				if row%100 == 0 {
					copy(batch.Columns[1].Cell(row), changed)
				}
			}
			var err error
			for first := 0; first < rows && err == nil; first += perBatch {
				for row := range perBatch {
					binary.LittleEndian.PutUint64(batch.Columns[0].Cell(row), uint64(first+row))
				}
				err = emit(batch)
			}
			return err
		}}
	}
	for b.Loop() {
		found := 0
		count := Report{Different: func(want, _ *change.Batch) error { found += want.Len(); return nil }}
		if err := Diff(b.Context(), s, generate("a"), generate("b"), Scratch{b.TempDir(), 64 << 20}, count); err != nil || found != rows/100 {
			b.Fatal(found, err)
		}
	}
}
