"""Loads a PostgreSQL table into Delta Lake with ADBC and deltalake, and prints the seconds taken.

    adbc_load.py URL TABLE DIR

The C driver is called through ctypes, because conda-forge has its Python wrapper
and this deltalake for different versions of Python.
"""

import ctypes
import sys
import time

import pyarrow as pa
from deltalake import write_deltalake

driver = ctypes.CDLL(f"{sys.prefix}/lib/libadbc_driver_postgresql.so")


def struct() -> ctypes.Array[ctypes.c_void_p]:
    """Returns zeroed room for any of ADBC's handles, its error or an Arrow stream."""
    return (ctypes.c_void_p * 8)()


def call(name: str, *args: object) -> None:
    error = struct()
    if status := driver[name](*args, error) & 0xFF:
        sys.exit(f"{name}: status {status}: {ctypes.c_char_p(error[0]).value!r}")


def main(url: str, table: str, path: str) -> None:
    start = time.perf_counter()
    database, connection, statement, stream = struct(), struct(), struct(), struct()
    call("AdbcDatabaseNew", database)
    call("AdbcDatabaseSetOption", database, b"uri", url.encode())
    call("AdbcDatabaseInit", database)
    call("AdbcConnectionNew", connection)
    call("AdbcConnectionInit", connection, database)
    call("AdbcStatementNew", connection, statement)
    call("AdbcStatementSetSqlQuery", statement, f"SELECT * FROM {table}".encode())
    call("AdbcStatementExecuteQuery", statement, stream, None)
    write_deltalake(path, pa.RecordBatchReader._import_from_c(ctypes.addressof(stream)))
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
