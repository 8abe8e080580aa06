package datafile_test

import (
	"bytes"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/tailrace/tailrace/internal/change"
	tt "github.com/tailrace/tailrace/internal/connector/targettest"
	"github.com/tailrace/tailrace/internal/lab"
	"github.com/tailrace/tailrace/internal/lake/datafile"
)

func TestMain(m *testing.M) { os.Exit(lab.Main(m)) }

func fields(s *change.Schema) (out []datafile.Field) {
	for _, c := range s.Columns {
		out = append(out, datafile.Field{Name: c.Name})
	}
	return out
}

// write returns a file of b in uneven batches.
func write(t testing.TB, b *change.Batch) ([]byte, datafile.Info) {
	var file bytes.Buffer
	w, part := datafile.NewWriter(b.Schema, fields(b.Schema)), new(change.Batch)
	for i, n := 0, 1; i < b.Len(); i, n = i+n, n*3%1000+1 {
		part.Reshape(b.Schema)
		part.AppendRange(b, i, min(i+n, b.Len()))
		w.Write(part)
	}
	info, err := w.Finish(&file)
	if err != nil || info.Size != int64(file.Len()) || info.Rows != int64(b.Len()) {
		t.Fatalf("Close: %+v, %v", info, err)
	}
	return file.Bytes(), info
}

func expectRows(t *testing.T, file []byte, want *change.Batch) {
	t.Helper()
	s := want.Schema
	r, err := datafile.Open(bytes.NewReader(file), int64(len(file)), s, fields(s), 4096)
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	got := change.NewBatch(s)
	if err := r.Scan(s.All(), func(_ int64, b *change.Batch) error { got.AppendRange(b, 0, b.Len()); return nil }); err != nil || got.Len() != want.Len() {
		t.Fatalf("scanned %d of %d rows: %v", got.Len(), want.Len(), err)
	}
	for row := range want.Len() {
		if !bytes.Equal(got.AppendIdentity(nil, row, s.All()), want.AppendIdentity(nil, row, s.All())) {
			for c := range s.Columns {
				if got.Literal(row, c) != want.Literal(row, c) {
					t.Errorf("row %d, %s: got %s, want %s", row, s.Columns[c].Type, got.Literal(row, c), want.Literal(row, c))
				}
			}
			t.FailNow()
		}
	}
	random := rand.New(rand.NewPCG(5, 5))
	for range 200 {
		got.Reshape(s)
		row := random.IntN(want.Len())
		for c := range s.Columns {
			if err := r.AppendCell(&got.Columns[c], int64(row), c); err != nil || got.Literal(0, c) != want.Literal(row, c) {
				t.Fatalf("cell %d of %s differs, or %v", row, s.Columns[c].Type, err)
			}
		}
	}
}

func TestRoundTrip(t *testing.T) {
	b := tt.RandomRows(rand.New(rand.NewPCG(1, 1)), tt.Table("t", 1, tt.EveryType()...), 0, 12_000)
	file, _ := write(t, b)
	expectRows(t, file, b)
}

// Other libraries read our file and write it their own ways, and the rows come back the same.
func TestThroughOtherLibraries(t *testing.T) {
	b := tt.RandomRows(rand.New(rand.NewPCG(2, 2)), tt.Table("t", 1, tt.EveryType()...), 0, 3000)
	file, _ := write(t, b)
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "ours"), file, 0o600); err != nil {
		t.Fatal(err)
	}
	lab.Python(t, `
import os, sys, duckdb, polars, pyarrow.compute as pc, pyarrow.parquet as pq
os.chdir(sys.argv[1])
f = pq.ParquetFile("ours", page_checksum_verification=True)
for g in range(f.num_row_groups):
    for i, column in enumerate(f.read_row_group(g).columns):
        stats = f.metadata.row_group(g).column(i).statistics
        if column.type.num_fields == 0:
            assert stats.null_count == column.null_count, column.type
            if stats.has_min_max:
                assert stats.min <= pc.min(column).as_py() and stats.max >= pc.max(column).as_py(), column.type
table = f.read()
pq.write_table(table, "arrow", row_group_size=700, compression="zstd", data_page_version="2.0")
pq.write_table(table, "spark", use_deprecated_int96_timestamps=True, store_decimal_as_integer=True)
polars.read_parquet("ours").write_parquet("polars")
duckdb.sql("copy (from read_parquet('ours')) to 'duckdb' (format parquet)")
`, dir)
	for _, name := range []string{"arrow", "spark", "polars", "duckdb"} {
		t.Run(name, func(t *testing.T) {
			theirs, err := os.ReadFile(filepath.Join(dir, name))
			if err != nil {
				t.Fatal(err)
			}
			expectRows(t, theirs, b)
		})
	}
}

func FuzzTextBounds(f *testing.F) {
	f.Add("", "a", "a\x00")
	f.Add(strings.Repeat("é", 40), strings.Repeat("é", 41), "x"+strings.Repeat("𝄞", 20))
	f.Add(strings.Repeat("\U0010FFFF", 17), "z"+strings.Repeat("\uD7FF", 30), strings.Repeat("\x7f", 65))
	f.Fuzz(func(t *testing.T, x, y, z string) {
		if !utf8.ValidString(x) || !utf8.ValidString(y) || !utf8.ValidString(z) {
			return
		}
		b := change.NewBatch(tt.Table("t", 0, tt.Text))
		for _, text := range []any{x, nil, y, z} {
			tt.Append(b, change.Insert, text)
		}
		_, info := write(t, b)
		s := info.Columns[0]
		if s.Nulls != 1 || s.Min == nil || string(s.Min) > min(x, y, z) || s.Max != nil && string(s.Max) < max(x, y, z) ||
			!utf8.Valid(s.Min) || !utf8.Valid(s.Max) || len(s.Max) > 66 {
			t.Fatalf("%q, %q and %q have the bounds %q and %q", x, y, z, s.Min, s.Max)
		}
	})
}

func TestNaNLeavesNoBounds(t *testing.T) {
	b := change.NewBatch(tt.Table("t", 0, change.Type{Kind: change.Float64}))
	for _, f := range []float64{1, math.NaN(), 2} {
		b.Columns[0].Append(binary.LittleEndian.AppendUint64(nil, math.Float64bits(f)))
		b.Ops = append(b.Ops, change.Insert)
	}
	file, info := write(t, b)
	if s := info.Columns[0]; s.Min != nil || s.Max != nil {
		t.Fatalf("got %+v", s)
	}
	expectRows(t, file, b)
}
