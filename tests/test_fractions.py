"""Fractions add up exactly, print as they were meant, and leave no drift as residue."""

import csv
import json
import re
from decimal import Decimal, localcontext
from urllib.request import urlopen

import pytest
from msgspec.structs import replace

from resledger.api.client import Client
from resledger.projections import (
    ACCOUNTS,
    DRIFT,
    FINDINGS,
    HISTORY,
    JOBS,
    PARTITIONS,
    POOLS,
    REPORTS,
    Ledger,
    audit_events,
)
from resledger.projections.tables.fit import FIT, NEED, FitRequest, parse_need
from resledger.schemas import BadInput, JobStarted, avro, decode, encode, from_json, to_json
from resledger.schemas.bulk_decode import decode_many
from resledger.streams import Producer
from resledger.streams.outputs import episode_message, pool_message

from scoring import SCHEDULERS, harmful, names
from support import Workers, ask, event, run


def start(at, job, **reserved):
    return event("job_started", at, job=job, reserved=reserved, account="ml")


def reports(since, count=3, **in_use):
    return [event("pool_reported", since + 10 * n, in_use=in_use) for n in range(count)]


LEAK = [
    event("partition_defined", 0, partition="p", workers=["n1"]),
    event("worker_declared", 0, capacity={"cpu": "1500m", "gpu": 1, "mem": "4G"}),
    start(1, "a", cpu=0.1, gpu=0.5, mem="1G"),
    start(1, "b", cpu="200m"),
    start(1, "c", cpu="137m"),
    *reports(10, 1, cpu=0.1 + 0.2 + 0.137),
    event("job_finished", 11, job="c"),
    *reports(20, cpu=0.1 + 0.2 + 0.137),
]


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        *((0.5, "0.5"), ("250m", "0.25"), ("0.10", "0.1"), (Decimal("2.000"), "2"), ("2000m", "2")),
        *((1 / 3, "0.333333"), (0.9999999999999999, "1"), (-1e-17, "0"), ("1.0E-4", "0.0001")),
        *((1e-6, "0.000001"), ("4G", "4294967296"), ("1M", "1048576"), (2**53 - 1, str(2**53 - 1))),
        ("9007199254740990.000001", "9007199254740990.000001"),
    ],
)
def test_an_amount_is_read_as_it_was_meant_by_every_way_in(given, meant):
    typed = JobStarted(1, "n1", "a", {"cpu": given})
    with localcontext(prec=3):  # A program's own setting.
        record, [row] = encode(typed), Ledger().fold([typed]).rows(JOBS)
        by_json = from_json(json.loads(json.dumps(to_json(typed))))
        for one in decode(record), decode_many([record] * 100)[0], by_json, row:
            amount = one.reserved["cpu"]
            assert (str(amount), type(amount)) == (meant, Decimal if "." in meant else int)
    assert avro.all_schemas()[record[:10]].version == (2 if "." in meant else 1)


def test_tables_hold_exact_sums():
    ledger = Ledger().fold(LEAK)
    in_use = {"cpu": Decimal("0.3"), "gpu": Decimal("0.5"), "mem": 1 << 30}
    assert [ledger.rows(table)[0].in_use for table in (POOLS, PARTITIONS, ACCOUNTS)] == [in_use] * 3
    assert ledger.rows(PARTITIONS)[0].free == {"cpu": Decimal("1.2"), "gpu": 0.5, "mem": 3 << 30}
    for row in ledger.rows(REPORTS)[0], ledger.rows(HISTORY)[-1]:
        assert (row.ledger, row.reported) == (Decimal("0.3"), Decimal("0.437"))
    [episode] = ledger.rows(DRIFT, peak="0.137")
    assert (episode.cause, episode.job) == ("missed-release", "c")
    [pool] = ledger.fold([start(50, "d", gpu=0.5)]).rows(POOLS)
    assert type(pool.in_use["gpu"]) is int


def test_the_largest_figures_survive_beside_fractions():
    most = 2**53 - 1
    ledger = Ledger().fold([start(1, "a", cpu=most), *reports(2, cpu=2**70)])
    assert [(one.ledger, one.reported) for one in ledger.rows(HISTORY)] == [(most, 2**63 - 1)] * 3
    [pool] = ledger.fold([start(50, "b", cpu=1e-6)]).rows(POOLS)
    assert str(pool.in_use["cpu"]) == f"{most}.000001"


def test_output_topics_keep_their_unit():
    def published(events):
        record = pool_message(Ledger().fold(events).shards[0], "n1")[2]
        return avro.all_schemas()[record[:10]].version, avro.unpack(record)[1]["in_use"]

    assert published([start(1, "a", cpu=0.5), start(1, "b", cpu=1.5)]) == (1, {"cpu": 2})
    assert published([start(1, "a", cpu=0.1, gpu=2)]) == (2, {"cpu": Decimal("0.1"), "gpu": 2})
    printed = json.loads(run("schemas", "pool.v1").stdout)
    assert avro.header_for(printed) == avro.headers_of("pool")[0]
    episode = avro.unpack(episode_message(0, Ledger().fold(LEAK).rows(DRIFT)[0])[2])[1]
    assert episode["peak"] == episode["steps"][0]["amount"] == Decimal("0.137")


@pytest.mark.parametrize(("size", "jobs"), [(1 / 3, 3), (2 / 3, 900), (0.1, 500), (1 / 3, 6000)])
def test_residue_is_no_drift_and_a_leak_is(size, jobs):
    counter = 0.0
    for _ in range(jobs):
        counter += size
    events = [start(1, str(n), gpu=size) for n in range(jobs)]
    audit = audit_events([*events, *reports(10, gpu=counter)])
    assert (audit.episodes, audit.unconfirmed_runs, audit.reports_compared) == ([], 0, 3)
    if jobs < 1000:
        [episode] = audit_events([*events, *reports(10, gpu=counter + 0.001)]).episodes
        assert float(episode.peak) == pytest.approx(0.001, abs=jobs / 2e6)


@pytest.mark.parametrize("leaks", [False, True])
def test_the_residue_of_a_counter_of_terabytes_is_no_drift_even_once_it_is_idle(leaks):
    sizes, counter, events = [33.3 * 2**30] * 100 + [70.1 * 2**30] * 100, 0.0, []
    for job, size in enumerate(sizes):
        counter += size
        events += [start(job, str(job), ram=size), *reports(job + 0.5, 1, ram=counter)]
    for job, size in enumerate(sizes):
        counter -= 0 if leaks and job == 150 else size
        events += [
            event("job_finished", 300 + job, job=str(job)),
            *reports(300.5 + job, 1, ram=counter),
        ]
    assert abs(counter) > 0.01
    episodes = audit_events([*events, *reports(600, ram=counter)]).episodes
    assert [float(one.peak) for one in episodes] == [pytest.approx(sizes[150])] * leaks


def test_leaks_too_small_to_see_show_once_they_add_up():
    events = [one for n in range(9) for one in reports(10 * n, 1, cpu=0.0001 * n)]
    [episode] = audit_events(events).episodes
    assert episode.first_seen.timestamp() == 50


def test_thousandths_taken_for_whole_cores_are_a_wrong_unit():
    events = [*reports(0, 1, cpu=0), start(1, "a", cpu="250m"), *reports(10, cpu=250)]
    [episode] = audit_events(events).episodes
    assert (episode.cause, episode.peak) == ("wrong-unit", Decimal("249.75"))


def divided(one, by):
    """The same event from a scheduler that counts CPUs in floats, and `by` times as coarsely."""

    def convert(value, of=None):
        if isinstance(value, dict):
            return {key: convert(part, of if of == "cpu" else key) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return [convert(part) for part in value]
        return value / by if of == "cpu" and type(value) is int else value

    return convert(to_json(from_json(one) if isinstance(one, dict) else one))


@pytest.mark.parametrize("mode", ["healthy", "orderly", "flawed"])
@pytest.mark.parametrize("scheduler", ["simulator", "queue"])
def test_thirds_get_the_verdicts_of_whole_amounts(scheduler, mode):
    def verdicts(events):
        episodes = harmful(audit_events(events))
        return {(e.worker, e.resource, e.first_seen, e.cause): names(e) for e in episodes}

    for seed in range(1):
        events = SCHEDULERS[scheduler](mode, seed)[0]
        whole, thirds = verdicts(events), verdicts(divided(one, 3) for one in events)
        assert thirds.keys() == whole.keys()
        # Three thirds are a rounder number than 3, so they may prove less.
        assert all(thirds[key] <= whole[key] for key in whole)


def test_rounding_overloads_nothing_and_shares_of_a_device_are_no_finding():
    def findings(count):
        sixth = event("job_started", 1, job="a", reserved={"gpu": 1 / 6}, devices={"gpu": ["0"]})
        worker = event("worker_declared", 0, capacity={"gpu": 1}, devices={"gpu": ["0"]})
        ledger = Ledger().fold([worker, *(replace(sixth, job=str(n)) for n in range(count))])
        return [one.detail for one in ledger.rows(FINDINGS)]

    assert findings(6) == []
    assert findings(7) == ["7 jobs hold gpu 0", "gpu in use is 1.166669 of 1"]


@pytest.mark.parametrize(
    ("need", "reason"),
    [
        ("gpu=0.5,cpu=1200m", None),
        ("gpu=0.501", "gpu needs 0.501 and has 0.5 free"),
        ("cpu=1250m", "cpu needs 1.25 and has 1.2 free"),
    ],
)
def test_fit_takes_fractions(need, reason):
    query = FIT.query({}, arguments=FitRequest("ml", "p", parse_need(need), 0))
    assert [row.reason for row in Ledger().fold(LEAK).answer(query)] == [reason]


@pytest.mark.parametrize("need", ["mem=1500m", "cpu=1, Memory = 1 m ,gpu=1"])
def test_thousandths_of_bytes_are_no_need(need):
    assert not re.fullmatch(NEED, need)
    with pytest.raises(BadInput):
        parse_need(need)


async def test_commands_files_and_the_service_show_fractions(tmp_path):
    log = tmp_path / "ledger.db"
    async with Producer(log) as producer:
        position = await producer.publish(*LEAK)
    run("publish", "--from", log, "--to", tmp_path / "copy.avro")
    run("publish", "--from", tmp_path / "copy.avro", "--to", copy := tmp_path / "copy.jsonl")
    assert '"reserved":{"cpu":0.1,"gpu":0.5,"mem":1073741824}' in copy.read_text()
    assert ",0.3,0.5,1073741824," in run("pools", "--from", copy, "--format", "csv").stdout
    shares = run("utilization", "--from", log, "--until", 10, "--format", "csv").stdout
    assert next(csv.DictReader(shares.splitlines()))["share.gpu"] == "0.45"
    explained = run("explain", "n1", "--from", log).stdout
    assert "off by up to cpu +0.137" in explained
    assert re.search(r"0\.3 +0\.437 +\+0\.137 +pool_reported", explained)
    [usage] = ask("usage", log, "--by", "account", "--until", 12)
    assert usage["reserved_seconds"] == {"cpu": 4.67, "gpu": 5.5, "mem": 11 << 30}
    with Workers(tmp_path) as workers:
        async with Client(url := workers.start(log).url) as client:
            [episode] = await client.rows(DRIFT, peak=Decimal("0.137"), min_position=position)
            assert episode.steps[0].amount == Decimal("0.137")
            assert (await client.fit("ml", "p", {"gpu": 0.5, "cpu": Decimal("1.2")}))[0].fits
        pools = json.load(urlopen(f"{url}/v1/tables/pools"))["rows"]
        assert pools[0]["in_use"] == {"cpu": 0.3, "gpu": 0.5, "mem": 1 << 30}
        schemas = json.load(urlopen(f"{url}/v1/openapi.json"))["components"]["schemas"]
        peak = schemas["Episode"]["properties"]["peak"]
        assert {one["type"] for one in peak["anyOf"]} == {"integer", "number"}
