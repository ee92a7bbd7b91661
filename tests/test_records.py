"""The scheduler's own records of runs, and the usage that they correct."""

import csv
import json
from collections import Counter
from itertools import permutations
from random import Random

import pytest

from resledger.projections.history.listings import CHANGES, NAMES, RUNS
from resledger.projections.history.usage import USAGE
from resledger.schemas import from_json, to_json

from histories import answer
from support import event, run


def start(at, cpu=1, job="7", **more):
    more = {"account": "ml", "estimated": True, **more}
    return event("job_started", at, job=job, reserved={"cpu": cpu}, **more)


def resize(at, cpu=1, **more):
    return event("job_resized", at, job="7", reserved={"cpu": cpu}, **more)


def finish(at, job="7"):
    return event("job_finished", at, job=job)


def tick(at, cpu):
    return event("rusage", at, usage={"cpu": {"7": cpu}})


def record(first, last, cpu=10, at=1000, pauses=(), job="7", **more):
    suspensions = [{"start": a, "end": b} for a, b in pauses]
    fields = {"start": first, "end": last, "reserved": {"cpu": cpu}, "suspensions": suspensions}
    return event("job_accounted", at, job=job, **fields, **more)


def account(name, parent=None):
    return from_json({"type": "account_defined", "at": 0, "account": name, "parent": parent})


def cpu(events, writes=(), **asked):
    """Seconds reserved, charged and estimated."""
    rows = answer(USAGE, events, writes, until=2000_000_000, **asked)
    figures = "reserved_seconds", "charged_seconds", "estimated_seconds"
    return tuple(sum(getattr(row, one).get("cpu", 0) for row in rows) for one in figures)


LOST = event("resync", 400, complete=True, jobs=[])
RELISTED = event(
    "resync", 400, complete=True, jobs=[{"job": "7", "reserved": {"cpu": 1}, "started_at": 300}]
)
RUN = [start(100), finish(200)]

# A record's CPU-seconds count in tens, and an estimate's in ones.
CASES = {
    "no record": (RUN, [], 100, 100),
    "no estimate": ([], [record(100, 200)], 1000, 0),
    "a late poll": ([start(105), finish(230)], [record(100, 200)], 1000, 0),
    "a sliver": ([start(90), finish(200)], [record(100, 200)], 1000, 0),
    "more than a sliver": ([start(89), finish(200)], [record(100, 200)], 1011, 11),
    "still open": ([start(100)], [record(100, 200)], 1000, 0),
    "lost later": ([start(100), LOST], [record(100, 200)], 1000, 0),
    "continued": ([start(100), finish(230)], [record(100, 200, continued=True)], 1030, 30),
    "continued and open": ([start(100)], [record(100, 200, continued=True)], 2800, 1800),
    "a shrink": (RUN, [record(100, 150, continued=True), record(150, 200, 20)], 1500, 0),
    "two with one start": (RUN, [record(100, 150, continued=True), record(100, 200, 20)], 2500, 0),
    "superseded": (RUN, [record(100, 900, 70), record(100, 200)], 1000, 0),
    "a requeue is given back": ([*RUN, start(300), finish(350)], [record(100, 900), record(100, 200)], 1050, 50),
    "repeated": (RUN, [record(100, 200)] * 2, 1000, 0),
    "empty": (RUN, [record(100, 100)], 0, 0),
    "impossible": (RUN, [record(200, 100)], 100, 100),
    "suspensions": (RUN, [record(100, 200, pauses=[(90, 110), (150, 170), (160, 180), (195, 300), (140, 120)])], 550, 0),
    "a requeue that only a resync shows": ([start(100), RELISTED, finish(500)], [record(100, 200)], 1200, 200),
    "requeues": ([start(0), start(100), start(200), finish(250)], [record(100, 200)], 1150, 150),
}  # fmt: skip


@pytest.mark.parametrize(("seen", "records", "reserved", "estimated"), CASES.values(), ids=CASES)
def test_a_record_corrects_the_estimate_wherever_it_lies(seen, records, reserved, estimated):
    for place in range(len(seen) + 1):
        events = [*seen[:place], *records, *seen[place:]]
        for writes in (), range(len(events)):
            assert cpu(events, writes) == (reserved, reserved, estimated), (place, writes)


def test_the_charge_under_a_record_adds_the_overage_within_its_time():
    seen = [start(100, 2), tick(110, 5), tick(190, 3), finish(230)]
    for writes in (), range(5):
        for size, above in (2, 220), (1, 220 + 80), (4, 70), (10, 0):
            paused = record(100, 200, size, pauses=[(120, 130)])
            assert cpu([*seen, paused], writes) == (90 * size, 90 * size + above, 0)


def test_a_record_is_superseded_by_date_and_not_by_order():
    wrong, right = record(0, 100, 8, at=110, account="a"), record(0, 100, 2, at=500, account="b")
    for events in [right, wrong], [wrong, right, wrong]:
        for writes in (), range(3):
            assert cpu(events, writes) == (200, 200, 0)
            assert [one.name for one in answer(NAMES, events, writes, by=("account",))] == ["b"]


def test_a_run_is_not_charged_for_samples_that_outlasted_the_one_before():
    first = [start(100), tick(110, 5), tick(130, 1), finish(120)]
    events = [*first, start(125), tick(150, 2), finish(200)]
    assert cpu(events) == (95, 95 + 40 + 50, 95)
    assert cpu(events, since=126_000_000) == (74, 74 + 50, 74)
    assert cpu([*events, record(125, 200, 1)]) == (95, 95 + 40 + 50, 20)


@pytest.mark.parametrize("seed", range(5))
def test_the_charge_is_the_same_in_pieces(seed):
    random, events = Random(seed), []
    for now in range(9000, 400_000, 2000):
        at, size = now - random.choice([0, 0, 3000, 7000]), random.randint(1, 4)
        paused = resize(at, size, suspended=random.random() < 0.3)
        events.append(random.choice([start(at, size), finish(at), paused, *[tick(at, size)] * 4]))
    (whole,), hours = answer(USAGE, events), answer(USAGE, events, bucket="hour")
    charged = sum(one.charged_seconds["cpu"] for one in hours)
    assert charged == whole.charged_seconds["cpu"] > whole.reserved_seconds["cpu"]


def test_a_requeue_that_a_resync_shows_keeps_its_charge():
    assert cpu([start(100), tick(150, 3), RELISTED, finish(500)]) == (400, 400 + 700, 400)


def test_a_record_has_its_own_labels_and_else_the_estimates():
    events = [start(100, user="ann", qos="low"), finish(200), record(100, 200, qos="high")]
    for order in permutations(range(3)):
        if order.index(0) < order.index(1):
            (row,) = answer(USAGE, [events[n] for n in order], range(3), by=("user", "qos"))
            assert (row.user, row.qos, row.reserved_seconds) == ("ann", "high", {"cpu": 1000})


def test_a_suspended_job_is_not_billed_and_billed_amounts_count():
    events = [
        start(0, 2, billed={"billing": 7}, estimated=False),
        tick(5, 3),
        resize(10, 2, suspended=True),
        resize(50, 2),
        finish(60),
    ]
    (row,) = answer(USAGE, events)
    assert row.reserved_seconds == {"billing": 140, "cpu": 40}
    assert (row.charged_seconds["cpu"], row.estimated_seconds) == (55, {})


@pytest.mark.parametrize("place", range(4))
def test_only_machines_count_whenever_they_are_declared(place):
    on_counter = [from_json(to_json(one) | {"worker": "ml"}) for one in [*RUN, record(0, 9)]]
    declared = to_json(event("worker_declared", 0, "ml", capacity={})) | {"kind": "account"}
    on_counter.insert(place, from_json(declared))
    assert cpu([*on_counter, *RUN], range(4)) == (100, 100, 100)


def test_a_counters_changes_have_its_kind():
    declared = [event("worker_declared", 0, name, capacity={}) for name in ("ml", "n1")]
    events = [account("ml"), from_json(to_json(declared[0]) | {"kind": "account"}), declared[1]]
    for where, kinds in ({}, ["account", "account", "worker"]), ({"worker": ("ml",)}, ["account"]):
        assert [row.kind for row in answer(CHANGES, events, [1], where=where)] == kinds


def test_a_rollup_counts_an_account_in_each_above_it_once():
    tree = [account("ml", "science"), account("bio", "science"), account("science", "root")]
    cycle = [account("a", "b"), account("b", "a")]
    jobs = [start(0, n, name, account=name) for name, n in [("ml", 1), ("bio", 2), ("a", 4)]]

    def totals(**more):
        asked = {"by": ("account",), "until": 1_000_000, "rollup": True, **more}
        rows = answer(USAGE, [*tree, *cycle, *jobs], **asked)
        return {(row.account, row.parent): row.reserved_seconds["cpu"] for row in rows}

    below = {("bio", "science"): 2, ("ml", "science"): 1, ("science", "root"): 3}
    assert totals() == below | {("root", None): 3, ("a", "b"): 4, ("b", "a"): 4}
    assert totals(where={"account": ("science",)}) == below


@pytest.mark.parametrize("seed", range(25))
def test_the_bill_does_not_depend_on_when_files_are_written(seed):
    random, events, now = Random(seed), [], 0
    for _ in range(30):
        now += random.choice([0, 3, 50, 5000])
        first = max(0, now - random.choice([0, 3, 50, 5000, 5050, 20_000]))
        last = random.choice([first, min(now, first + 50), now])
        late = record(first, last, at=now, continued=random.random() < 0.3)
        events.append(
            random.choice(
                [start(now), start(first), finish(now), resize(now, 2), tick(now, 3), late, late]
            )
        )
    writes = random.sample(range(30), 12)
    for question in USAGE, RUNS:
        assert answer(question, events, writes) == answer(question, events)


def test_the_command_shows_estimates_and_takes_filters():
    events = [
        start(0, 1, "10", alias="2_5", qos="low"),
        start(0, 2, "11", alias="2_6", estimated=False),
        from_json(to_json(start(0, 4, "12")) | {"worker": "n2"}),
    ]
    lines = "".join(json.dumps(to_json(one)) + "\n" for one in events)

    def usage(*arguments, **options):
        return run("usage", "--from", "-", "--until", 3600, *arguments, stdin=lines, **options)

    header, row = usage("--worker", "n[1,3]").stdout.splitlines()
    assert (header.split()[-1], row.split()) == ("ESTIMATED", ["ml", "3.00", "3.00", "1.00"])
    said = usage("--by", "qos,worker", "--by", "account", "--job", "2", "--format", "csv").stdout
    cells = Counter(tuple(row.values()) for row in csv.DictReader(said.splitlines()))
    assert said.startswith("qos,worker,account,reserved_seconds.cpu,charged_seconds.cpu,estimated")
    assert cells.keys() == {
        ("", "n1", "ml", "7200", "7200", "0"),
        ("low", "n1", "ml", "3600", "3600", "3600"),
    }
    assert json.loads(usage("--job", "2_5", "--format", "json").stdout) == [
        {"account": "ml"}
        | {f"{k}_seconds": {"cpu": 3600} for k in ("reserved", "charged", "estimated")}
    ]
    assert (
        "no account 'mll' in the log's history. Did you mean ml?"
        in usage("--account", "mll").stderr
    )
    assert "use account, user" in usage("--by", "node", status=2).stderr
