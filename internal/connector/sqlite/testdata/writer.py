"""Run statements on a database, as an application with its own SQLite would.

Usage: writer.py FILE REFUSALS STATEMENT...
REFUSALS is a pattern for the errors that are expected.
"""

import re
import sqlite3
import sys


def main(path: str, refusals: str, *statements: str) -> None:
    db = sqlite3.connect(path, isolation_level=None)
    db.executescript("PRAGMA trusted_schema = off; PRAGMA foreign_keys = on; PRAGMA synchronous = off")
    for sql in statements:
        try:
            db.execute(sql)
        except sqlite3.Error as error:
            if not re.search(refusals, str(error)):
                sys.exit(f"SQLite {sqlite3.sqlite_version}: {sql}: {error}")
    db.close()


main(*sys.argv[1:])
