"""The shipped rules and the dashboard's queries, in a real Prometheus that scrapes a worker."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from string import Template

import aiohttp
import pytest

from resledger.api import Client
from resledger.infra.kafka import free_port
from resledger.schemas import WorkerDeclared
from resledger.streams import Producer
from resledger.streams.log import schema_registry
from resledger.streams.log.address import parse_log
from resledger.streams.log.open import open_log

from support import ROOT, event, eventually

DEPLOY = ROOT / "infra" / "deploy"
RULES = (DEPLOY / "alerts.yml").read_text()
NEEDS_A_REGISTRY = 0, b"n1", b"\0\0\0\0\x01x"


@pytest.fixture
def worker(embedded_log, workers):
    program = [sys.executable, ROOT / "tests" / "faulty_worker.py"]
    return workers.start(embedded_log, "--checkpoint-every", 3600, program=program)


@pytest.fixture
async def prometheus(worker, tmp_path):
    """Gives a query's series. Only the rules' waits are cut, and the age of an old checkpoint."""
    if not shutil.which("prometheus"):
        assert os.environ.get("RESLEDGER_REQUIRE_PROMETHEUS") != "1", (
            "prometheus is not on the PATH"
        )
        pytest.skip("prometheus is not on the PATH")
    hurried = re.sub(r"for: \d+m", "for: 0s", RULES).replace("seconds > 1800", "seconds > 2")
    (tmp_path / "alerts.yml").write_text(hurried)
    target = {"targets": [f"127.0.0.1:{worker.port}"]}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "500ms"},
        "rule_files": ["alerts.yml"],
        "scrape_configs": [{"job_name": "ledger", "static_configs": [target]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    options = f"--web.listen-address={address}", "--storage.tsdb.path=data"
    with subprocess.Popen(
        ["prometheus", "--config.file=prometheus.yml", *options], cwd=tmp_path
    ) as server:
        async with aiohttp.ClientSession(f"http://{address}") as session:

            async def ask(path, **parameters):
                assert server.poll() is None
                with suppress(aiohttp.ClientError):  # It is still starting.
                    async with session.get(f"/api/v1/{path}", params=parameters) as response:
                        answer = await response.json()
                    assert answer["status"] == "success", answer
                    return answer["data"]

            try:
                await eventually(lambda: ask("alerts"))
                yield ask
            finally:
                server.kill()


def reports(worker, cpu, last):
    return [event("pool_reported", last - ago, worker, in_use={"cpu": cpu}) for ago in (60, 30, 0)]


async def test_each_rule_fires_and_each_panel_has_data(embedded_log, worker, prometheus):
    fired, address = set(), parse_log(embedded_log)

    async def fire(*names):
        """Just these. The checkpoint is old from the first event on."""
        wanted = {f"Resledger{name}" for name in (*names, "CheckpointOld")}

        async def are_firing():
            alerts = (await prometheus("alerts"))["alerts"]
            assert not any("error" in one["annotations"]["summary"] for one in alerts), alerts
            firing = {one["labels"]["alertname"] for one in alerts if one["state"] == "firing"}
            print(sorted(firing))
            return firing == wanted

        await eventually(are_firing)
        fired.update(wanted)

    async with Producer(embedded_log) as producer, open_log(address, write=True) as log:
        await producer.publish(*reports("n1", 0, time.time() - 1000))
        await fire("SourceSilent")
        await producer.publish(*reports("n1", 0, time.time()))
        await fire()
        await log.append([(0, b"n1", b"rubbish")])
        now = time.time()
        await producer.publish(
            event("partition_defined", 1, partition="p", workers=["leaky", "full"]),
            event("worker_declared", 1, "full", capacity={"cpu": 1}),
            event("job_started", 1, "full", job="a", account="bio", reserved={"cpu": 2}),
            WorkerDeclared(1, "account/bio", {}, kind="account"),
            *reports("account/bio", 3, now),
            *reports("leaky", 2, now),
            *reports("quiet", 0, now - 1000),
            event("worker_status", now - 4000, "down", status="UNAVAIL"),
            event("worker_declared", 1, "sick", capacity={}),
        )
        async with Client(worker.url) as client:
            await client.clock(min_position=producer.position)
        await producer.publish(event("round", now, round=1))
        faults = "Drift", "Finding", "LongFreeze", "Rejecting", "RebuildCorrected", "WorkersSilent"
        await fire(*faults)

        for panel in json.loads((DEPLOY / "dashboard.json").read_text())["panels"]:
            for target in panel["targets"]:
                values = {"job": "ledger", "resource": "cpu", "__rate_interval": "5m"}
                query = Template(target["expr"]).substitute(values)

                async def has_data(query=query):
                    print(query)
                    return (await prometheus("query", query=query))["result"]

                for series in await eventually(has_data):
                    labels = re.findall("{{(.*?)}}", target.get("legendFormat", ""))
                    assert set(labels) <= series["metric"].keys()

        await log.append([schema_registry.MARK, *[NEEDS_A_REGISTRY] * 100_001])
        await fire(*faults, "NotReady", "Lagging")
    assert fired == set(re.findall(r"alert: (\w+)", RULES))
    async with Client(worker.url) as client:
        beat = await client.clock()
    assert (beat.state, "Schema Registry" in beat.reason) == ("paused", True)
