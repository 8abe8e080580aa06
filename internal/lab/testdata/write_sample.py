"""Writes the Delta table that mirrors the sample in delta_test.go, without the product."""

import sys
from decimal import Decimal

import pyarrow as pa
from deltalake import write_deltalake

DAY = 86_400_000_000
LAST_DAY, FIRST_DAY = 2_932_896, -719_162
IDES_OF_MARCH, YEAR_12026 = -735_160, 3_672_879

table = pa.table(
    {
        "id": pa.array([1, 2, 3, 9007199254740993, None], pa.int64()),
        "flag": [True, False, None, None, None],
        "f4": pa.array([0.1, float("nan"), None, None, None], pa.float32()),
        "f8": [0.0, float("-inf"), 5e-324, float("nan"), None],
        "amount": pa.array([Decimal("0.5"), Decimal("-" + "9" * 35 + ".999"), 0, None, None], pa.decimal128(38, 3)),
        "day": pa.array([LAST_DAY, FIRST_DAY, IDES_OF_MARCH, YEAR_12026, None], pa.date32()),
        "at": pa.array([(LAST_DAY + 1) * DAY - 1, FIRST_DAY * DAY, -1, None, None], pa.timestamp("us", "UTC")),
        "wall": pa.array([IDES_OF_MARCH * DAY, YEAR_12026 * DAY + 1, None, None, None], pa.timestamp("us")),
        "bytes": [b"\x00\xff", b"", None, None, None],
        "note": ["é\t\n\r\\\b\f\v\"'", "", "\\N", None, None],
        "span": ["1 day 02:00:00", None, None, None, None],
        "ints": pa.array([[1, None, 3], [], [1, 2], None, None], pa.list_(pa.int32())),
        "codes": [["a ", None, '",'], ["\n\\"], None, None, None],
        "days": pa.array([[LAST_DAY, 0], None, None, None, None], pa.list_(pa.date32())),
        "floats": [[-0.0, 1.5], None, None, None, None],
        "owner": ["public.sample", None, None, None, None],
    }
)
# Statistics are off because deltalake cannot write them for such years.
write_deltalake(sys.argv[1], table, configuration={"delta.dataSkippingNumIndexedCols": "0"})
write_deltalake(sys.argv[1], table.slice(4), mode="append")
