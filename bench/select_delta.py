"""Writes the result of a query on a Delta table to a new one, and prints how many rows the first has.

DIR SQL NEW_DIR
"""

import sys

import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder, write_deltalake


def main(path: str, sql: str, new_path: str) -> None:
    builder = QueryBuilder().register("t", DeltaTable(path))
    # deltalake 1.5 applies deletion vectors wrongly if a scan is parallel or skips part of a file.
    for setting in "target_partitions = 1", "parquet.enable_page_index = false", "parquet.pruning = false":
        builder.execute(f"SET datafusion.execution.{setting}").read_all()
    print(pa.table(builder.execute("SELECT id FROM t").read_all()).num_rows)
    write_deltalake(new_path, pa.table(builder.execute(sql).read_all()))


main(*sys.argv[1:])
