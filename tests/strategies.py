"""Logs with few names and few times, so that events collide, repeat and overtake each other."""

from copy import deepcopy

from hypothesis import strategies as st

from resledger.schemas.events import MAX_AMOUNT, MAX_LONG, MIN_LONG
from resledger.schemas.times import END_OF_TIME

from support import event

FRACTIONS = 0.1, "250m", 1 / 3, "9007199254740990.000001"


def random_event(random, workers, reports, number):
    """Times straddle the hour after which ends and removed workers are forgotten."""

    def time():
        return random.choice([0, 3600, 3600, 7200]) * (random.random() < 0.3) + random.randint(1, 6)

    def amounts(values=(0, 1, 2, 5, 2**53 - 1)):
        names = random.sample(["cpu", "mem"], random.randint(0, 2))
        return {name: random.choice(values + FRACTIONS * (name == "cpu")) for name in names}

    def job(**more):
        devices = random.choice([None, None, {}, {"gpu": [random.choice("01")]}])
        return {"job": random.choice("abc"), "reserved": amounts(), "devices": devices, **more}

    def samples(resource):
        values = (0, 1, 3, 9, 9, None, 2**53) + FRACTIONS[:2] * (resource == "cpu")
        return {name: random.choice(values) for name in random.sample("abc", 2)}

    if random.random() < reports / 20:  # Ever later, or most would be stale.
        told = amounts((0, 0, 1, 2, 7, 2**63, -(2**63)))
        basis = random.choice(["charged", "charged", "reserved"])
        return event(
            "pool_reported", number // 2 / 10, random.choice(workers), in_use=told, basis=basis
        )
    account = random.choice([None, "x", "y"])
    statuses = ["OK", "OK", "CLOSED", "RECONCILING", "UNAVAIL", "REMOVED"]
    kind, fields = random.choice(
        [
            ("worker_declared", {"capacity": amounts(), "devices": {"gpu": ["0"]}}),
            *[("worker_status", {"status": random.choice(statuses)})] * 2,
            *[("job_started", job(account=account, partition="p"))] * 3,
            ("job_resized", job()),
            ("job_finished", {"job": random.choice("abc")}),
            *[("rusage", {"usage": {name: samples(name) for name in amounts()}})] * 3,
            (
                "resync",
                {
                    "complete": random.random() < 0.5,
                    "jobs": [
                        job(started_at=random.choice([None, time()]), account=account)
                        for _ in range(random.randint(0, 3))
                    ],
                },
            ),
            ("round", {"round": random.randint(1, 2)}),
            ("partition_defined", {"partition": "p", "workers": workers[:2], "accounts": ["x"]}),
        ]
    )
    return event(kind, time(), random.choice(workers), **fields)


@st.composite
def logs(draw, reports=4):
    random = draw(st.randoms(use_true_random=True))
    workers = ["n1", "n2", "n3", "n4"][: draw(st.integers(1, 4))]
    return [random_event(random, workers, reports, n) for n in range(draw(st.integers(1, 80)))]


def variants(value):
    """Copies with one part replaced by each value at and past the limits."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for other in variants(value[key]):
                copy = deepcopy(value)
                copy[key] = other
                yield copy
        yield type(value)()
    if isinstance(value, dict) and value:
        first = next(iter(value.values()))
        yield from ({name: first} for name in variants(""))
        yield from ({str(n): first for n in range(size)} for size in (256, 257))
    elif isinstance(value, str):
        yield from ("", "\0", "é" * 512, "é" * 513, "😀")
    elif type(value) is int:
        yield from (MIN_LONG, -1, 0, MAX_AMOUNT, MAX_AMOUNT + 1, END_OF_TIME + 1, MAX_LONG)
    yield None
