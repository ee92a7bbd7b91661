"""Seeded faults against three brokers and three workers, with each answer checked by a replay.

python tests/chaos.py --faults 200 --seed 1
"""

import asyncio
import logging
import signal
import subprocess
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
from resledger.projections import DRIFT, JOBS, POOLS, Ledger
from resledger.projections.tables.query import select
from resledger.schemas import LedgerError, Round, Unavailable, avro
from resledger.schemas.partitioning import partition_of
from resledger.schemas.position import TOPOLOGY
from resledger.streams import Position, Producer
from resledger.streams.log.address import parse_log
from resledger.streams.log.files import json_line
from resledger.streams.log.kafka.admin import admin_client
from resledger.streams.log.open import open_storage
from resledger.streams.replay.reader import open_log_source
from resledger.streams.simulation.cluster import STEP, simulate
from resledger.streams.simulation.faulty_scheduler import DeltaScheduler

from brokers import Brokers, lasting_port
from faults import BUSY
from support import RESLEDGER, Workers, event, eventually, output

PARTITIONS = 3
SESSION = 3
RECOVERY_SECONDS = 60
LINES = 2000  # Of a publisher that is killed.
BROKER = {"group.min.session.timeout.ms": "1000", "log.cleaner.backoff.ms": "500"}
COMPACT_AT_ONCE = {
    "cleanup.policy": "compact",
    "segment.ms": "1000",
    "delete.retention.ms": "1000",
    "min.cleanable.dirty.ratio": "0.01",
}
# Each with its weight.
FAULTS = {
    "kill": 5,
    "kill_mid_checkpoint": 2,
    "kill_mid_restore": 2,
    "pause_past_session": 3,
    "leave_and_join": 3,
    "spare_worker": 2,
    "corrupt_checkpoint": 2,
    "kill_publisher": 3,
    "kill_leader": 2,
    "kill_coordinator": 2,
    "pause_leader": 2,
    "pause_coordinator": 2,
    "restart_broker": 1,
    "lose_disk": 1,
}


class Chaos:
    def __init__(self, brokers, workers, seed):
        self.brokers, self.workers, self.random = brokers, workers, Random(seed)
        self.seed = seed
        self.log = brokers.log("chaos")
        self.fleet = []
        self.acknowledged = Counter()
        self.unacknowledged = Counter()  # Those of killed publishers, which the log may hold.
        self.healing = None  # A broker on its way back, while workers suffer other faults.
        self.struck_at = time.monotonic()
        self.outages = defaultdict(list)  # By fault: the seconds until the service was back.
        self.fault = "start"
        self.answers = defaultdict(list)  # By partition: offset, table and rows.
        self.newest = Position()
        self.tally = Counter()
        self.done = asyncio.Event()

    def launch(self, **options):
        arguments = "--session-timeout", SESSION, "--checkpoint-every", 0.3
        self.fleet.append(self.workers.launch(self.log, *arguments, port=lasting_port(), **options))
        return self.fleet[-1]

    def remove(self, worker=None):
        worker = worker or self.random.choice(self.fleet)
        self.fleet.remove(worker)
        self.strike()
        return worker

    def strike(self):
        self.struck_at = time.monotonic()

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
        sleeper = self.remove()
        sleeper.process.send_signal(signal.SIGSTOP)
        await self.recover()
        # These wait in its socket, and are the first thing that it sees on waking.
        asking = [self.ask(sleeper, POOLS, worker=f"n{n:02}") for n in range(1, 9)]
        waiting = asyncio.gather(*asking)
        await asyncio.sleep(0.5)
        sleeper.process.send_signal(signal.SIGCONT)
        self.strike()
        self.fleet.append(sleeper)
        await waiting

    async def leave_and_join(self):
        await asyncio.to_thread(self.remove().stop)
        self.launch()

    async def spare_worker(self):
        self.launch()
        self.strike()
        await self.recover()
        assert any(worker.partitions == [] for worker in self.fleet)
        await asyncio.sleep(2 * SESSION)
        busy = self.random.choice([worker for worker in self.fleet if worker.partitions])
        self.remove(busy).kill()

    async def kill_publisher(self):
        """Kill `resledger publish` part of the way through its input, and run it again."""
        name = f"published{self.tally['kill_publisher']}"
        events = [event("job_finished", n, f"{name}-{n % 5}", job=str(n)) for n in range(LINES)]
        lines = [*map(json_line, events)]
        command = [*RESLEDGER, "publish", "--from", "-", "--to", self.log]
        doomed = await asyncio.create_subprocess_exec(*command, stdin=subprocess.PIPE)
        try:
            doomed.stdin.writelines(lines[: LINES // 2])

            async def has_begun():
                with suppress(LedgerError):
                    async with Client(self.fleet[0].url) as client:
                        return await client.rows(POOLS, worker=f"{name}-0")

            await eventually(has_begun)
            doomed.stdin.writelines(lines[LINES // 2 :])
            await asyncio.sleep(self.random.uniform(0, 0.05))
        finally:
            doomed.kill()
        assert await doomed.wait() == -signal.SIGKILL
        self.strike()
        self.unacknowledged.update(map(avro.encode, events))
        options = {"input": b"".join(lines), "capture_output": True, "timeout": 120}
        again = await asyncio.to_thread(subprocess.run, command, **options)
        assert (again.returncode, again.stderr) == (0, b"")
        self.acknowledged.update(map(avro.encode, events))

    async def choose_broker(self, role):
        """Once the last one has healed, as no cluster of three outlasts the loss of two."""
        if self.healing:
            await self.healing
        await self.brokers.in_sync()
        if role == "leader":
            number = await self.brokers.leader("chaos.events", self.random.randrange(PARTITIONS))
        else:  # Of the workers' group, or of one partition's transactions.
            name = self.random.choice(["workers", "workers", "owner-0"])
            number = await self.brokers.coordinator(f"chaos.{name}", name != "workers")
        self.strike()
        return number

    async def take_broker_away(self, role, how):
        number = await self.choose_broker(role)
        await asyncio.to_thread(how, number)
        await self.recover()
        self.strike()
        self.healing = asyncio.create_task(asyncio.to_thread(self.brokers.start, number))

    async def kill_leader(self):
        await self.take_broker_away("leader", self.brokers.kill)

    async def kill_coordinator(self):
        await self.take_broker_away("coordinator", self.brokers.kill)

    async def restart_broker(self):
        await self.take_broker_away("coordinator", self.brokers.stop)

    async def lose_disk(self):
        await self.take_broker_away("leader", self.brokers.lose_disk)

    async def pause_leader(self, role="leader"):
        with self.brokers.paused(await self.choose_broker(role)):
            await self.recover()
        self.strike()

    async def pause_coordinator(self):
        await self.pause_leader("coordinator")

    async def corrupt_checkpoint(self):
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
        """Wait until each partition has taken a new event, and every worker answers with it."""
        self.tally["probes"] += 1
        homes = {partition_of(f"probe{n}", PARTITIONS): f"probe{n}" for n in range(30)}
        job = str(self.tally["probes"])
        await self.publish([event("job_finished", 1, name, job=job) for name in homes.values()])
        wanted = Position(self.producer.position)

        async def all_answer():
            for worker in self.fleet:
                assert worker.process.poll() is None, worker.output
            return all([await self.ask(one, POOLS, min_position=wanted) for one in self.fleet])

        await eventually(all_answer, 2 * RECOVERY_SECONDS)
        self.outages[self.fault].append(seconds := time.monotonic() - self.struck_at)
        assert seconds < RECOVERY_SECONDS, f"the service was away for {seconds:.0f} s"

    async def publish(self, events):
        await self.producer.publish(*events)
        self.acknowledged.update(map(avro.encode, events))

    async def ask(self, asked, table, min_position=None, **where):
        known = Position(self.newest)
        try:
            async with Client(asked.url, patience=0) as client:
                page = await client.page(table, limit=10_000, min_position=min_position, **where)
        except LedgerError as error:  # A 503, or a worker that is dead or not yet listening.
            if not isinstance(error, Unavailable) and "no answer from" not in str(error):
                raise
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

    async def load_until_done(self):
        chance = Random(self.seed).random
        scheduler = DeltaScheduler(lambda *_: chance() < 0.002)
        cluster = simulate(replace(BUSY, workers=30, steps=10**6), self.seed)
        events = scheduler.report_on(cluster, STEP)
        while some := list(islice(events, 50)):
            await self.publish(some)
            if self.done.is_set():
                return
            await asyncio.sleep(0.25)

    async def run(self, plan):
        async with Producer(self.log, partitions=PARTITIONS) as self.producer:
            async with admin_client(parse_log(self.log)) as admin:
                topic = ConfigResource(
                    ConfigResourceType.TOPIC, "chaos.checkpoints", COMPACT_AT_ONCE
                )
                await admin.alter_configs([topic])
            for _ in range(3):
                self.launch()
            self.strike()
            async with asyncio.TaskGroup() as group:
                group.create_task(self.load_until_done())
                await self.recover()
                querying = group.create_task(self.query_for_ever())
                for number, fault in enumerate(plan, 1):
                    print(time.strftime("%T"), number, fault, flush=True)
                    self.fault = fault
                    await getattr(self, fault)()
                    await self.recover()
                    self.tally[fault] += 1
                    await asyncio.sleep(self.random.uniform(0, 1))
                querying.cancel()
                self.done.set()
            if self.healing:
                await self.healing
            self.strike()
            await self.recover()
        async with open_log_source(parse_log(self.log)) as source:
            for worker in self.fleet:
                async with Client(worker.url) as client:
                    assert (await verify(source, client)).difference is None
            await self.check_outputs(await self.check_answers(source))
        self.tally["events acknowledged"] = self.acknowledged.total()

    async def check_answers(self, source):
        ledger, logged = Ledger(PARTITIONS), Counter()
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
                for offset, logged_event in batch.events:
                    check(batch.partition, offset)
                    ledger.part(batch.partition).apply(offset, logged_event)
                    if batch.partition == 0 or not isinstance(logged_event, Round):
                        logged[avro.encode(logged_event)] += 1
                check(batch.partition, batch.end)
        assert not any(self.answers.values())
        assert not (self.acknowledged - logged).total(), "acknowledged events were lost"
        assert not (logged - self.acknowledged - self.unacknowledged).total(), (
            "events were repeated"
        )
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
        async with AIOKafkaConsumer(bootstrap_servers=self.brokers.servers, **options) as consumer:
            consumer.assign([TopicPartition(f"chaos.{name}", p) for p in range(PARTITIONS)])
            records = []
            while fetched := await consumer.getmany(timeout_ms=2000):
                records += [record for some in fetched.values() for record in some]
        return records


async def run_chaos(folder, plan, seed):
    with Brokers(folder, BROKER) as brokers, Workers(folder) as workers:
        chaos = Chaos(brokers, workers, seed)
        await chaos.run(plan)
    return chaos


@click.command(help=__doc__)
@click.option("--faults", default=200)
@click.option("--seed", default=1)
@click.option("--only", type=click.Choice(FAULTS), multiple=True, help="Leave the others out.")
@click.option("--keep", type=Path, help="An empty folder for the data and logs.")
def main(faults, seed, only, keep):
    logging.disable(logging.ERROR)
    random, kinds = Random(seed), list(only or FAULTS)
    plan = random.sample(kinds, len(kinds))[:faults]  # Every one, before any is repeated.
    plan += random.choices(kinds, [FAULTS[kind] for kind in kinds], k=faults - len(plan))
    with TemporaryDirectory() as folder:
        chaos = asyncio.run(run_chaos(keep or Path(folder), plan, seed))
    print("Passed:")
    for what, count in sorted(chaos.tally.items()):
        longest = f", back within {max(chaos.outages[what]):.0f} s" if what in FAULTS else ""
        print(f"{count:>9,} {what}{longest}")


if __name__ == "__main__":
    main()
