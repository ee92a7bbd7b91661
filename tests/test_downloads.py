"""CSV over HTTP is the command line's, and a list can be searched."""

import aiohttp

from resledger.api import Client
from resledger.projections import FINDINGS, JOBS
from resledger.streams import Producer

from support import event, run


async def test_csv_and_searching(embedded_log, workers):
    url = workers.start(embedded_log).url
    async with Producer(embedded_log) as producer:
        position = await producer.publish(
            event("worker_declared", 0, capacity={"cpu": 1}),
            *(event("job_started", 1, "n2", job=str(n), reserved={"cpu": n}) for n in range(2100)),
            event("job_started", 1, job="Größe", account="=1+1", reserved={"cpu": 2, "mem": 9}),
            event("rusage", 9, usage={"mem": {"Größe": 5}}),
        )
    async with aiohttp.ClientSession() as session, Client(url) as client:
        (job,) = await client.rows(JOBS, containing="GRÖSS", min_position=position)
        assert [job] == await client.rows(JOBS, containing="1+1")
        assert len(await client.rows(JOBS, containing="N2")) == 2100
        assert [row.worker for row in await client.rows(FINDINGS, containing="größe")] == ["n1"]
        await client.audit()  # Waits for history.
        for path, options, lines in [
            ("tables/jobs", {"sort": "-reserved.cpu"}, 2102),
            ("tables/jobs", {"worker": "n1", "at": "5"}, 2),
            ("usage", {"by": "account", "bucket": "day"}, 3),
            ("utilization", {"by": "worker"}, 3),
            ("efficiency", {"by": "account"}, 2),
        ]:
            asked = options | {"format": "csv"}
            async with session.get(f"{url}/v1/{path}", params=asked) as response:
                name, text = path.removeprefix("tables/"), await response.text()
            assert response.content_type == "text/csv"
            assert response.content_disposition.filename == f"{name}.csv"
            words = [f"--{option}={value}" for option, value in asked.items()]
            assert text.splitlines() == run(name, "--from", url, *words).stdout.splitlines()
            assert len(text.splitlines()) == lines
            assert ("'=1+1" in text) == (name != "utilization")
