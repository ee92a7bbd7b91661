"""Seeded faults against three workers under load, with every answer checked against a replay.

python tests/chaos.py --faults 200 --seed 1
"""

import asyncio
import logging
import signal
import time
from collections import Counter, defaultdict
from contextlib import aclosing, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import click
import msgspec
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from resledger.api import Client
from resledger.api.verify import verify
from resledger.infra.kafka import LocalKafka
from resledger.projections import DRIFT, JOBS, POOLS, Ledger
from resledger.projections.tables.query import select
from resledger.schemas import LedgerError, avro
from resledger.schemas.position import TOPOLOGY
from resledger.streams import Position, Producer
from resledger.streams.log.address import parse_log
from resledger.streams.log.kafka.topics import admin_client
from resledger.streams.log.open import open_storage
from resledger.streams.log.routing import partition_of
from resledger.streams.replay.reader import open_log_source
from resledger.streams.simulation.cluster import STEP, simulate
from resledger.streams.simulation.faulty_scheduler import DeltaScheduler

from faults import BUSY
from support import Workers, eventually, output

PARTITIONS = 3
SESSION = 3
BROKER = {"group.min.session.timeout.ms": "1000", "log.cleaner.backoff.ms": "500"}
COMPACT_AT_ONCE = {
    "cleanup.policy": "compact",
    "segment.ms": "1000",
    "delete.retention.ms": "1000",
    "min.cleanable.dirty.ratio": "0.01",
}
# Each with its weight. A run takes every one before it repeats any.
FAULTS = {
    "kill": 5,
    "kill_mid_checkpoint": 2,
    "kill_mid_restore": 2,
    "pause_past_session": 3,
    "leave_and_join": 3,
    "spare_worker": 2,
    "restart_broker": 1,
    "corrupt_checkpoint": 2,
}


class Chaos:
    def __init__(self, kafka, workers, seed):
        self.kafka, self.workers, self.random = kafka, workers, Random(seed)
        self.seed = seed
        self.log = f"kafka://{kafka.server}/chaos"
        self.fleet = []
        self.acknowledged = []
        self.answers = defaultdict(list)  # By partition: offset, table and rows.
        self.newest = Position()
        self.tally = Counter()

    def launch(self, **options):
        arguments = "--session-timeout", SESSION, "--checkpoint-every", 0.3
        self.fleet.append(self.workers.launch(self.log, *arguments, **options))
        return self.fleet[-1]

    def remove(self, worker=None):
        worker = worker or self.random.choice(self.fleet)
        self.fleet.remove(worker)
        return worker

    async def kill(self):
        self.remove().kill()
        self.launch()

    async def kill_mid_checkpoint(self, point="checkpoint"):
        self.remove().kill()
        doomed = self.remove(self.launch(crash=point))
        assert await asyncio.to_thread(doomed.process.wait, 90) == -signal.SIGKILL, doomed.output
        self.launch()

    async def kill_mid_restore(self):
        await self.kill_mid_checkpoint("restore")

    async def pause_past_session(self):
        await self.recover()
        sleeper = self.remove()
        sleeper.process.send_signal(signal.SIGSTOP)
        await self.recover()
        # These wait in its socket, and are the first thing that it sees on waking.
        asking = [self.ask(sleeper, POOLS, worker=f"n{n:02}") for n in range(1, 9)]
        waiting = asyncio.gather(*asking)
        await asyncio.sleep(0.5)
        sleeper.process.send_signal(signal.SIGCONT)
        self.fleet.append(sleeper)
        await waiting

    async def leave_and_join(self):
        await self.recover()
        await asyncio.to_thread(self.remove().stop)
        self.launch()

    async def spare_worker(self):
        self.launch()
        await self.recover()
        assert any(worker.partitions == [] for worker in self.fleet)
        await asyncio.sleep(2 * SESSION)
        busy = self.random.choice([worker for worker in self.fleet if worker.partitions])
        self.remove(busy).kill()

    async def restart_broker(self):
        await self.recover()
        await asyncio.to_thread(self.kafka.stop)
        await asyncio.to_thread(self.kafka.start)
        await self.recover()

    async def corrupt_checkpoint(self):
        await self.recover()
        victim = self.remove(self.random.choice([one for one in self.fleet if one.partitions]))
        victim.kill()
        partition = victim.partitions[0]
        keys = [
            k for k in await output(self.log, "checkpoints") if k.startswith(b"%d/" % partition)
        ]
        async with open_storage(parse_log(self.log), write=True) as storage:
            some = sorted(keys)[-self.random.choice([1, 2, 4]) :]
            await storage.outputs.emit(
                "checkpoints", [(partition, key, b"rubbish") for key in some[::2]]
            )
        self.launch()

    async def recover(self):
        """Wait until every worker answers with all that was acknowledged so far."""
        wanted = Position(self.producer.position)

        async def all_answer():
            for worker in self.fleet:
                assert worker.process.poll() is None, worker.output
            return all([await self.ask(one, POOLS, min_position=wanted) for one in self.fleet])

        await eventually(all_answer, 120)

    async def ask(self, asked, table, min_position=None, **where):
        known = Position(self.newest)
        try:
            async with Client(asked.url, patience=0) as client:
                page = await client.page(table, limit=10_000, min_position=min_position, **where)
        except LedgerError:
            self.tally["queries refused"] += 1
            return False
        self.tally["answers checked"] += 1
        position = Position.parse(page.position)
        for partition in position.keys() - {TOPOLOGY}:
            assert position[partition] >= known.get(partition, 0), f"{asked.url} served stale rows"
            rows = [row for row in page.rows if partition_of(row.worker, PARTITIONS) == partition]
            digest = hash(msgspec.json.encode(rows))
            self.answers[partition].append((position[partition], table.query(where), digest))
        self.newest.advance(position)
        return True

    async def query_for_ever(self):
        random = Random(self.seed)
        while True:
            with suppress(TimeoutError):  # It may just have been paused.
                table = random.choice([POOLS, JOBS, DRIFT])
                await asyncio.wait_for(self.ask(random.choice(self.fleet), table), 2)
            await asyncio.sleep(0.1)

    async def load_for_ever(self):
        chance = Random(self.seed).random
        scheduler = DeltaScheduler(lambda *_: chance() < 0.002)
        cluster = simulate(replace(BUSY, workers=30, steps=10**6), self.seed)
        events = scheduler.report_on(cluster, STEP)
        while some := list(islice(events, 50)):
            while True:
                with suppress(LedgerError):
                    await self.producer.publish(*some)
                    break
            self.acknowledged += map(avro.encode, some)
            await asyncio.sleep(0.1)

    async def run(self, count):
        plan = self.random.sample(list(FAULTS), len(FAULTS))[:count]
        plan += self.random.choices(list(FAULTS), list(FAULTS.values()), k=count - len(plan))
        async with Producer(self.log, partitions=PARTITIONS) as self.producer:
            async with admin_client(parse_log(self.log)) as admin:
                topic = ConfigResource(
                    ConfigResourceType.TOPIC, "chaos.checkpoints", COMPACT_AT_ONCE
                )
                await admin.alter_configs([topic])
            for _ in range(3):
                self.launch()
            async with asyncio.TaskGroup() as group:
                traffic = [group.create_task(self.load_for_ever())]
                await self.recover()
                traffic.append(group.create_task(self.query_for_ever()))
                for number, fault in enumerate(plan, 1):
                    print(time.strftime("%T"), number, fault, flush=True)
                    await getattr(self, fault)()
                    self.tally[fault] += 1
                    await asyncio.sleep(self.random.uniform(0, 2))
                for task in traffic:
                    task.cancel()
        await self.recover()
        async with open_log_source(parse_log(self.log)) as source:
            for worker in self.fleet:
                async with Client(worker.url) as client:
                    assert (await verify(source, client)).difference is None
            await self.check_outputs(await self.check_answers(source))
        self.tally["events acknowledged"] = len(self.acknowledged)
        return self.tally

    async def check_answers(self, source):
        ledger, logged = Ledger(PARTITIONS), set()
        for answers in self.answers.values():
            answers.sort(key=lambda answer: -answer[0])

        def check(partition, offset):
            answers = self.answers[partition]
            while answers and answers[-1][0] <= offset:
                _, query, digest = answers.pop()
                rows = select(query, [ledger.shards[partition]], ledger.topology)
                assert hash(msgspec.json.encode(rows)) == digest, (query, partition, offset)

        async with aclosing(source.read()) as batches:
            async for batch in batches:
                for offset, event in batch.events:
                    check(batch.partition, offset)
                    ledger.part(batch.partition).apply(offset, event)
                    logged.add(avro.encode(event))
                check(batch.partition, batch.end)
        assert not any(self.answers.values())
        assert logged >= set(self.acknowledged)
        return ledger

    async def check_outputs(self, ledger):
        async def topics_equal_the_replay():
            pools, drift = [
                {
                    key: avro.unpack(value)[1]
                    for key, value in (await output(self.log, name)).items()
                }
                for name in ("pools", "drift")
            ]
            return {key.decode(): pool["in_use"] for key, pool in pools.items()} == {
                pool.worker: pool.in_use for pool in ledger.rows(POOLS)
            } and all(
                drift.get(msgspec.json.encode(DRIFT.key_of(one)), {}).get("reports") == one.reports
                and drift[msgspec.json.encode(DRIFT.key_of(one))]["resolved_at"] == one.resolved_at
                for one in ledger.rows(DRIFT)
            )

        await eventually(topics_equal_the_replay)
        offsets = {}
        for record in await self.everything_in("pools"):
            offset = avro.unpack(record.value)[1]["offset"]
            assert offset >= offsets.get(record.key, 0), (
                f"a stale row of {record.key} was published"
            )
            offsets[record.key] = offset
        left = await self.everything_in("checkpoints")
        ends = {record.partition: record.offset + 1 for record in left}
        self.tally["checkpoint records compacted"] = sum(ends.values()) - len(left)
        assert self.tally["checkpoint records compacted"] > 0

    async def everything_in(self, name):
        options = {"auto_offset_reset": "earliest", "isolation_level": "read_committed"}
        async with AIOKafkaConsumer(bootstrap_servers=self.kafka.server, **options) as consumer:
            consumer.assign([TopicPartition(f"chaos.{name}", p) for p in range(PARTITIONS)])
            records = []
            while fetched := await consumer.getmany(timeout_ms=2000):
                records += [record for some in fetched.values() for record in some]
        return records


async def run_chaos(folder, faults, seed):
    with LocalKafka(folder, settings=BROKER) as kafka, Workers(folder) as workers:
        return await Chaos(kafka, workers, seed).run(faults)


@click.command(help=__doc__)
@click.option("--faults", default=200)
@click.option("--seed", default=1)
def main(faults, seed):
    logging.disable(logging.ERROR)
    with TemporaryDirectory() as folder:
        tally = asyncio.run(run_chaos(Path(folder), faults, seed))
    print("Passed:", *(f"\n{count:>9,} {what}" for what, count in sorted(tally.items())))


if __name__ == "__main__":
    main()
