"""History as workers and `catch-up` keep it: whatever happens, it answers as a replay does."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from random import Random

import aiohttp
import duckdb
import pyarrow.parquet as pq
import pytest
from msgspec.structs import asdict

from resledger.api import Client
from resledger.projections import (
    CHANGES,
    EFFICIENCY,
    FIGURES,
    JOBS,
    POOLS,
    ROUNDS,
    RUNS,
    STATUSES,
    USAGE,
    UTILIZATION,
    Ledger,
    audit_events,
)
from resledger.projections.drift.verdict import Scope, conclude
from resledger.projections.history.audit import AUDIT, scope_of
from resledger.projections.history.digest import DIGESTS
from resledger.projections.history.question import Asked
from resledger.projections.history.rates import parse_rates
from resledger.schemas import BadInput, JobFinished, JobStarted, Unavailable, from_json
from resledger.schemas.events import JobAccounted
from resledger.schemas.times import SECOND, as_datetime
from resledger.streams import Producer
from resledger.streams.checkpoints import retained
from resledger.streams.checkpoints.store import OutputCheckpointStore
from resledger.streams.history import partition
from resledger.streams.history.folder import Folder, history_root
from resledger.streams.history.follower import Follower, in_thread
from resledger.streams.history.local import open_history
from resledger.streams.log.address import EventsFile, parse_log
from resledger.streams.log.open import open_storage
from resledger.streams.replay import auditing, timeline
from resledger.streams.replay.reader import open_log_source, open_source
from resledger.streams.replay.replay import WHOLE_LOG
from resledger.streams.simulation.cluster import DEFAULT_START, STEP, Workload, simulate
from resledger.streams.simulation.faulty_scheduler import DeltaScheduler
from resledger.streams.util.tasks import race
from resledger.streams.worker.catch_up import catch_up
from resledger.streams.worker.commit import Committer
from resledger.streams.worker.owned_shards import OwnedShards

from histories import answer, empty_history, feed
from support import RESLEDGER, ROOT, ask, event, eventually, run


def story(seed=1, workers=6, steps=60):
    """A faulty cluster, in which half of the runs get a record a while after their end."""
    random = Random(seed)
    scheduler = DeltaScheduler(lambda cause, _: random.random() < 0.01)
    shape = Workload(
        workers, steps, jobs_per_worker=3, job_steps=8, burst_tasks=3, rejoin_chance=0.02
    )
    events, began, due = [], {}, []
    for one in scheduler.report_on(simulate(shape, seed), STEP):
        events.append(one)
        if isinstance(one, JobStarted):
            began[one.worker, one.job] = one
        elif isinstance(one, JobFinished) and random.random() < 0.5:
            due.append((began[one.worker, one.job], one.at))
        if len(due) > 20:
            first, end = due.pop(0)
            span = first.at - SECOND, end - SECOND
            events.append(JobAccounted(one.at, first.worker, first.job, *span, first.reserved))
    return events


STORY = story()
MIDDLE = DEFAULT_START + 30 * STEP


async def publish(log, events):
    async with Producer(log) as producer:
        return await producer.publish(*events)


def folder(log):
    return history_root(parse_log(log))


async def digests(log):
    async with open_log_source(parse_log(log)) as source, open_history(source) as history:
        return history.ask(DIGESTS, Asked())


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tests" / "verdicts").glob("*.jsonl")), ids=lambda p: p.stem
)
async def test_an_audit_from_history_is_a_replays(path):
    async with open_source(EventsFile(path)) as source:
        events = [one for _, one in source.numbered()]
        middle = sorted(one.at for one in events)[len(events) // 2]
        with empty_history() as history:
            feed(history, events, range(0, len(events), 1 + len(events) // 3))
            for asked in Asked(unconfirmed=True), Asked(middle), Asked(0, middle, resource="cpu"):
                replayed = await auditing.audit(source, scope_of(asked), WHOLE_LOG)
                assert conclude(*history.ask(AUDIT, asked)) == replayed


async def test_history_kept_in_many_steps_is_merged_and_can_be_read_directly(embedded_log):
    await publish(embedded_log, STORY)
    async with open_storage(parse_log(embedded_log)) as (log, _):
        end = (await log.ends())[0]
        for offset in [*range(0, end, end // 20), end]:
            follower = await Follower.open(log, 0)
            await follower.advance(offset)
            await follower.commit()
    assert len(list((folder(embedded_log) / "runs").iterdir())) < 8
    files = list((folder(embedded_log) / "runs").iterdir())
    assert len({pq.read_metadata(one).created_by for one in files}) == 2  # Merged, and not.
    assert len({str(pq.read_schema(one)) for one in files}) == 1
    assert await digests(embedded_log) == answer(DIGESTS, STORY)
    ended = "SELECT sum(weight * reserved) AS total FROM {} WHERE NOT ongoing"
    ((total,),) = duckdb.sql(ended.format(f"'{folder(embedded_log)}/runs/*.parquet'")).fetchall()
    assert ask("sql", embedded_log, ended.format("runs")) == [{"total": total}]


async def test_rows_that_nearly_fill_their_room_are_written_between_checkpoints(
    embedded_log, monkeypatch
):
    ends = await publish(embedded_log, STORY)
    async with open_storage(parse_log(embedded_log), write=True) as storage:
        owned, store = OwnedShards(storage), OutputCheckpointStore(storage.outputs)
        await owned.adopt([0], store)
        async for batch in storage.log.read(owned.position, ends):
            await owned.fold_one(batch)
        history, committer = owned.held[0].history, Committer(owned, store)
        room = partition.ROWS_IN_MEMORY * history.fill / 0.9
        monkeypatch.setattr(partition, "ROWS_IN_MEMORY", room)

        async def is_written():
            return not history.fill

        assert 0.8 < history.fill < 1
        await race(committer.run(checkpoint_seconds=3600), eventually(is_written))
        await committer.commit()
    assert await digests(embedded_log) == answer(DIGESTS, STORY)


async def test_a_stop_is_not_lost_when_the_write_that_it_waits_for_fails():
    began, cancelled = threading.Event(), threading.Event()

    def write():
        began.set()
        cancelled.wait()
        raise OSError("the disk is full")

    async def carry_on():
        with suppress(OSError):  # As a stream worker does.
            await in_thread(write)
        await asyncio.sleep(5)

    task = asyncio.create_task(carry_on())
    await asyncio.to_thread(began.wait)
    task.cancel()
    cancelled.set()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_commands_answer_as_a_replay_does_after_catch_up_and_reset_discards_it(log, tmp_path):
    def answers(source):
        audit = ask("audit", source, "--since", MIDDLE // SECOND, status=3)
        return audit, ask("usage", source, "--by", "account,worker"), ask("changes", source)

    await publish(log, STORY[:1000])
    assert str(folder(log)) in run("catch-up", "--from", log).stdout
    await publish(log, STORY[1000:])
    kept = answers(log)
    assert "rows equal the replay" in run("verify", "--from", log, "--local").stdout
    run("reset", "--from", log)
    assert not folder(log).exists()
    assert kept == answers(log)


async def test_history_is_used_and_verify_finds_a_wrong_row(embedded_log):
    await publish(embedded_log, STORY)
    run("catch-up", "--from", embedded_log)
    (runs,) = (folder(embedded_log) / "runs").iterdir()
    right = runs.read_bytes()
    for name in b"bio", b"chem", b"astro":  # Some are stored as they are, and some compressed.
        runs.write_bytes(runs.read_bytes().replace(name, name.upper()))
    assert runs.read_bytes() != right
    assert "`resledger reset`" in run("usage", "--from", embedded_log, status=1).stderr
    kept = Folder(parse_log(embedded_log), 0, None)  # As if it had been written wrongly.
    head = kept.read_head()
    head.files = [kept.measured(one) for one in head.files]
    kept.commit(head)
    said = run("verify", "--from", embedded_log, "--local", status=3).stdout
    assert "first difference is in the history of runs/n" in said


@pytest.mark.parametrize("damage", ["file", "head", "another log"])
async def test_history_that_cannot_be_trusted_is_passed_over(embedded_log, damage):
    events = STORY[:600]
    await publish(embedded_log, events)
    run("catch-up", "--from", embedded_log)
    if damage == "file":
        next((folder(embedded_log) / "runs").iterdir()).unlink()
    elif damage == "head":
        head = folder(embedded_log) / ".heads" / "0"
        head.write_bytes(head.read_bytes()[:-1] + b"?")
    else:
        Path(embedded_log).unlink()
        await publish(embedded_log, events := story(2)[:700])
    assert await digests(embedded_log) == answer(DIGESTS, events)


# It dies just before its Nth rename or deletion of a file.
KILLED = """
import os, signal, sys
from resledger.cli.main import main
left = int(sys.argv.pop(1))
def count(name, arguments):
    global left
    if name in ("os.rename", "os.remove") and "-history" in str(arguments[0]):
        left -= 1
        left or os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count)
main()
"""


async def test_a_kill_at_any_point_leaves_it_right(embedded_log):
    for step in range(1, 8):  # So that the next commit merges.
        await publish(embedded_log, STORY[100 * (step - 1) : 100 * step])
        async with open_storage(parse_log(embedded_log), write=True) as storage:
            await catch_up(storage, await storage.log.ends(), None)
    await publish(embedded_log, STORY[700:800])
    wanted, kept = answer(DIGESTS, STORY[:800]), Path(embedded_log).parent
    before = shutil.copytree(kept, kept.with_name("before"))
    for point in range(1, 100, 7):
        command = [sys.executable, "-c", KILLED, str(point), "catch-up", "--from", embedded_log]
        if subprocess.run(command, capture_output=True).returncode != -signal.SIGKILL:
            break
        assert await digests(embedded_log) == wanted
        async with open_storage(parse_log(embedded_log), write=True) as storage:
            follower = await Follower.open(storage.log, 0)
            await follower.advance((await storage.log.ends())[0])
            await follower.commit()
        files = f"SELECT count(*) FROM '{folder(embedded_log)}/reports/*.parquet'"
        assert duckdb.sql(files).fetchall() == [
            (sum(r.rows for r in wanted if r.table == "reports"),)
        ]
        shutil.rmtree(kept)
        shutil.copytree(before, kept)
    assert 20 < point < 90


async def test_a_timeline_from_a_milestone_is_the_same(embedded_log, monkeypatch):
    monkeypatch.setattr(retained, "_LEAST_RECORDS", 200)
    foci = [timeline.Focus("n2", context=3), timeline.Focus("n3", around=MIDDLE, fold_rounds=True)]
    for first in range(0, len(STORY), 300):
        await publish(embedded_log, STORY[first : first + 300])
        async with open_storage(parse_log(embedded_log), write=True) as storage:
            await catch_up(storage, await storage.log.ends(), None)
    foci += [timeline.Focus(one.worker, one, context=2) for one in audit_events(STORY).episodes]

    async def timelines():
        async with open_log_source(parse_log(embedded_log)) as source:
            assert await timeline.saved_shard(source, WHOLE_LOG, "n3", MIDDLE) or not seeks
            found = [await timeline.read_timeline(source, WHOLE_LOG, focus) for focus in foci]
        return [(one.entries, one.folded) for one in found]

    seeks = True
    sought = await timelines()
    run("reset", "--from", embedded_log)
    seeks = False
    assert sought == await timelines()


async def test_a_service_answers_every_question_as_a_replay_does(log, workers):
    await publish(log, STORY[:1000])
    service = workers.service(log, "--checkpoint-every", 2)
    position = await publish(log, STORY[1000:])
    rates, many = parse_rates("cpu = 0.5"), [f"n{n}" for n in range(2, 3000)]
    questions = [
        (USAGE, {"by": ("user", "worker"), "bucket": "hour", "rates": rates}, {}),
        (USAGE, {"by": ("account",), "rollup": True}, {"worker": many, "account": ["ml", None]}),
        (UTILIZATION, {"by": ("partition",)}, {}),
        (EFFICIENCY, {"by": ("job",), "top": 5}, {}),
        (RUNS, {}, {"worker": ["n1", "n4"]}),
        (STATUSES, {}, {}),
        (FIGURES, {"points": 7}, {"worker": ["n2"]}),
        (CHANGES, {}, {}),
    ]
    async with Client(service[-1].url) as client:
        for question, asked, where in questions:
            served = await client.ask(question, min_position=position, **asked, **where)
            assert served == answer(question, STORY, where=where, **asked) != [], question.name
        audit = await client.audit(since=as_datetime(MIDDLE))
        async with open_log_source(parse_log(log)) as source:
            replayed = await auditing.audit(source, Scope(since=MIDDLE), WHOLE_LOG)
        assert asdict(replayed).items() <= asdict(audit).items()
        worst = audit.episodes[audit.faults[0].episodes[0]]
        key = {name: getattr(worst, name) for name in ("resource", "basis", "first_seen")}
        explained = await client.explain(worst.worker, **key)
        assert (explained.episode, explained.sentence is None) == (worst, False)
        with pytest.raises(BadInput, match="of one worker"):
            await client.ask(FIGURES)
    assert ask("usage", service[0].url, "--by", "user") == ask("usage", log, "--by", "user")
    run("verify", "--from", log, "--service", service[0].url)
    if len(service) == 2:  # The other takes over its partitions, and derives their history.
        service[0].kill()
        shutil.rmtree(folder(log))
        async with Client(service[1].url, patience=60) as client:
            assert await client.ask(USAGE, by="user") == answer(USAGE, STORY, by=("user",))


async def test_tables_take_a_moment_several_values_and_an_order(embedded_log, workers):
    position = await publish(embedded_log, STORY)
    url = workers.start(embedded_log).url
    then = Ledger().fold(one for one in STORY if one.at <= MIDDLE)
    async with Client(url) as client, aiohttp.ClientSession(url) as http:
        pools = await client.rows(POOLS, min_position=position)
        for table in POOLS, JOBS, ROUNDS:
            assert await client.rows(table, at=as_datetime(MIDDLE)) == then.rows(table)
        assert await client.row(POOLS, "n1", at=as_datetime(MIDDLE)) == then.rows(POOLS)[0]
        assert await client.rows(ROUNDS, dated=then.rows(ROUNDS)[1].at) == then.rows(ROUNDS)[1:2]
        assert await client.rows(POOLS, worker=["n4", "n2", "n9"]) == [pools[1], pools[3]]
        first = await client.page(POOLS, sort="-in_use.mem", limit=4)
        rest = await client.page(POOLS, sort="-in_use.mem", cursor=first.next)
        assert first.rows + rest.rows == sorted(pools, key=lambda one: -one.in_use.get("mem", 0))

        async def get(path):
            async with http.get(path) as response:
                return await response.text()

        page = json.loads(
            await get("/v1/usage?by=worker&hosts=n[1-5]&sort=-worker&limit=2&cursor=~2")
        )
        assert ([r["worker"] for r in page["rows"]], page["next"], page["total"]) == (
            ["n3", "n2"],
            "~4",
            5,
        )
        latest = max(one.at for one in STORY if hasattr(one, "worker"))
        assert (
            from_json(
                {
                    "type": "round",
                    "round": 0,
                    "at": json.loads(await get("/v1/clock"))["latest_event_at"],
                }
            ).at
            == latest
        )
        worst = (await client.audit()).episodes[0]
        lines = (await get(f"/v1/export?worker={worst.worker}")).splitlines()
        assert worst.peak in [one.peak for one in audit_events(map(json.loads, lines)).episodes]


async def test_a_worker_serves_its_tables_while_history_is_lacking(embedded_log, workers, tmp_path):
    await publish(embedded_log, STORY[:1000])
    run("catch-up", "--from", embedded_log)
    shutil.rmtree(folder(embedded_log))
    Path(f"{embedded_log}-history").write_text("in the way")
    (spare := tmp_path / f"resledger-{os.getuid()}").symlink_to(tmp_path)  # As a stranger might.
    env = os.environ | {"TMPDIR": str(tmp_path)}
    position = await publish(embedded_log, STORY[1000:])
    worker = workers.start(embedded_log, env=env).wait_for("cannot be kept")
    async with Client(worker.url, patience=0) as client:
        assert await client.rows(POOLS, min_position=position) == Ledger().fold(STORY).rows(POOLS)
        with pytest.raises(Unavailable, match="history of partition 0 cannot be kept"):
            await client.ask(USAGE)
    worker.stop()
    spare.unlink()
    wanted = answer(USAGE, STORY, by=("account",))
    worker = workers.start(embedded_log, env=env).wait_for(f"History is kept in {spare}")
    async with Client(worker.url) as client:
        assert await client.ask(USAGE) == wanted
        assert spare.stat().st_mode & 0o777 == 0o700
        shutil.rmtree(spare)
        assert await client.ask(USAGE) == wanted
        for damage in Path.unlink, lambda path: path.write_bytes(bytes(path.stat().st_size)):
            damage(next(spare.glob("*/runs/*")))
            assert await client.ask(USAGE) == wanted


def test_a_user_with_no_home_has_a_folder(monkeypatch, tmp_path):
    for name in "HOME", "XDG_STATE_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert folder("kafka://127.0.0.1:1/prod").is_relative_to(tmp_path)


async def test_history_tells_no_more_people_than_the_log_does(embedded_log):
    await publish(embedded_log, [event("worker_status", 1, status="CLOSED")])
    Path(embedded_log).chmod(0o640)
    run("catch-up", "--from", embedded_log)
    assert folder(embedded_log).stat().st_mode & 0o777 == 0o750
    await publish(embedded_log, [event("worker_status", 2, status="OK")])
    Path(embedded_log).chmod(0o600)
    owner = (1234, 4321) if os.getuid() == 0 else (os.getuid(), os.getgid())
    os.chown(embedded_log, *owner)
    run("catch-up", "--from", embedded_log)
    status = folder(embedded_log).stat()
    assert (status.st_mode & 0o777, status.st_uid, status.st_gid) == (0o700, *owner)


async def test_history_may_be_a_link_and_have_a_bracket_in_its_path(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    await publish(log := str(tmp_path / "a[1].db"), STORY[:300])
    Path(f"{log}-history").symlink_to(disk)
    run("catch-up", "--from", log)
    longest = "SELECT max(ended_at - started_at) AS longest FROM runs"
    command = [*RESLEDGER, "sql", "--from", log, longest, "--format", "parquet"]
    written = subprocess.run(command, capture_output=True, check=True).stdout
    assert pq.read_table(BytesIO(written)).to_pylist() == ask("sql", log, longest)
    run("reset", "--from", log)
    assert not list(disk.iterdir())
