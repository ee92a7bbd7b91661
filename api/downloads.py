"""An answer as a CSV file."""

import asyncio
import io
from collections.abc import Iterable, Sequence
from typing import Any

from aiohttp import web

from resledger.schemas.csv_form import write_csv


async def csv_response(name: str, rows: Iterable[Any], columns: Sequence[str]) -> web.Response:
    def write() -> bytes:
        text = io.StringIO()
        write_csv(text, columns, ([getattr(row, column) for column in columns] for row in rows))
        return text.getvalue().encode()

    return web.Response(
        body=await asyncio.to_thread(write),
        content_type="text/csv",
        charset="utf-8",
        headers={"Content-Disposition": f'attachment; filename="{name}.csv"'},
    )
