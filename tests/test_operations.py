import re

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from resledger.schemas.position import TOPOLOGY
from resledger.streams import Producer
from resledger.streams.log.address import parse_log
from resledger.streams.log.kafka.topics import admin_client

from support import ROOT, SCENARIOS, event, eventually, run

INCIDENT = next(path for path in SCENARIOS if path.stem == "tick-while-frozen")


async def get(url):
    async with aiohttp.ClientSession() as session, session.get(url) as response:
        return response.status, await response.text()


async def test_probes_and_metrics(log, workers):
    while_frozen = "".join(INCIDENT.read_text().splitlines(keepends=True)[:14])
    run("publish", "--from", "-", "--to", log, "--partitions", 1, stdin=while_frozen)
    url = workers.start(log).url

    async def ready():
        status, text = await get(url + "/readyz")
        return status == 200 and text.startswith("ready\n")

    await eventually(ready)
    assert await get(url + "/healthz") == (200, "alive\n")
    values = {
        (sample.name.removeprefix("resledger_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families((await get(url + "/metrics"))[1])
        for sample in family.samples
    }
    wanted = {
        ("lag_records", "0"): 0,
        ("events_total", "applied"): 12,
        ("events_total", "skipped-tick-frozen"): 2,
        ("frozen_workers",): 1,
        ("open_episodes",): 1,
        ("rebuild_corrections_total",): 0,
        ("ready",): 1,
    }
    assert {key: values[key] for key in wanted} == wanted
    assert values["longest_freeze_seconds",] > 86400
    assert 0 < values["checkpoint_age_seconds",] < 60
    alerted = re.findall(r"resledger_(\w+)", (ROOT / "infra/deploy/alerts.yml").read_text())
    assert set(alerted) <= {name for name, *_ in values}


async def test_kafkas_lag_tools_see_our_progress(kafka_log, workers):
    workers.start(kafka_log)
    async with Producer(kafka_log) as producer, admin_client(parse_log(kafka_log)) as admin:
        position = await producer.publish(
            event("round", 1, round=1), event("job_finished", 2, job="a")
        )
        assert TOPOLOGY not in position

        async def shown():
            offsets = await admin.list_consumer_group_offsets(
                parse_log(kafka_log).topic("progress")
            )
            return {place.partition: found.offset for place, found in offsets.items()} == position

        await eventually(shown)
