"""The table API's contract, against one worker on an embedded log and two on Kafka."""

import asyncio
import json
import re
import uuid
from contextlib import aclosing, suppress
from types import SimpleNamespace
from urllib.parse import quote

import aiohttp
import msgspec
import pytest
from jsonschema import Draft202012Validator
from openapi_schema_validator import validate as validate_answer
from openapi_spec_validator import validate
from yarl import URL

from resledger.api import Client
from resledger.projections import COUNTS, JOBS, POOLS, ROUNDS, Ledger
from resledger.projections.tables.catalog import SERVED, TABLES
from resledger.schemas import BadInput, to_json
from resledger.schemas.json_form import parse_line
from resledger.streams import Position, Producer
from resledger.streams.simulation.cluster import Workload, simulate

from support import ROOT, Workers, event, run

ODD_NAMES = ["a/b", "a%2Fb", "<script>", "..", "é ?#{}", "x\ny", "null"]
EVENTS = [
    *simulate(Workload(workers=30, steps=20), seed=1),
    *(event("job_started", 1, name, job=name, reserved={"cpu": 1}) for name in ODD_NAMES),
    *(event("job_started", 1, "big", job=str(n), reserved={"x": 2**53 - 1}) for n in range(1100)),
    event("worker_declared", 1, "spare", capacity={"cpu": 2}),
    event("partition_defined", 1, partition="p", workers=["spare"]),
    event("report_withheld", 1, "spare", reason="cut short"),
    event("worker_status", 1, "gone", status="REMOVED"),
    # One episode that ends and one that stays open, and a worker whose reports lag.
    *(
        event("pool_reported", at, "mended", in_use={"cpu": int(at < 90)})
        for at in range(1, 200, 30)
    ),
    *(event("pool_reported", at, "leaky", in_use={"cpu": 1}) for at in range(1, 200, 30)),
    *(
        parse_line(line.replace('"n1"', '"late"'))
        for line in (ROOT / "tests/verdicts/lag-longer-than-interval.jsonl")
        .read_text()
        .splitlines()
    ),
    *(event("job_started", 1, "spare2", job=j, reserved={}, devices={"gpu": ["0"]}) for j in "ab"),
]
VALUES = [
    *("", "x", "é/ +", "null", "NULL", "true", "True", "tRue", "false", "0", "1", "-1", "01"),
    *("+1", " 1", "1.0", "1.5", "1e2", "1e30", "1e999", "nan", "inf", "٣"),
    *("10000", "10001", "253402300799", "253402300800", "9" * 30, "OK", "ok", "charged"),
    *(
        f"{day}{clock}"
        for day in (
            "2024-02-29",
            "2100-02-29",
            "2026-04-31",
            "0000-01-01",
            "0001-01-01",
            "9999-12-31",
        )
        for clock in ("", "T00:00:00+14:00", "t23:59:59.9999999z")
    ),
    *(f"1969-01-01{clock}" for clock in (" 09:00:00-0200", "T09:00:00", "T09:00Z", "T23:59:60Z")),
    *("0:0", "0:0,topology:0,", "11:0", "12:0", "00:0", "0:", "0:" + "0" * 20),
    *("pools.", "pools.bjE", "pools._w", "pools.b", "jobs.bjE.bjE", "rounds." + "9" * 18 + ".-1"),
    *("drift.YQ.YQ.YQ.1", "findings.YQ.YQ." + "9" * 19, "accounts.", "fit.YQ"),
    *("cpu=8,mem=0.3G", " a b = 1 KiB ", "a=1,b=1,a =2", "a=1,aa=1,ba=1", "a=-1", "a=1m", "a=1mb"),
    *("a=" + "9" * 40 + "E", "=1", "a=1,", "a=1=2"),
]
LEDGER = Ledger().fold(EVENTS)


@pytest.fixture(scope="module", params=["embedded", "kafka"])
def service(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    log = str(folder / "ledger.db")
    if request.param == "kafka":
        log = f"kafka://{request.getfixturevalue('broker')}/test-{uuid.uuid4().hex[:8]}"
    lines = "".join(msgspec.json.encode(to_json(one)).decode() + "\n" for one in EVENTS)
    run("publish", "--from", "-", "--to", log, stdin=lines)
    with Workers(folder) as workers:
        urls = [worker.url for worker in workers.service(log)]
        for url in urls:
            run("pools", "--from", url)  # Waits until it has caught up.
        yield SimpleNamespace(log=log, urls=urls)


async def get(service, path, method="GET", **parameters):
    async with (
        aiohttp.ClientSession() as session,
        session.request(method, service.urls[0] + path, params=parameters) as response,
    ):
        return response, await response.json(content_type=None)


@pytest.mark.parametrize("table", [POOLS, JOBS, ROUNDS, COUNTS], ids=lambda table: table.name)
async def test_pages_from_alternating_workers_make_up_the_table(service, table):
    wanted = LEDGER.rows(table)
    rows, cursor, limit = [], None, len(wanted) // 7 + 1
    for number in range(8):
        async with Client(service.urls[number % len(service.urls)]) as client:
            page = await client.page(table, limit=limit, cursor=cursor)
        assert 0 < len(page.rows) <= limit
        rows += page.rows
        if (cursor := page.next) is None:
            break
    assert rows == wanted


async def test_filters_and_keys(service):
    for url in service.urls:
        async with Client(url) as client:
            for table, where in [
                (POOLS, {"frozen": True}),
                (POOLS, {"status": "OK", "jobs": 8}),
                (JOBS, {"account": "bio"}),
                (JOBS, {"worker": "n07"}),
                (ROUNDS, {"round": 2}),
            ]:
                assert await client.rows(table, **where) == LEDGER.rows(table, **where) != []
            for name in ODD_NAMES:
                assert [await client.row(JOBS, name, name)] == LEDGER.rows(JOBS, worker=name)
            last = LEDGER.rows(ROUNDS)[-1]
            assert await client.row(ROUNDS, last.at, last.round) == last
            assert await client.row(POOLS, "absent") is None
            with pytest.raises(BadInput, match="cannot be filtered by 'colour'"):
                await client.rows(POOLS, colour="red")
        async with Client(url + "/v1/tables") as astray:
            with pytest.raises(BadInput, match="no table 'v1'"):
                await astray.row(POOLS, "n01")


@pytest.mark.parametrize(
    ("path", "parameters", "status", "words"),
    [
        ("/v1/tables/pools/absent", {}, 404, "at position"),
        ("/v1/tables/nothing", {}, 404, "no table 'nothing'"),
        ("/table", {}, 404, "Not Found"),
        ("/router", {}, 404, "Not Found"),
        ("/v1/tables/jobs/n01", {}, 400, "worker/job"),
        ("/v1/tables/pools", {"limit": "0"}, 400, "limit"),
        ("/v1/tables/pools", {"limit": "10001"}, 400, "limit"),
        ("/v1/tables/pools", {"cursor": "!"}, 400, "cursor"),
        ("/v1/tables/pools", {"cursor": "WzEsMl0"}, 400, "cursor"),
        ("/v1/tables/pools", {"frozen": "maybe"}, 400, "frozen"),
        ("/v1/tables/pools", {"min_position": "soon"}, 400, "position"),
        ("/v1/tables/pools", {"min_position": "99:1"}, 400, "another log"),
        ("/v1/tables/pools", {"min_position": "0:999999"}, 503, "not yet 999999"),
        ("/v1/tables/rounds", {"at": "2026-01-01T00:00:00"}, 400, "no zone"),
    ],
)
async def test_errors_are_problem_details(service, path, parameters, status, words):
    response, problem = await get(service, path, **parameters)
    assert (response.status, problem["status"]) == (status, status)
    assert response.content_type == "application/problem+json"
    assert words in problem["detail"]
    assert ("Retry-After" in response.headers) == (status == 503)


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
async def test_every_filter_key_and_cursor_finds_what_a_ledger_does(service, table):
    async with Client(service.urls[-1]) as client:
        rows = await client.rows(table)
        for column in table.filters:
            values = {getattr(row, column) for row in rows}
            for value in {getattr(rows[0], column), getattr(rows[-1], column)} | values & {None}:
                wanted = [row for row in rows if getattr(row, column) == value]
                where = {"dated" if column == "at" else column: value}
                assert await client.rows(table, **where) == wanted
                async with aclosing(client.follow(table, **where)) as updates:
                    assert (await anext(updates)).rows == wanted
        for row in rows[0], rows[-1]:
            assert await client.row(table, *(getattr(row, part) for part in table.key)) == row
        first = await client.page(table, limit=1)
        assert (await client.page(table, limit=1, cursor=first.next)).rows == (rows[1:2] or rows)


@pytest.mark.parametrize(
    "where", [{"worker": None}, {"worker": []}, {"frozen": None}, {"limit": None}, {"x": None}]
)
async def test_the_client_refuses_the_filters_that_a_ledger_does(service, where):
    with pytest.raises(BadInput) as refusal:
        LEDGER.rows(POOLS, **where)
    async with Client(service.urls[0]) as client:
        with pytest.raises(BadInput, match=re.escape(str(refusal.value))):
            await client.rows(POOLS, **where)


def admits(schema, text):
    """A parameter's text stands for itself, or for the number or truth value that it spells."""
    values = [text]
    with suppress(msgspec.DecodeError):
        if text == text.strip() and isinstance(value := msgspec.json.decode(text), int | float):
            values.append(value)
    return any(map(Draft202012Validator(schema.get("items", schema)).is_valid, values))


async def test_a_value_gets_400_just_when_its_schema_refuses_it(service):
    _, document = await get(service, "/v1/openapi.json")
    usual = {"account": "a", "partition": "p", "need": "cpu=1", "basis": "charged"}
    tried, wrong = set(), []
    async with aiohttp.ClientSession() as session:
        for path, route in document["paths"].items():
            declared = route["get"]["parameters"]
            for one in declared:
                kind = (path.count("/"), "follow" in path, one["in"], json.dumps(one["schema"]))
                # No schema can say what a host list is, or what a question's parameters allow.
                if (
                    kind in tried
                    or one["name"] in ("hosts", "queries")
                    or not re.match("/v1/(tab|fo|fit)", path)
                ):
                    continue
                tried.add(kind)
                for text in VALUES:
                    values = {
                        p["name"]: usual.get(p["name"], "1") for p in declared if p["required"]
                    }
                    values[one["name"]] = text
                    key = {
                        name: quote(values.pop(name), "") for name in re.findall("{(.*?)}", path)
                    }
                    url = URL(service.urls[0] + path.format(**key), encoded=True)
                    async with session.get(url.with_query(values)) as response:
                        assert str(response.status) in route["get"]["responses"], (url, values)
                        if (response.status != 400) != admits(one["schema"], text):
                            wrong.append((path, one["name"], text, response.status))
    assert tried
    assert wrong == []


async def test_fit_takes_filters_and_fractions_and_knows_no_other_partition(service):
    _, document = await get(service, "/v1/openapi.json")
    assert {"worker", "fits"} <= {
        p["name"] for p in document["paths"]["/v1/fit"]["get"]["parameters"]
    }
    asked = {"account": "a", "partition": "p", "worker": "spare", "fits": "true"}
    for need, count in ("cpu=1.5", 1), ("cpu=2.1", 0):
        assert len((await get(service, "/v1/fit", need=need, **asked))[1]["rows"]) == count
    response, problem = await get(service, "/v1/fit", account="a", partition="q", need="cpu=1")
    assert (response.status, "no partition 'q'" in problem["detail"]) == (404, True)
    async with Client(service.urls[0]) as client:
        with pytest.raises(BadInput, match="such a name"):
            await client.fit("a", "p", {"cpu=1,gpu": 1})


async def test_it_is_read_only(service):
    response, _ = await get(service, "/v1/tables/pools", "POST")
    assert (response.status, response.headers["Allow"]) == (405, "GET,HEAD")


async def test_the_openapi_document_is_valid_and_describes_the_answers(service):
    _, document = await get(service, "/v1/openapi.json")
    validate(document)
    _, catalog = await get(service, "/v1/tables")
    assert [table["name"] for table in catalog["tables"]] == list(SERVED)
    for path in "/v1/tables", *(f"/v1/tables/{name}" for name in SERVED):
        content = document["paths"][path]["get"]["responses"]["200"]["content"]
        schema = {**content["application/json"]["schema"], "components": document["components"]}
        validate_answer((await get(service, path))[1], schema)


async def test_read_your_own_writes(service):
    async with Producer(service.log) as producer, Client(service.urls[-1], patience=0) as client:
        for at in range(2, 30):
            name = ODD_NAMES[at % len(ODD_NAMES)]
            position = await producer.publish(
                event("worker_declared", at, name, capacity={"n": at})
            )
            assert (await client.row(POOLS, name, min_position=position)).capacity == {"n": at}
            await producer.publish(event("worker_declared", at, name, capacity={}))
        ahead = Position({p: offset + 1 for p, offset in producer.position.items()})
        waiting = asyncio.create_task(client.page(POOLS, min_position=ahead))
        await asyncio.sleep(0.5)
        assert not waiting.done()
        await producer.publish(*(event("resync", 1, n, complete=False, jobs=[]) for n in ODD_NAMES))
        reached = Position.parse((await waiting).position)
        assert all(reached[partition] >= offset for partition, offset in ahead.items())
