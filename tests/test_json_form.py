import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resledger.schemas import InvalidEvent, decode, encode, from_json
from resledger.schemas.events import EVENT_TYPES
from resledger.schemas.json_form import parse_line

CLEAN = {
    "type": "job_started",
    "at": "2026-09-15T09:00:00.000001Z",
    "worker": "n1",
    "job": "42",
    "reserved": {"mem": 1610612736},
}


@pytest.mark.parametrize(
    "change",
    [
        {"at": "2026-09-15 09:00:00.000001Z"},
        {"at": "2026-09-15T11:00:00.000001+02:00"},
        {"at": 1789462800.000001},
        {"at": "1789462800.000001"},
        {"type": "JOB_STARTED"},
        {"job": 42},
        {"account": None},
        {"reserved": {"mem": "1.5G"}},
        {"reserved": {"mem": "1536 MiB"}},
        {"reserved": {"mem": "1536mb"}},
        {"reserved": {"mem": "1610612736"}},
        {"reserved": {"mem": 1610612736.0}},
    ],
)
def test_other_spellings_read_the_same(change):
    assert parse_line(json.dumps(CLEAN | change)) == from_json(CLEAN)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"at": "2026-09-15T09:00:00"}, "`at`: .* has no zone"),
        ({"at": "15/09/2026 09:00"}, "`at`: .* is not a time"),
        ({"at": 1789462800000}, "`at`: .* counts seconds"),
        ({"at": True}, "`at`: .* is not a time"),
        ({"at": None}, "missing required field `at`"),
        ({"type": "job_strated"}, "did you mean `job_started`"),
        ({"acount": "x"}, "unknown field 'acount': did you mean `account`"),
        ({"worker": ""}, "length >= 1.*`worker`"),
        ({"worker": "n" * 513}, "length <= 512.*`worker`"),
        ({"reserved": {"cpu": "half"}}, "`reserved`: `cpu`: 'half' is not a number"),
        ({"reserved": {"cpu": True}}, "`reserved`: `cpu`"),
        ({"reserved": {"cpu": -1}}, "`cpu`: -1 is outside"),
        ({"reserved": {"mem": "8P"}}, "`mem`: '8P' is outside"),
        ({"reserved": {"mem": "1500m"}}, "`mem`: '1500m'"),
        ({"reserved": {"GPU_Memory": "512m"}}, "`GPU_Memory`: '512m'"),
        ({"reserved": {"mem": 0.5}}, "`mem`: 0.5 is not a whole"),
        ({"reserved": [1]}, "`reserved`: expected an object"),
    ],
)
def test_an_invalid_event_names_its_field(change, words):
    with pytest.raises(InvalidEvent, match=words):
        parse_line(json.dumps(CLEAN | change))


def test_samples_and_reports_may_be_anything():
    line = (
        '{"type": "rusage", "at": 1, "worker": "n", "usage": {"mem": {"a": null, "b": 1e999999}}}'
    )
    assert parse_line(line).usage == {"mem": {"a": -(2**63), "b": 2**63 - 1}}
    report = {"type": "pool_reported", "at": 1, "worker": "n", "in_use": {"mem": -(2**70)}}
    assert from_json(report).in_use == {"mem": -(2**63)}


def test_workers_may_be_a_host_list():
    defined = {"type": "partition_defined", "at": 1, "partition": "p"}
    assert from_json(defined | {"workers": "gpu[01-02,7], c1"}).workers == (
        *("gpu01", "gpu02", "gpu7", "c1"),
    )
    assert from_json(defined | {"workers": "n[08-100]"}).workers == tuple(
        f"n{number:02}" for number in range(8, 101)
    )
    assert from_json(defined | {"workers": "r[1-2]n[9-10],@all,n*,,r1n9"}).workers == (
        *("r1n9", "r1n10", "r2n9", "r2n10", "@all", "n*"),
    )
    for unusable in "n[1-999999999]", "r[1-9999]n[1-9999]", "n[1-", "n[2-1]", "n[1-9/2]", "a!a":
        with pytest.raises(InvalidEvent, match="`workers`"):
            from_json(defined | {"workers": unusable})


def test_deep_nesting_is_refused():
    with pytest.raises(InvalidEvent, match="nested too deeply"):
        parse_line("[" * 100_000)


FIELDS = sorted({field for kind in EVENT_TYPES.values() for field in kind.__struct_fields__})
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(FIELDS), inner),
    max_leaves=5,
)
VALID = {
    **CLEAN,
    "capacity": {},
    "status": "OK",
    "usage": {},
    "complete": True,
    "jobs": [],
    "in_use": {},
    "round": 1,
    "partition": "p",
    "reservation": "r",
    "workers": [],
    "accounts": [],
    "start": 1,
    "end": 2,
}


@settings(max_examples=1500)
@given(st.sampled_from(sorted(EVENT_TYPES)), st.data())
def test_any_value_in_any_field_is_refused_or_makes_a_valid_event(name, data):
    fields = EVENT_TYPES[name].__struct_fields__
    given_ = {"type": name, **{field: VALID[field] for field in fields if field in VALID}}
    given_[data.draw(st.sampled_from(["type", *fields]))] = data.draw(VALUES)
    for read in from_json, lambda fields: parse_line(json.dumps(fields)):
        with suppress(InvalidEvent):
            survivor = read(given_)
            assert decode(encode(survivor)) == survivor
