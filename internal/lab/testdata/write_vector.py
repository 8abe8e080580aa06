"""Writes the ids 0 to 65535 in one file, whose deletion vector marks every 17th."""

import json
import struct
import sys
import zlib
from pathlib import Path

import pyarrow as pa
from deltalake import write_deltalake

root = Path(sys.argv[1])
write_deltalake(root, pa.table({"id": range(65536)}), configuration={"delta.enableDeletionVectors": "true"})

# Delta's magic number, then one 32-bit roaring bitmap with one array container.
rows = range(0, 65536, 17)
bitmap = struct.pack(f"<IQI IIHHI {len(rows)}H", 1681511377, 1, 0, 12346, 1, 0, len(rows) - 1, 16, *rows)
vector = root / "vector.bin"
vector.write_bytes(struct.pack(">BI", 1, len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap)))

entry = root / "_delta_log" / f"{0:020}.json"
actions = [json.loads(line) for line in entry.read_text().splitlines()]
next(action["add"] for action in actions if "add" in action)["deletionVector"] = {
    "storageType": "p",
    "pathOrInlineDv": vector.as_uri(),
    "offset": 1,
    "sizeInBytes": len(bitmap),
    "cardinality": len(rows),
}
entry.write_text("\n".join(map(json.dumps, actions)))
