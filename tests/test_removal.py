"""A removed worker can be found, and its episode ends without passing for healed."""

import aiohttp
import msgspec
import pytest

from resledger.api import Client
from resledger.projections import DRIFT, POOLS, REMOVED, Ledger, assert_no_drift, audit_events
from resledger.projections.history.episodes import EPISODES
from resledger.schemas import avro
from resledger.streams import Producer

from support import ask, event, eventually, output, run


def reports(cpu, *times):
    return [event("pool_reported", at, in_use={"cpu": cpu}) for at in times]


def status(name, at):
    return event("worker_status", at, status=name, reason="retired" if name == "REMOVED" else None)


LEAK = [
    event("job_started", 100, job="a", reserved={"cpu": 3}),
    *reports(3, 200),
    event("job_finished", 300, job="a"),
    *reports(3, 400, 500, 600),
]
GONE = [*LEAK, status("REMOVED", 1000)]
FORGET = event("round", 9000, round=1)


def endings(episodes):
    return [
        (one.cause, one.resolved_at and one.resolved_at.timestamp(), one.worker_removed)
        for one in episodes
    ]


@pytest.mark.parametrize(
    ("events", "resolved_at", "removed"),
    [
        (GONE, 1000, True),
        ([*GONE, FORGET], 1000, True),
        ([*GONE, status("OK", 1100)], 1000, True),
        ([*GONE, status("OK", 1100), *reports(0, 1200, 1300)], 1000, True),
        ([*GONE, FORGET, status("OK", 9100), *reports(0, 9200, 9300)], 1000, True),
        ([*GONE, *reports(3, 1004)], 1004, True),  # It was on its way.
        ([*GONE, status("OK", 1001), *reports(3, 1002)], None, False),
        ([*GONE, status("OK", 1100), *reports(3, 1200)], None, False),
        ([*GONE, status("OK", 1100), *reports(3, 1200), *reports(0, 1300)], 1300, False),
        ([*GONE, *reports(3, 1100)], None, False),  # The scheduler still counts it.
        ([*GONE, *reports(3, 1100), FORGET], 1100, True),
        ([*LEAK, *reports(0, 700), status("REMOVED", 1000), FORGET], 700, False),
        ([*LEAK, status("OK", 700), status("REMOVED", 650)], None, False),  # A stale removal.
    ],
)
def test_how_an_episode_ends(events, resolved_at, removed):
    caught_up = resolved_at and not removed
    wanted = [("late-release" if caught_up else "missed-release", resolved_at, removed)]
    assert endings(Ledger().fold(events).rows(DRIFT)) == wanted
    assert endings(audit_events(events).episodes) == wanted
    with pytest.raises(AssertionError) as drift:
        assert_no_drift(events)
    assert ("not seen to heal before the removal of n1" in str(drift.value)) == removed


@pytest.mark.parametrize("forgotten", [[], [FORGET]])
def test_a_worker_is_listed_as_removed_until_it_returns(forgotten):
    ledger = Ledger().fold([*GONE, *forgotten])
    (row,) = ledger.rows(REMOVED)
    assert (row.worker, row.removed_at.timestamp(), row.reason) == ("n1", 1000, "retired")
    assert ledger.rows(POOLS) == []
    assert ledger.fold([status("OK", 9100)]).rows(REMOVED) == []


async def test_a_replay_a_stream_worker_history_and_the_topic_agree(embedded_log, workers):
    log, worker = embedded_log, workers.start(embedded_log)
    async with Producer(log) as producer:
        await producer.publish(*GONE)
        (episode,) = ask("drift", log)
        assert episode["worker_removed"]

        async def is_published():
            values = (await output(log, "drift")).values()
            return [avro.unpack(one)[1]["worker_removed"] for one in values] == [True]

        await eventually(is_published)
        position = await producer.publish(FORGET)
    worker.stop()
    assert ask("audit", log, status=3)["episodes"] == [episode]
    url = workers.start(log).url
    async with Client(url) as client, aiohttp.ClientSession() as session:
        served = await client.rows(DRIFT, min_position=position)
        assert served == await client.ask(EPISODES, cause="missed-release")
        assert msgspec.json.decode(msgspec.json.encode(served)) == [episode]
        assert await client.ask(EPISODES, cause="double-charge") == []
        story = await client.explain("n1", context=0)
        assert story.timeline[-1]["event"]["status"] == "REMOVED"
        async with session.get(f"{url}/v1/tables/pools/n1") as response:
            assert response.status == 404
            assert "removed at 1970-01-01T00:16:40Z" in (await response.json())["detail"]
    said = run("pools", "--from", url, "--worker", "n1").stderr
    assert said == "n1 was removed at 1970-01-01T00:16:40Z.\n"
