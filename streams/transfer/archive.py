"""Moving a log's old records to its archive.

Each file goes through the same steps, and only the last deletes anything:

1. It is filled in memory, and decoded again to the records that it was given.
2. It is stored, and read back.
3. The log is given a note of it, which `streams/log/archive/catalog.py` explains.
4. The log is trimmed to its end.

A run always begins at the first live record, so it takes nothing on trust from one that was killed.
"""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from msgspec.structs import replace

from resledger.schemas.errors import BadInput
from resledger.schemas.times import HOUR
from resledger.streams.history.folder import history_root
from resledger.streams.log.address import Kafka
from resledger.streams.log.archive import places
from resledger.streams.log.archive.catalog import ArchiveFile, fingerprint
from resledger.streams.log.archive.log import WholeLog
from resledger.streams.log.archive.parquet import Draft
from resledger.streams.log.decode import decode
from resledger.streams.log.protocol import Record
from resledger.streams.replay.reader import Progress


@dataclass
class Archived:
    records: int = 0
    files: list[ArchiveFile] = field(default_factory=list)
    earlier: list[ArchiveFile] = field(default_factory=list)  # Where they were before this run.
    kept_from: int | None = None  # The earliest date of an event at which a partition stopped.


async def archive(
    log: WholeLog, place: str, before: int | None, check: bool, progress: Progress | None = None
) -> Archived:
    """With `check`, every earlier file is read, and not only looked for."""
    derived = history_root(log.address).resolve()
    if Path(place, _folder(log)).is_relative_to(derived):
        raise BadInput(f"{derived} is for history, and `reset` deletes it: archive somewhere else")
    starts, (_, ends) = await log.live.starts(), await log.extent()
    chains = await log.chains(range(log.partitions))
    done = Archived(earlier=[file for chain in chains.values() for file in chain])
    await _gather(log, done.earlier, await log.spare_files(starts), place, check)
    for partition in range(log.partitions):
        start = starts[partition]
        if start and partition not in chains:  # Raises the error that any reader would get.
            await anext(log.read({partition: 0}, ends))
        if before is None:
            continue
        cut, date = await _find_cut(log, partition, range(start, ends[partition]), before)
        if date is not None:
            done.kept_from = date if done.kept_from is None else min(date, done.kept_from)
        if cut == start:
            continue
        last = next((one for one in reversed(chains.get(partition, ())) if one.end <= start), None)
        async with aclosing(_drafts(log, partition, last, cut, ends[partition])) as drafts:
            async for draft, following in drafts:
                last = await _commit(log, place, partition, last, draft, following)
                done.files.append(last)
                done.records += draft.count
                if progress:
                    share = min(1, (last.end - start) / (cut - start))
                    progress((partition + share) / log.partitions)
    places.remove_drafts(place, _folder(log))
    await log.live.shrink()
    return done


async def _gather(
    log: WholeLog, files: list[ArchiveFile], spare: list[ArchiveFile], place: str, check: bool
) -> None:
    """Bring the earlier files to this place. None is deleted where it was."""
    here = [file for file in files if file.place == place]
    await asyncio.to_thread(places.check_sizes, here)
    for file in here if check else ():
        await asyncio.to_thread(places.fetch, file)
    moved = []
    spare = [f for f in spare if f.place != place and await asyncio.to_thread(places.is_whole, f)]
    for file in *files, *spare:
        if file.place != place:
            moved.append(copy := replace(file, place=place))
            if not await asyncio.to_thread(places.is_whole, copy):
                data = await asyncio.to_thread(places.fetch, file)
                await asyncio.to_thread(places.store, copy, data, log.address)
    if moved:
        await log.note(moved)


async def _find_cut(
    log: WholeLog, partition: int, live: range, before: int
) -> tuple[int, int | None]:
    """The offset up to which records may go, and the date of the event that ends them, if one does.

    Only a partition's beginning can be trimmed, so the first event that is too recent ends it. An
    invalid record has no date. It goes if it was appended in time, or if a later record goes.
    """
    # No valid event is dated over an hour after it was appended, so older ones need no decoding.
    recent = await log.live.appended_since([partition], max(0, before - HOUR) // 1000)
    cut = min(live.stop, max(live.start, recent.get(partition, live.stop)))
    async with aclosing(log.read({partition: cut}, {partition: live.stop})) as batches:
        async for batch in batches:
            for piece in batch.pieces():
                dates = {at: event.at for at, event in (await decode(piece, log, bulk=True)).events}
                for record in piece.records:
                    if (date := dates.get(record.offset)) is not None and date >= before:
                        return cut, date
                    if date is not None or record.timestamp * 1000 < before:
                        cut = record.offset + 1
    return cut, None


async def _drafts(
    log: WholeLog, partition: int, last: ArchiveFile | None, cut: int, end: int
) -> AsyncGenerator[tuple[Draft, Record], None]:
    """Each with the record that follows it. So a partition's last record always stays live."""
    draft, held = Draft(), None
    async with aclosing(
        log.read({partition: last.end if last else 0}, {partition: end})
    ) as batches:
        async for batch in batches:
            for record in batch.records:
                if held:
                    if held.offset >= cut:
                        break
                    draft.add(held)
                    if draft.is_full:
                        yield draft, record
                        draft = Draft()
                held = record
            if held and held.offset >= cut:
                break
    if held and draft.count:
        yield draft, held


async def _commit(
    log: WholeLog,
    place: str,
    partition: int,
    last: ArchiveFile | None,
    draft: Draft,
    following: Record,
) -> ArchiveFile:
    data = await asyncio.to_thread(draft.finish)
    file = ArchiveFile(
        place=place,
        folder=_folder(log),
        partition=partition,
        start=last.end if last else 0,
        end=following.offset,
        latest_ms=draft.latest_ms,
        size=len(data),
        sha256=sha256(data).hexdigest(),
        previous=last.sha256 if last else None,
        next_record=fingerprint(following),
    )
    await asyncio.to_thread(places.store, file, data, log.address)
    await log.trim(file)
    return file


def _folder(log: WholeLog) -> str:
    name = log.address.namespace if isinstance(log.address, Kafka) else log.address.path.stem
    return re.sub(r"^\.|[^\w.-]", "_", name)
