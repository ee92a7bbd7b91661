"""The core job as Faust's tutorial would have it: an agent, and a Table write per event."""

import asyncio
import uuid
from collections import defaultdict

import faust

import peer_job

app = faust.App(
    f"stock-faust-{uuid.uuid4().hex[:8]}",
    broker=f"kafka://{peer_job.SERVER}",
    topic_partitions=peer_job.PARTITIONS,
    web_enabled=False,
)
events = app.topic(peer_job.TOPIC, key_type=str, key_serializer="raw", value_serializer="raw")
workers = app.Table("workers", default=peer_job.new_worker)


@app.agent(events)
async def fold(stream):
    names, progress = defaultdict(set), peer_job.Progress(workers)
    async for record in stream.events():
        kind, event = peer_job.decode(record.value)
        if kind == "round":
            for name in names[record.message.partition]:
                peer_job.resum(workers[name])
        else:
            names[record.message.partition].add(event.worker)
            worker = workers[event.worker]
            peer_job.fold(worker, kind, event)
            workers[event.worker] = worker
        progress.count()


async def main():
    await app.start()
    await app.wait_until_stopped()


asyncio.run(main())
