"""The core job as Faust's tutorial would have it: an agent, and a Table write per event."""

import asyncio
import sys
import uuid
from collections import defaultdict

import faust

import peer_job

server, topic, partitions, records = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
app = faust.App(
    f"stock-faust-{uuid.uuid4().hex[:8]}",
    broker=f"kafka://{server}",
    topic_partitions=partitions,
    web_enabled=False,
)
events = app.topic(topic, key_type=str, key_serializer="raw", value_serializer="raw")
workers = app.Table("workers", default=peer_job.new_worker)


@app.agent(events)
async def fold(stream):
    names, seen = defaultdict(set), 0
    async for record in stream.events():
        if not seen:
            print("started", flush=True)
        kind, event = peer_job.decode(record.value)
        if kind == "round":
            for name in names[record.message.partition]:
                peer_job.resum(workers[name])
        else:
            names[record.message.partition].add(event["worker"])
            worker = workers[event["worker"]]
            peer_job.fold(worker, kind, event)
            workers[event["worker"]] = worker
        seen += 1
        if seen == records:
            peer_job.report(workers.items())


async def main():
    await app.start()
    await app.wait_until_stopped()


asyncio.run(main())
