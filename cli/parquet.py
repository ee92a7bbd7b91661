"""Any query's rows as Parquet on standard output, beside the formats of `output`."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from types import UnionType
from typing import Any, Final, Literal, Union, get_args, get_origin

import click
import msgspec

from resledger.cli.output import print_rows

_PLACES: Final = 12  # Of resource-seconds: a millionth for a microsecond.


def _checked(context: click.Context, option: click.Parameter, form: str) -> str:
    if form == "parquet" and sys.stdout.isatty():
        raise click.BadParameter("Parquet is not text: add > FILE.parquet")
    return form


format_option: Final = click.option(
    "--format",
    "form",
    type=click.Choice(["table", "json", "csv", "parquet"], case_sensitive=False),
    default="table",
    show_default=True,
    envvar="RESLEDGER_FORMAT",
    show_envvar=True,
    callback=_checked,
)


def show_rows(
    rows: Sequence[Any], kind: type, form: str, columns: Iterable[str] | None = None
) -> None:
    """Rows of one type, in any format. The columns are all the type's, unless given."""
    types = {field.name: field.type for field in msgspec.structs.fields(kind)}
    names = list(types if columns is None else columns)
    if form == "parquet":
        print_parquet({name: (types[name], [getattr(row, name) for row in rows]) for name in names})
    else:
        print_rows(rows, names, form)


def print_parquet(columns: Mapping[str, tuple[Any, list[Any]]]) -> None:
    """Each column's annotation and values. Amounts get a column for each resource, as in CSV."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    arrays = {}
    for name, (annotation, values) in columns.items():
        kind = _arrow_type(annotation)
        if pa.types.is_map(kind) and not pa.types.is_list(kind.item_type):
            for resource in sorted({resource for cell in values for resource in cell or ()}):
                parts = [None if cell is None else cell.get(resource, 0) for cell in values]
                arrays[f"{name}.{resource}"] = _array(parts, kind.item_type)
        else:
            plain = msgspec.to_builtins(values, builtin_types=[datetime, Decimal, bytes])
            arrays[name] = _array(plain, kind)
    pq.write_table(pa.table(arrays), sys.stdout.buffer, compression="zstd")


def _array(values: list[Any], kind: Any) -> Any:
    import pyarrow as pa

    try:
        return pa.array(values, kind)
    except (OverflowError, pa.ArrowInvalid):
        return pa.array(values, pa.decimal256(76, _PLACES))


def _arrow_type(annotation: Any) -> Any:
    import pyarrow as pa

    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return _arrow_type(Decimal if Decimal in parts else parts[0])
    if origin is tuple:
        return pa.list_(_arrow_type(parts[0]))
    if origin is not None and origin is not Literal:
        return pa.map_(pa.string(), _arrow_type(parts[1]))
    if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
        fields = msgspec.structs.fields(annotation)
        return pa.struct([(field.name, _arrow_type(field.type)) for field in fields])
    scalars = {
        bool: pa.bool_(),
        int: pa.int64(),
        float: pa.float64(),
        bytes: pa.binary(),
        Decimal: pa.decimal128(38, _PLACES),
        datetime: pa.timestamp("us", "UTC"),
    }
    return scalars.get(annotation, pa.string())
