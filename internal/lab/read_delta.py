"""Reads Delta tables with deltalake's default settings, to list rows or compare them with PostgreSQL's.

    rows DIR SQL
    diff PSQL URL SECONDS [RELATION DIR]...

For a comparison, each side renders every row as a line of COPY's text format, in
forms that lose nothing and need no calendar: a date as days since 1970, a
timestamp as microseconds, a decimal without its point and a float as its bits.
"""

import csv
import io
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import duckdb
import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder

SETTINGS = """SET DateStyle = ISO; SET TimeZone = UTC; SET IntervalStyle = postgres;
    SET extra_float_digits = 3; SET bytea_output = hex; SET client_encoding = UTF8;
    SET standard_conforming_strings = on; SET row_security = off; SET lc_monetary = 'C'"""
# This runs once the relation's name is resolved, and makes a regclass print its schema.
PIN_SEARCH_PATH = "(SELECT set_config('search_path', 'pg_catalog', false)) IS NOT NULL"
ESCAPES = {"\\": "\\", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t", "\v": "v"}
SHOWN = 5


def query_delta(path: str, sql: str) -> pa.RecordBatchReader:
    # A table in an object store comes as the arguments of DeltaTable, in JSON.
    table = DeltaTable(**json.loads(path)) if path.startswith("{") else DeltaTable(path)
    return pa.RecordBatchReader.from_stream(QueryBuilder().register("t", table).execute(sql))


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def without_calendar(kind: pa.DataType) -> pa.DataType:
    if is_list(kind):
        return pa.list_(without_calendar(kind.value_type))
    if pa.types.is_timestamp(kind):
        return pa.int64()
    return pa.int32() if pa.types.is_date(kind) else kind


def renderings(kind: pa.DataType, x: str) -> tuple[str, str]:
    """Returns SQL for PostgreSQL and for DuckDB that give equal text just for equal values."""
    if is_text(kind):
        return x, x
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return f"{x}::text", f"{x}::text"
    if pa.types.is_floating(kind):
        return (
            f"CASE WHEN {x} = 'NaN' THEN 'NaN' ELSE encode(float8send({x}), 'hex') END",
            f"CASE WHEN isnan({x}) THEN 'NaN' ELSE lower(hex({x}::double::bit::blob)) END",
        )
    if pa.types.is_decimal(kind):
        return f"trim_scale({x}::numeric * 1e{kind.scale})", f"replace({x}::text, '.', '')::hugeint::text"
    if pa.types.is_date(kind):
        return f"{finite(x, '9999-12-31')} - date '1970-01-01'", f"{x}::text"
    if pa.types.is_timestamp(kind):
        return f"round(extract(epoch FROM {finite(x, '9999-12-31 23:59:59.999999')}) * 1000000)", f"{x}::text"
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return f"encode({x}, 'hex')", f"lower(hex({x}))"
    if is_list(kind):
        return list_renderings(kind.value_type, x)
    raise TypeError(f"cannot compare a column of type {kind}")


def finite(x: str, last: str) -> str:
    return f"CASE {x} WHEN 'infinity' THEN '{last}' WHEN '-infinity' THEN '0001-01-01' ELSE {x} END"


def list_renderings(element: pa.DataType, x: str) -> tuple[str, str]:
    """Renders the bounds too, so that a flattened or renumbered array differs."""
    # format() gives the type's own text, which a cast does not for char(n) or inet;
    # and IS NULL would be true of a composite whose fields are NULL.
    pg = f"format('%s', {renderings(element, f'{x}[i]')[0]})"
    pg = f"CASE num_nulls({x}[i]) WHEN 1 THEN 'NULL' ELSE {quoted(pg)} END"
    pg = f"(SELECT string_agg({pg}, ',' ORDER BY i) FROM generate_subscripts({x}, 1) i)"
    duck = f"coalesce({quoted(renderings(element, 'e')[1])}, 'NULL')"
    duck = f"array_to_string([{duck} FOR e IN {x}], ',')"
    return (
        f"CASE cardinality({x}) WHEN 0 THEN '[]' ELSE array_dims({x}) || {pg} END",
        f"CASE len({x}) WHEN 0 THEN '[]' ELSE '[1:' || len({x}) || ']' || {duck} END",
    )


def quoted(text: str) -> str:
    return f"""'"' || replace({text}, '"', '""') || '"'"""


def copy_field(kind: pa.DataType, text: str) -> str:
    if is_text(kind) or is_list(kind):
        for char, letter in ESCAPES.items():
            text = f"replace({text}, chr({ord(char)}), '\\{letter}')"
    return f"coalesce({text}, '\\N')"


def copy_lines(command: list[str]) -> Iterator[pa.RecordBatch]:
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=1 << 20) as psql:
        assert psql.stdout
        while lines := psql.stdout.readlines(1 << 22):
            yield pa.record_batch({"line": pa.array(lines, pa.large_string())})
    if psql.returncode:
        raise subprocess.CalledProcessError(psql.returncode, "psql")


def diff(db: duckdb.DuckDBPyConnection, psql: str, url: str, relation: str, path: str) -> Iterator[str]:
    if not path.startswith("{") and not DeltaTable.is_deltatable(path):
        yield "there is no Delta table"
        return
    command = [psql, "-Xq", "-v", "ON_ERROR_STOP=1", "-d", url, "-c", SETTINGS, "-c"]
    header = subprocess.check_output([*command, f"COPY (SELECT * FROM {relation} LIMIT 0) TO STDOUT CSV HEADER"])
    names = next(csv.reader(io.StringIO(header.decode())))
    delta = query_delta(path, "SELECT * FROM t")
    if len(names) != len(delta.schema):
        yield f"the source has the columns {names}, and the Delta table {delta.schema.names}"
        return

    kinds = {f"c{i}": kind for i, kind in enumerate(delta.schema.types)}
    plain = pa.schema({name: without_calendar(kind) for name, kind in kinds.items()})
    batches = (batch.rename_columns(plain.names).cast(plain) for batch in delta)
    db.register("delta", pa.RecordBatchReader.from_batches(plain, batches))

    pg, duck = zip(*(renderings(kind, name) for name, kind in kinds.items()), strict=True)
    copy = f"""COPY (SELECT {", ".join(pg)} FROM (SELECT * FROM {relation}) s ({", ".join(kinds)})
        WHERE {PIN_SEARCH_PATH}) TO STDOUT"""
    lines = copy_lines([*command, copy])
    db.register("source", pa.RecordBatchReader.from_batches(pa.schema({"line": pa.large_string()}), lines))

    fields = ", ".join(map(copy_field, kinds.values(), duck))
    db.execute(f"""CREATE OR REPLACE TABLE differences AS SELECT line, sum(n) AS n FROM (
        SELECT line, 1 AS n FROM source UNION ALL SELECT concat_ws(chr(9), {fields}) || chr(10), -1 FROM delta
    ) GROUP BY line HAVING sum(n) <> 0""")
    for side, sign in ("the source", 1), ("the Delta table", -1):
        rows = db.sql(f"""SELECT line, abs(n), sum(abs(n)) OVER () FROM differences
            WHERE sign(n) = {sign} ORDER BY line LIMIT {SHOWN}""").fetchall()
        if rows:
            yield f"rows only in {side}: {rows[0][2]}"
        for line, count, _ in rows:
            cells = zip(names, line[:-1].split("\t"), strict=True)
            yield "  ".join([f"  {count}x", *(f"{name}={cell:.200}" for name, cell in cells)])


def diff_all(db: duckdb.DuckDBPyConnection, psql: str, url: str, seconds: str, *pairs: str) -> None:
    deadline = time.monotonic() + float(seconds)
    for relation, path in zip(pairs[::2], pairs[1::2], strict=True):
        while (lines := list(diff(db, psql, url, relation, path))) and time.monotonic() < deadline:
            time.sleep(0.3)
        if lines:
            print(f"{path} differs from {relation}:", *lines, sep="\n")


def list_rows(db: duckdb.DuckDBPyConnection, path: str, sql: str) -> None:
    db.register("result", query_delta(path, sql).read_all())
    db.execute("SET TimeZone = 'UTC'")
    rows = db.sql("SELECT coalesce(COLUMNS(*)::text, 'NULL') FROM result").fetchall()
    json.dump(["|".join(row) for row in rows], sys.stdout)


def main(action: str, *args: str) -> None:
    with tempfile.TemporaryDirectory() as spill:
        limits = {"memory_limit": "4GB", "temp_directory": spill}
        with duckdb.connect(config={"autoinstall_known_extensions": False, **limits}) as db:
            db.execute("SET enable_progress_bar = false")
            if action == "diff":
                diff_all(db, *args)
            else:
                list_rows(db, *args)


if __name__ == "__main__":
    main(*sys.argv[1:])
