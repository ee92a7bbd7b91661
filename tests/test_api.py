"""The table API's contract, against one worker on an embedded log and two on Kafka."""

import asyncio
import uuid
from types import SimpleNamespace

import aiohttp
import msgspec
import pytest
from openapi_schema_validator import validate as validate_answer
from openapi_spec_validator import validate

from resledger.api import Client
from resledger.projections import COUNTS, JOBS, POOLS, ROUNDS, Ledger
from resledger.projections.tables.catalog import TABLES
from resledger.schemas import BadInput, to_json
from resledger.streams import Position, Producer
from resledger.streams.simulation.cluster import Workload, simulate

from support import Workers, event, run

ODD_NAMES = ["a/b", "a%2Fb", "<script>", "..", "é ?#{}", "x\ny", "null"]
EVENTS = [
    *simulate(Workload(workers=30, steps=20), seed=1),
    *(event("job_started", 1, name, job=name, reserved={"cpu": 1}) for name in ODD_NAMES),
    *(event("job_started", 1, "big", job=str(n), reserved={"x": 2**53 - 1}) for n in range(1100)),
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


async def test_it_is_read_only(service):
    response, _ = await get(service, "/v1/tables/pools", "POST")
    assert (response.status, response.headers["Allow"]) == (405, "GET,HEAD")


async def test_the_openapi_document_is_valid_and_describes_the_answers(service):
    _, document = await get(service, "/v1/openapi.json")
    validate(document)
    _, catalog = await get(service, "/v1/tables")
    assert [table["name"] for table in catalog["tables"]] == list(TABLES)
    for path in "/v1/tables", *(f"/v1/tables/{name}" for name in TABLES):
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
