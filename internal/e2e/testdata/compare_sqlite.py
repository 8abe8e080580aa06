"""Prints how Delta tables differ from a SQLite file's, once they have had some time to agree.

Usage: compare_sqlite.py FILE LAKE SECONDS TABLE...
"""

import sqlite3
import sys
import time
from collections import Counter

import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder


def diff(db: sqlite3.Connection, table: str, path: str) -> str:
    if not DeltaTable.is_deltatable(path):
        return f"{table} has no copy\n"
    source = Counter(db.execute(f"SELECT * FROM {table}"))
    rows = pa.table(QueryBuilder().register("t", DeltaTable(path)).execute("SELECT * FROM t").read_all())
    copy = Counter(zip(*(column.to_pylist() for column in rows.columns), strict=True))
    sides = {"source": source - copy, "copy": copy - source}
    return "".join(f"{table}: {n.total()} only in the {side}: {n.most_common(3)}\n" for side, n in sides.items() if n)


def main(file: str, lake: str, seconds: str, *tables: str) -> None:
    db = sqlite3.connect(file, timeout=60)
    deadline = time.monotonic() + float(seconds)
    for table in tables:
        while (text := diff(db, table, f"{lake}/main/{table}")) and time.monotonic() < deadline:
            time.sleep(0.3)
        print(text, end="")


main(*sys.argv[1:])
