"""A recorder's rows in Arrow. pyarrow is slow to import, so this is imported only when needed."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import pyarrow as pa
import pyarrow.compute as pc

from resledger.projections.history.billing import Row
from resledger.projections.history.schema import HistoryTable, Kind
from resledger.schemas.errors import LedgerError

Packed = Any  # An Arrow table, whose amounts are still in the fold's fixed point.

_TYPES: Final[Mapping[Kind, Any]] = {
    "text": pa.string(),
    "texts": pa.list_(pa.string()),
    "time": pa.timestamp("us"),
    "flag": pa.bool_(),
    "count": pa.int64(),
    "amount": pa.int64(),
    "area": pa.string(),
}
_WHOLE: Final = pa.decimal128(38, 0)
_EXACT: Final = pa.decimal128(38, 6)
_WIDE_TYPES: Final = {**_TYPES, "amount": _WHOLE}  # Ten times as slow to fill.


def pack(table: HistoryTable, rows: Sequence[Row]) -> Packed:
    try:
        array = pa.array(rows, _row_type(table, _TYPES))
    except OverflowError:
        array = pa.array(rows, _row_type(table, _WIDE_TYPES))
    return pa.Table.from_struct_array(array)


def _row_type(table: HistoryTable, types: Mapping[Kind, Any]) -> Any:
    return pa.struct([(name, types[kind]) for name, kind in table.columns.items()])


def joined(table: HistoryTable, parts: Sequence[Packed]) -> Any:
    """One Arrow table of them all, with the types that files have."""
    whole = pa.concat_tables(parts, promote_options="permissive")
    for number, (name, kind) in enumerate(table.columns.items()):
        if kind in ("amount", "area"):
            fixed = whole[name].combine_chunks().cast(_WHOLE)
            # `mem` is in bytes. The rest are in millionths, so they only need their point moved.
            is_mem = pc.equal(whole["resource"], "mem")
            exact = pc.if_else(is_mem, fixed.cast(_EXACT), fixed.view(_EXACT))
            whole = whole.set_column(number, name, exact)
    return whole


def span(table: HistoryTable, rows: Any) -> tuple[int, int]:
    """The times that they touch."""
    return pc.min(rows[table.span[0]]).value, pc.max(rows[table.span[1]]).value


def write(rows: Any, path: Path) -> None:
    """A small file, for which DuckDB would take three times as long. A merge packs it tighter."""
    from pyarrow.parquet import write_table

    try:
        with pa.OSFile(os.fsencode(path), "wb") as file:
            write_table(rows, file, compression="zstd", use_dictionary=False, store_schema=False)
    except OSError as error:
        raise LedgerError(f"cannot write history: {error}") from None
    pa.default_memory_pool().release_unused()
