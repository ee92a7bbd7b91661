"""What stream workers tell of episodes and findings: in their logs, lists and metrics."""

import re
from collections import Counter

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from resledger.api import Client
from resledger.projections import RESOLVED_FINDINGS
from resledger.schemas import WorkerDeclared
from resledger.streams import Producer

from support import event, eventually


def reports(worker, *figures):
    return [
        event("pool_reported", 100 * n, worker, in_use={"cpu": cpu})
        for n, cpu in enumerate(figures, 1)
    ]


def overload(worker):
    return [
        event("worker_declared", 1, worker, capacity={"cpu": 1}),
        event("job_started", 2, worker, job="a", reserved={"cpu": 2}),
    ]


def opened(worker):
    return sorted(re.findall(r"WARNING (\w+) opened on (\S+):", worker.output))


async def test_each_is_logged_once_and_a_resolved_finding_is_kept(kafka_log, workers):
    log = kafka_log
    async with Producer(log, partitions=1) as producer:
        await producer.publish(*reports("past", 0, 1, 1, 0), *reports("leaky", 0, 1, 1))
        await producer.publish(*overload("full"), *overload("eased"))
        first = workers.start(log).wait_for("opened on full")
        await producer.publish(event("job_finished", 900, "eased", job="a"))
        async with Client(first.url) as client:
            (resolved,) = await eventually(lambda: client.rows(RESOLVED_FINDINGS))
        assert (resolved.worker, resolved.kind, resolved.jobs) == ("eased", "over-capacity", ("a",))
        assert resolved.resolved_at.timestamp() == 900
        first.stop()
        assert opened(first) == [("Episode", "leaky"), ("Finding", "eased"), ("Finding", "full")]
        assert "leaky: cpu +1 (charged) since 1970-01-01T00:03:20Z" in first.output

        await producer.publish(*reports("brief", 0, 1, 1, 0), *overload("new\n"))
        second = workers.start(log).wait_for("opened on new")
        assert opened(second) == [("Episode", "brief"), ("Finding", "new\\n")]
        async with Client(second.url) as client:
            updates = client.follow(RESOLVED_FINDINGS)
            assert (await anext(updates)).rows == [resolved]
            await producer.publish(event("job_finished", 901, "full", job="a"))
            assert [row.worker for row in (await anext(updates)).rows] == ["full"]
            await updates.aclose()


async def summed_metrics(service):
    sums = Counter()
    async with aiohttp.ClientSession() as session:
        for worker in service:
            async with session.get(worker.url + "/metrics") as response:
                families = text_string_to_metric_families(await response.text())
            for sample in (sample for family in families for sample in family.samples):
                name = sample.name.removeprefix("resledger_")
                sums[name, *sample.labels.values()] += sample.value
    return sums


async def test_metrics_are_bounded_and_add_up_over_stream_workers(kafka_log, workers):
    names = [f"n{number}" for number in range(150)]
    events = [event("partition_defined", 1, partition="p", workers=[*names, "leaky", "gone"])]
    for size, name in enumerate(names, 1):
        held = {"cpu": size, f"odd{size}": 1}
        events += [
            event("worker_declared", 1, name, capacity=held | {"cpu": 140}),
            event("job_started", 1, name, job="a", account=f"a{size}", reserved=held),
        ]
    events += [
        *reports("leaky", 0, 5, 3),
        *reports("gone", 0, 7, 7),
        event("worker_status", 400, "gone", status="REMOVED"),
        WorkerDeclared(1, "account/a1", {}, kind="account"),
        *reports("account/a1", 0, 4, 4),
        # The freeze is long by the clocks of workers in other log partitions.
        *(event("worker_status", 1, name, status="UNAVAIL") for name in names[:20]),
        *(event("job_finished", 1000, name, job="z") for name in names[-2:]),
    ]
    service = workers.service(kafka_log)
    async with Producer(kafka_log) as producer:
        await producer.publish(*events)
    wanted = {
        ("findings", "over-capacity"): 10,
        ("findings", "long-freeze"): 20,
        ("open_episodes",): 2,
        ("partition_capacity", "p", "cpu"): 150 * 140,
        ("partition_in_use", "p", "cpu"): sum(range(151)),
        ("partition_drift", "p", "cpu"): 3,
        ("account_drift", "a1", "cpu"): 4,
        ("account_in_use", "a150", "cpu"): 150,
    }

    async def settled():
        sums = await summed_metrics(service)
        print({key: sums[key] for key in wanted})
        return all(sums[key] == wanted[key] for key in wanted) and sums

    in_use = {k[1:]: n for k, n in (await eventually(settled)).items() if k[0] == "account_in_use"}
    assert sum(n for (_, resource), n in in_use.items() if resource == "cpu") == sum(range(151))
    assert len({account for account, _ in in_use}) == 101
    assert len({resource for _, resource in in_use}) == 16
