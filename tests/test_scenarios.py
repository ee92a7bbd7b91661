"""Each scenario's expected answers, from every kind of source."""

import json

import msgspec
import pytest

from resledger.api import Client
from resledger.projections import POOLS
from resledger.streams import Producer

from support import SCENARIOS, ask, expected, run, shown

each_scenario = pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda path: path.stem)


@each_scenario
@pytest.mark.parametrize("kind", ["file", "embedded"])
def test_pools(scenario, kind, embedded_log):
    source, wanted = scenario, expected(scenario)
    if kind == "embedded":
        run("publish", "--from", scenario, "--to", source := embedded_log)
    assert shown(ask("pools", source), wanted["pools"]) == wanted["pools"]
    for at, pools in wanted["pools_at"].items():
        assert shown(ask("pools", source, "--at", at), pools) == pools


@each_scenario
@pytest.mark.parametrize("kind", ["file", "kafka"])
def test_episodes(request, scenario, kind):
    source, wanted = scenario, expected(scenario)
    if kind == "kafka":
        run("publish", "--from", scenario, "--to", source := request.getfixturevalue("kafka_log"))
        for at, pools in wanted["pools_at"].items():
            assert shown(ask("pools", source, "--at", at), pools) == pools
    status = 3 if wanted["episodes"] else 0 if "pool_reported" in scenario.read_text() else 4
    episodes = ask("audit", source, status=status)["episodes"]
    assert shown(episodes, wanted["episodes"]) == wanted["episodes"]


def renamed(scenario, fields):
    """Gives each scenario workers of its own, so that they can share one log."""
    if "worker" in fields:
        return {**fields, "worker": f"{scenario.stem}/{fields['worker']}"}
    return fields


async def test_pools_over_http(log, workers):
    service = workers.service(log)
    async with Producer(log) as producer:
        for scenario in SCENARIOS:
            lines = scenario.read_text().splitlines()
            await producer.publish(*(renamed(scenario, json.loads(line)) for line in lines))
    pools = [renamed(one, pool) for one in SCENARIOS for pool in expected(one)["pools"]]
    for worker in service:
        async with Client(worker.url) as client:
            rows = await client.rows(POOLS, min_position=producer.position)
            assert shown(msgspec.to_builtins(rows), pools) == pools
            assert [await client.row(POOLS, row.worker) for row in rows] == rows
        assert ask("pools", worker.url) == ask("pools", log)
