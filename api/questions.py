"""The routes of the questions about a period."""

import asyncio
from typing import Any, Final

from aiohttp import web
from msgspec.structs import asdict, replace

from resledger.api import parameters
from resledger.api.downloads import csv_response
from resledger.api.history import HISTORY_PATH, HistoryGatherer
from resledger.api.models import (
    DEFAULT_LIMIT,
    Answer,
    AuditAnswer,
    Explained,
    FaultSummary,
)
from resledger.api.past import Replays
from resledger.api.question_parameters import for_explaining, for_question, read_asked
from resledger.projections.drift import sentences
from resledger.projections.drift.faults import Fault, group
from resledger.projections.drift.verdict import conclude
from resledger.projections.history.audit import AUDIT
from resledger.projections.history.catalog import QUESTIONS
from resledger.projections.history.columns import columns_of
from resledger.projections.history.question import Asked
from resledger.projections.tables.sorting import sort_rows
from resledger.schemas.errors import BadInput
from resledger.schemas.json_form import to_json
from resledger.schemas.position import Position
from resledger.schemas.rows import encode_json
from resledger.schemas.times import as_datetime, spelling
from resledger.streams.replay.replay import WHOLE_LOG
from resledger.streams.replay.reproducer import reproduce
from resledger.streams.replay.timeline import Focus, job_with_alias, read_timeline

HISTORY: Final = web.AppKey("history", HistoryGatherer)
REPLAYS: Final = web.AppKey("replays", Replays)
PARTITIONS: Final = web.AppKey("partitions", int)
_MOST_ENTRIES: Final = 5000  # Of a timeline.


def routes() -> list[web.RouteDef]:
    listings = "|".join(name for name, question in QUESTIONS.items() if question.answer)
    return [
        web.get(f"/v1/{{question:{listings}}}", _rows),
        web.get("/v1/audit", _audit),
        web.get("/v1/{form:explain|export}", _explain),
        web.post(HISTORY_PATH, _peer),
    ]


def json_response(answer: object) -> web.Response:
    return web.Response(body=encode_json(answer), content_type="application/json")


async def _rows(request: web.Request) -> web.Response:
    question = QUESTIONS[request.match_info["question"]]
    given = parameters.read(for_question(question, request.app[PARTITIONS]), request.query)
    asked, at_least = read_asked(question, given), given.get("min_position", Position())
    rows, position, rejected = await request.app[HISTORY].ask(question, asked, at_least)
    if "sort" in given:
        rows = await asyncio.to_thread(sort_rows, rows, given["sort"])
    if given.get("format") == "csv":
        return await csv_response(question.name, rows, columns_of(question, asked))
    start = given.get("cursor") or 0
    end = start + given.get("limit", DEFAULT_LIMIT)
    cursor = f"~{end}" if end < len(rows) else None
    return json_response(Answer(rows[start:end], cursor, str(position), len(rows), rejected))


async def _audit(request: web.Request) -> web.Response:
    given = parameters.read(for_question(AUDIT, request.app[PARTITIONS]), request.query)
    asked, at_least = read_asked(AUDIT, given), given.get("min_position", Position())
    (tally, rejected), position, _ = await request.app[HISTORY].ask(AUDIT, asked, at_least)

    def describe() -> web.Response:
        audit = conclude(tally, rejected)
        places = {id(one): place for place, one in enumerate(audit.episodes)}
        return json_response(
            AuditAnswer(
                **asdict(audit),
                faults=[_summary(one, places) for one in group(audit.episodes)],
                caveats=list(sentences.caveats(audit)),
                short_of_evidence=sorted(tally.short_of_evidence),
                position=str(position),
            )
        )

    return await asyncio.to_thread(describe)


def _summary(fault: Fault, places: dict[int, int]) -> FaultSummary:
    episodes = [places[id(one)] for one in fault.episodes]
    sentence = sentences.sentence(fault, spelling(sentences.moments([fault])))
    span = fault.first_seen, fault.resolved_at
    return FaultSummary(fault.workers, episodes, *span, fault.shared.cause, sentence)


async def _explain(request: web.Request) -> web.Response:
    given = parameters.read(for_explaining(request.app[PARTITIONS]), request.query)
    if not (worker := given.get("worker")):
        raise BadInput("name the worker")
    is_export = request.match_info["form"] == "export"
    focus = Focus(worker, None, given.get("job"), given.get("around"), given.get("context", 5))
    focus = focus._replace(most=None if is_export else _MOST_ENTRIES, to_export=is_export)
    async with request.app[REPLAYS].source() as source:
        if focus.job:
            focus = focus._replace(job=await job_with_alias(source, WHOLE_LOG, worker, focus.job))
        focus, fault = await _on_episode(request, focus, given)
        timeline = await read_timeline(source, WHOLE_LOG, focus)
        if not timeline.entries:
            raise web.HTTPNotFound(text=f"the log has no such events of {worker!r:.60}")
        if is_export:
            events = await reproduce(source, WHOLE_LOG, focus, timeline)
            return web.Response(
                body=b"".join(encode_json(to_json(one)) + b"\n" for one in events),
                content_type="application/jsonl",
                headers={"Content-Disposition": 'attachment; filename="bug-report.jsonl"'},
            )
    spell = spelling(entry.at for entry in timeline.entries)
    return json_response(
        Explained(
            worker,
            focus.episode,
            fault and sentences.sentence(fault, spell),
            [sentences.step_sentence(one, spell) for one in fault.steps] if fault else [],
            [{**asdict(entry), "event": to_json(entry.event)} for entry in timeline.entries],
            timeline.is_cut_short,
        )
    )


async def _on_episode(
    request: web.Request, focus: Focus, given: dict[str, Any]
) -> tuple[Focus, Fault | None]:
    if focus.around is not None:
        return focus, None
    asked = Asked(where={"worker": (focus.worker,)}, resource=given.get("resource"))
    if (began := given.get("first_seen")) is not None:
        asked = replace(asked, since=began, until=began)
    at_least = given.get("min_position", Position())
    episodes = conclude(*(await request.app[HISTORY].ask(AUDIT, asked, at_least)).answer).episodes
    for episode in episodes:
        blamed = focus.job is None or any(focus.job in step.jobs for step in episode.steps)
        if given.get("basis", episode.basis) == episode.basis and (
            blamed if began is None else episode.first_seen == as_datetime(began)
        ):
            fault = next(one for one in group(episodes) if episode in one.episodes)
            return focus._replace(episode=episode), fault
    if began is not None:
        raise web.HTTPNotFound(text="there is no such episode. It may have been withdrawn")
    return focus, None


async def _peer(request: web.Request) -> web.Response:
    body = await request.app[HISTORY].serve_peer(await request.read())
    return web.Response(body=body, content_type="application/json")
