"""The contents of an archive file: a row for each record, exactly as the log held it."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Final, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from resledger.schemas.errors import LedgerError
from resledger.streams.log.archive.catalog import as_bytes
from resledger.streams.log.protocol import Record

_FILE_BYTES: Final = 16 << 20  # Before compression. A file is held in memory, to be checked whole.
_GROUP_BYTES: Final = 4 << 20  # Smaller row groups compress worse.
_BATCH_RECORDS: Final = 2000
_HEADER: Final = pa.struct([("key", pa.string()), ("value", pa.binary())])
_SCHEMA: Final = pa.schema(
    [
        ("offset", pa.int64()),
        ("appended_ms", pa.int64()),
        ("key", pa.binary()),
        ("value", pa.binary()),
        ("headers", pa.list_(_HEADER)),
    ]
)


class _Record(NamedTuple):
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Sequence[tuple[str, bytes | None]]


class Draft:
    """A file that is being filled, in memory."""

    def __init__(self) -> None:
        self.count = self.latest_ms = 0
        self._size = self._written = 0
        self._group: list[Record] = []
        self._digest = hashlib.sha256()
        self._buffer = pa.BufferOutputStream()
        self._writer = pq.ParquetWriter(
            self._buffer,
            _SCHEMA,
            compression="zstd",
            compression_level=9,
            use_dictionary=["key"],
            column_encoding={
                "offset": "DELTA_BINARY_PACKED",
                "appended_ms": "DELTA_BINARY_PACKED",
                "value": "DELTA_LENGTH_BYTE_ARRAY",
            },
            data_page_size=_GROUP_BYTES,
            max_rows_per_page=_GROUP_BYTES,
            write_statistics=["offset", "appended_ms"],
            store_schema=False,
        )

    @property
    def is_full(self) -> bool:
        return self._size >= _FILE_BYTES

    def add(self, record: Record) -> None:
        whole = as_bytes(record)
        self._digest.update(whole)
        self._group.append(record)
        self._size += len(whole)
        self.count += 1
        if self._size - self._written >= _GROUP_BYTES:
            self._write_group()

    def finish(self) -> bytes:
        """The file, once it has been decoded again to the records that were added."""
        if self._group:
            self._write_group()
        self._writer.close()
        data: bytes = self._buffer.getvalue().to_pybytes()
        digest = hashlib.sha256()
        for records in read(data):
            digest.update(b"".join(map(as_bytes, records)))
        if digest.digest() != self._digest.digest():
            raise LedgerError("an archive file does not decode to its records, so they are kept")
        return data

    def _write_group(self) -> None:
        group, self._group, self._written = self._group, [], self._size
        columns = [
            [record.offset for record in group],
            times := [record.timestamp for record in group],
            [record.key for record in group],
            [record.value for record in group],
            [getattr(record, "headers", None) or None for record in group],
        ]
        self.latest_ms = max(self.latest_ms, *times)
        self._writer.write_table(pa.table(columns, schema=_SCHEMA))


def read(data: bytes, start: int = 0) -> Iterator[Sequence[Record]]:
    """Batches of a file's records. The first may begin before `start`."""
    file = pq.ParquetFile(pa.BufferReader(data))
    for number in range(file.num_row_groups):
        if file.metadata.row_group(number).column(0).statistics.max < start:
            continue
        for batch in file.read_row_group(number, use_threads=False).to_batches(_BATCH_RECORDS):
            *columns, headers = batch.columns
            if columns[0][-1].as_py() < start:
                continue
            pairs = (
                repeat(())
                if headers.null_count == len(headers)
                else ([tuple(one.values()) for one in some or ()] for some in headers.to_pylist())
            )
            yield list(map(_Record, *(column.to_pylist() for column in columns), pairs))
