package delta

import (
	"encoding/json"
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/tailrace/tailrace/internal/change"
	"github.com/tailrace/tailrace/internal/lab"
	"github.com/tailrace/tailrace/internal/lake"
	"github.com/tailrace/tailrace/internal/lake/datafile"
)

const prelude = `
import json, os, sys
from pathlib import Path
import polars as pl, pyarrow as pa, pyarrow.compute as pc, pyarrow.parquet as pq
from deltalake import DeltaTable, QueryBuilder, write_deltalake
path = sys.argv[1]

def query(where: str = "true") -> pa.Table:
    return pa.table(QueryBuilder().register("t", DeltaTable(path)).execute("select * from t where " + where).read_all())

def ids(t: pa.Table) -> list[int]:
    return sorted(t["id"].to_pylist())
`

// python leaves without finalising, as deltalake's threads can abort the interpreter then.
func (w *writer) python(script string) []byte {
	w.t.Helper()
	return lab.Python(w.t, prelude+script+"\nsys.stdout.flush()\nos._exit(0)", w.folder)
}

// wantIDs reads the table with deltalake and polars, after running a script.
func (w *writer) wantIDs(script string, ids ...int64) {
	w.t.Helper()
	var got [][]int64
	check(json.Unmarshal(w.python(script+"\nprint([ids(query()), ids(pl.scan_delta(path).collect().to_arrow())])"), &got))
	equal(w.t, "ids", got, [][]int64{ids, ids})
}

func TestReadersFollowVectorsAndFeatures(t *testing.T) {
	t.Parallel()
	w := onDisk(t)
	a, b := w.file(0, 1, 2, 3), w.file(4, 5)
	w.add(a)
	equal(t, "protocol", w.now.protocol, protocol{Reader: 1, Writer: 2})
	w.checkpoint()
	w.wantIDs(`assert ids(DeltaTable(path).to_pyarrow_table()) == [0, 1, 2, 3]`, 0, 1, 2, 3)

	c := deleting(a, 1)
	c.Add, c.Delete[b.Path] = []datafile.Info{b}, deleting(b, 0).Delete[b.Path]
	w.commit(c)
	equal(t, "features", w.now.protocol.ReaderFeatures, []string{vectorFeature})
	w.commit(deleting(a, 1, 3))
	w.extend(change.Column{Name: "times", Type: change.Type{Kind: change.List, Elem: &change.Type{Kind: change.Timestamp}}})
	w.add(w.fileOf(newPath(), [][]byte{i64(6), change.AppendElement(nil, i64(1))}))
	equal(t, "features", w.now.protocol.ReaderFeatures, []string{vectorFeature, zonelessFeature})
	w.wantIDs(`assert str(query("id = 6")["times"][0][0]) == "1970-01-01 00:00:00.000001"`, 0, 2, 5, 6)

	w.checkpoint()
	for version := range w.now.version {
		check(w.delete(w.ctx, entryPath(version)))
	}
	w.wantNoForeign()
	w.wantIDs(`
import duckdb
last = max(Path(path).glob("_delta_log/*.checkpoint.parquet"))
assert duckdb.execute("select count(add), sum(add.deletionVector.cardinality), count(txn) from read_parquet(?)", [str(last)]).fetchone() == (3, 3, 1)
`, 0, 2, 5, 6)

	w.schema = &change.Schema{Columns: []change.Column{column("id", change.Int32), column("times", change.String)}}
	w.commit(lake.Commit{Remove: w.Files(), Add: []datafile.Info{w.fileOf(newPath(), [][]byte{i32(7), []byte("x")})}})
	w.wantIDs(`assert query()["times"].to_pylist() == ["x"]`, 7)
}

func TestReadersSeeOddNames(t *testing.T) {
	t.Parallel()
	names := []string{"Net €", "net €", "net €_2", "a b", "a_b", "a.b", ",;{}()=\n\t", "q\"`<", "order", "ID"}
	want := []string{"id", "Net €", "net €_2", "net €_2_2", "a b", "a_b", "a.b", ",;{}()=\n\t", "q\"`<", "order", "ID_2"}
	w := onDisk(t)
	w.add(w.file(100))
	row := [][]byte{i64(0)}
	for i, name := range names {
		w.extend(column(name, change.Int64))
		row = append(row, i64(int64(i+1)))
	}
	w.add(w.fileOf("odd %41 é+:.parquet", row))
	w.wantIDs(fmt.Sprintf(`
want = [dict(zip(%s, range(99)))]
assert query("id = 0").to_pylist() == want
assert pl.scan_delta(path).filter(pl.col("id") == 0).collect().to_dicts() == want
assert DeltaTable(path).to_pyarrow_table(filters=pc.field("id") == 0).to_pylist() == want
assert [f.metadata[%q] for f in DeltaTable(path).schema().fields if f.metadata] == ["net €", "net €_2", "ID"]
`, toJSON(want), sourceNameKey), 0, 100)
}

func TestFiltersFindEveryRow(t *testing.T) {
	t.Parallel()
	wide := change.Type{Kind: change.Decimal, Precision: 38, Scale: 8}
	decimal := func(text string) []byte { return must(change.AppendDecimal(nil, []byte(text), wide)) }
	at := func(text string) []byte { return i64(must(time.Parse(time.DateTime, text)).UnixMicro()) }
	double := func(f float64) []byte { return i64(int64(math.Float64bits(f))) }
	single := func(f float32) []byte { return i32(int32(math.Float32bits(f))) }
	times := [][]byte{at("2024-01-01 09:00:00.000700"), at("1969-12-31 23:59:59.999300"), at("9999-12-31 23:59:59.999999"), at("0001-01-01 00:00:00")}
	cases := []struct {
		change.Column
		cells [][]byte
	}{
		{column("zoned", change.TimestampTZ), times},
		{column("zoneless", change.Timestamp), times},
		{column("day", change.Date), [][]byte{i32(-719162), i32(2932896), i32(0)}},
		{change.Column{Name: "amount", Type: wide}, [][]byte{decimal("123456789012345678901234567890.00000001"), decimal("-0.00000001"), decimal("9007199254740993")}},
		{column("text", change.String), [][]byte{[]byte(strings.Repeat("é", 200)), []byte(strings.Repeat("\U0010FFFF", 40)), {}, []byte("<\"\\\u2028")}},
		{column("double", change.Float64), [][]byte{double(math.Inf(1)), double(math.Inf(-1)), double(math.MaxFloat64), double(5e-324)}},
		{column("single", change.Float32), [][]byte{single(0.1), single(0), single(math.MaxFloat32), single(-0.7)}},
		{column("long", change.Int64), [][]byte{i64(math.MaxInt64), i64(math.MinInt64), i64(1<<53 + 1)}},
		{column("short", change.Int16), [][]byte{i32(-32768)}},
		{column("flag", change.Bool), [][]byte{{0}, {1}}},
		{column("bytes", change.Bytes), [][]byte{{0xff}}},
	}
	w := onDisk(t)
	w.add(w.file(100)) // before the columns exist
	for _, c := range cases {
		w.extend(c.Column)
	}
	var files []datafile.Info
	for i := range 4 {
		row := [][]byte{i64(int64(i))}
		for _, c := range cases {
			row = append(row, append(c.cells, nil, nil, nil)[i])
		}
		files = append(files, w.fileOf(newPath(), row, [][]byte{i64(int64(10 + i))}))
	}
	w.add(files...)
	const script = `
rows = pa.concat_tables([pq.read_table(f) for f in Path(path).glob("*.parquet")], promote_options="default")
table = DeltaTable(path)
sql, arrow, lazy = QueryBuilder().register("t", table), table.to_pyarrow_dataset(), pl.scan_delta(table)
sql_types = {"day": "date", "amount": "decimal(38, 8)", "single": "real", "long": "bigint", "short": "smallint", "flag": "boolean"}
for name in rows.column_names[1:]:
    kind = rows[name].type
    for cell in rows[name].unique():
        value = cell.as_py()
        if value is None:
            where, by_arrow, by_polars = "is null", pc.field(name).is_null(), pl.col(name).is_null()
        else:
            by_arrow, by_polars = pc.field(name) == cell, pl.col(name) == value
            if pa.types.is_binary(kind):
                where = f"= X'{value.hex()}'"
            elif pa.types.is_timestamp(kind):
                zone = '"UTC"' if kind.tz else ""
                where = f"= arrow_cast({cell.value}, 'Timestamp(Microsecond, {f'Some({zone})' if zone else None})')"
            else:
                text = f"{value:f}" if pa.types.is_decimal(kind) else value
                where = f"= cast('{text}' as {sql_types.get(name, name)})"
        want = ids(rows.filter(by_arrow))
        got = [
            ids(pa.table(sql.execute(f'select id from t where "{name}" {where}').read_all())),
            ids(arrow.to_table(filter=by_arrow)),
            ids(lazy.filter(by_polars).collect().to_arrow()),
        ]
        assert want and got == [want] * 3, (name, value, want, got)
assert len(list(arrow.get_fragments(pc.field("id") == 100))) == 3, "only the files without bounds are read in vain"
`
	w.python(script)
	w.checkpoint()
	w.python(script)
}

func TestNaNIsFound(t *testing.T) {
	t.Parallel()
	w := onDisk(t, column("x", change.Float64))
	w.add(w.fileOf(newPath(), [][]byte{i64(1), i64(int64(math.Float64bits(math.NaN())))}, [][]byte{i64(2), i64(0)}))
	w.python(`
assert ids(query("x > 5")) == ids(query("isnan(x)")) == [1] and ids(query("x = 0")) == [2]
assert ids(DeltaTable(path).to_pyarrow_table(filters=pc.field("x") == 0)) == [2]
assert ids(pl.scan_delta(path).filter(pl.col("x").is_nan()).collect().to_arrow()) == [1]
`)
}

func TestBesideDeltalakeUpkeep(t *testing.T) {
	t.Parallel()
	w := onDisk(t, column("note", change.String))
	a := w.file(0, 1, 2)
	w.add(a, w.file(3))
	w.commit(deleting(a, 0))
	w.commit(deleting(a, 0, 1))
	w.python(`
t = DeltaTable(path)
t.alter.set_table_properties({"team": "sales", "delta.logRetentionDuration": "interval 7 days"}, raise_if_not_exists=False)
t.alter.set_column_metadata("note", {"comment": "kept"})
t.alter.set_table_description("orders")
t.vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False)
t.create_checkpoint()
`)
	equal(t, "changed", must(w.Refresh(w.ctx)), true)
	w.wantNoForeign()
	w = must(w.open())
	equal(t, "checkpoint read", w.now.checkpoint, w.now.version)
	w.extend(column("later", change.Timestamp))
	w.add(w.file(4))
	w.checkpoint()
	w.wantIDs(`
t = DeltaTable(path)
properties = t.metadata().configuration
assert properties["team"] == "sales" and properties["delta.logRetentionDuration"] == "interval 7 days", properties
assert t.metadata().description == "orders" and t.schema().fields[1].metadata == {"comment": "kept"}
`, 2, 3, 4)

	// This compaction removes a's path without its vector, and brings the deleted rows back.
	before := w.live(a.Path)
	w.python("DeltaTable(path).optimize.compact()\nDeltaTable(path).create_checkpoint()")
	must(w.Refresh(w.ctx))
	equal(t, "files by its checkpoint", must(w.open()).Files(), w.Files())
	removed, added, err := w.Foreign(w.ctx)
	check(err)
	if len(removed) != 2 || len(added) != 1 || added[0].Rows != 5 || w.live(a.Path) != before {
		t.Fatalf("removed %v, added %v, live %v", removed, added, w.Files())
	}
	w.commit(lake.Commit{Remove: w.Files(), Add: []datafile.Info{w.file(2, 3, 4)}})
	w.wantIDs("", 2, 3, 4)
	w.checkpoint()
	w.wantNoForeign()
	w.wantIDs(`DeltaTable(path).vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False, full=True)`, 2, 3, 4)
	must(w.Refresh(w.ctx))
	w.wantNoForeign()
}

func TestReadsOtherCheckpoints(t *testing.T) {
	t.Parallel()
	w := onDisk(t)
	a := w.file(0, 1)
	w.add(a, w.file(2), w.file(3))
	w.commit(deleting(a, 0))
	w.python(`
DeltaTable(path).create_checkpoint()
log = Path(path, "_delta_log")
whole = next(log.glob("*.checkpoint.parquet"))
rows = pq.read_table(whole)
for part, piece in (1, rows[:3]), (2, rows[3:]):
    pq.write_table(piece, log / f"{1:020}.checkpoint.{part:010}.{2:010}.parquet", compression="zstd", row_group_size=2)
whole.unlink()
(log / f"{0:020}.json").unlink()
`)
	w.wantNoForeign() // by a listing, as the hint names one file
	w.put(hintPath, `{"version":1,"size":7,"parts":2}`)
	equal(t, "files by the hint", must(w.loadByHint(w.ctx)).list(), w.Files())
	equal(t, "protocol", must(w.open()).now.protocol, w.now.protocol)
	equal(t, "metadata", toJSON(must(w.open()).now.metadata), toJSON(w.now.metadata))

	// An older writer knows no vectors and no features.
	w = onDisk(t)
	w.add(w.file(0), w.file(1))
	w.python(`
DeltaTable(path).create_checkpoint()
log = Path(path, "_delta_log")
whole = next(log.glob("*.checkpoint.parquet"))
rows = pq.read_table(whole)
newer = {"deletionVector", "readerFeatures", "writerFeatures", "tags", "description"}
older = pa.schema([(name, pa.struct([f for f in rows[name].type if f.name not in newer])) for name in ("add", "metaData", "protocol", "txn")])
pq.write_table(pa.Table.from_pylist(rows.to_pylist(maps_as_pydicts="strict"), older), whole, use_compliant_nested_type=False)
(log / f"{0:020}.json").unlink()
`)
	w.wantNoForeign()
	w = must(w.open())
	equal(t, "protocol", toJSON(w.now.protocol), `{"minReaderVersion":1,"minWriterVersion":2}`)
	w.add(w.file(2))
	w.checkpoint()
	w.wantIDs("", 0, 1, 2)
}
