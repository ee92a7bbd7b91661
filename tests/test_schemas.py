"""The wire format: what was ever written stays readable, and nothing malformed gets in."""

import hashlib
import json
from contextlib import suppress
from io import BytesIO

import fastavro
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resledger.schemas import (
    InvalidEvent,
    JobResized,
    JobStarted,
    avro,
    decode,
    encode,
    from_json,
    to_json,
)
from resledger.schemas.events import EVENT_TYPES

from strategies import logs
from support import RELEASED, ROOT, event

FILES = ROOT / "schemas" / "avsc"


def test_no_schema_is_edited_dropped_or_unlisted():
    found = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in FILES.iterdir()}
    assert found == {name: entry["sha256"] for name, entry in RELEASED.items()}


@pytest.mark.parametrize("name", [name for name in RELEASED if name.split(".")[0] in EVENT_TYPES])
def test_a_record_of_each_released_version_still_reads(name):
    entry = RELEASED[name]
    assert decode(bytes.fromhex(entry["record"])) == from_json(entry["event"])
    assert encode(from_json(entry["event"])).hex() == entry["record"]  # The oldest that holds it.
    assert json.loads(json.dumps(to_json(from_json(entry["event"])))) == entry["event"]


@pytest.mark.parametrize("schema", avro.all_schemas().values(), ids=lambda schema: schema.name)
def test_every_record_and_field_is_documented(schema):
    def undocumented(node):
        if isinstance(node, dict):
            if "fields" in node:
                yield from (one["name"] for one in (node, *node["fields"]) if not one.get("doc"))
            node = list(node.values())
        for child in node if isinstance(node, list) else ():
            yield from undocumented(child)

    assert list(undocumented(schema.definition)) == []


@pytest.mark.parametrize(("name", "kind"), EVENT_TYPES.items())
def test_a_typed_event_has_the_fields_and_defaults_of_its_schema(name, kind):
    required = msgspec.NODEFAULT
    fields = avro.newest(name).definition["fields"]
    assert [(field.name, field.default) for field in msgspec.structs.fields(kind)] == [
        (field["name"], field.get("default", required)) for field in fields
    ]


def test_a_record_is_standard_single_object_encoding():
    definition = json.loads((FILES / "round.v1.avsc").read_text())
    canonical = fastavro.schema.to_parsing_canonical_form(definition)
    record = encode(event("round", "2026-09-15T09:00:00Z", round=7))
    assert record[:10].hex() == "c301" + fastavro.schema.fingerprint(canonical, "CRC-64-AVRO")
    fields = fastavro.schemaless_reader(BytesIO(record[10:]), definition)
    assert (fields["at"].isoformat(), fields["round"]) == ("2026-09-15T09:00:00+00:00", 7)


@given(logs())
def test_events_survive_both_forms(events):
    assert [decode(encode(one)) for one in events] == events
    assert [from_json(json.loads(json.dumps(to_json(one)))) for one in events] == events


STATUS = encode(event("worker_status", 1, status="OK"))
RESIZE = encode(event("job_resized", 1, job="a", reserved={}))


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (None, "undecodable"),
        (b'{"type": "round"}', "undecodable"),
        (STATUS[:-1], "undecodable"),
        (STATUS + b"\0", "undecodable"),
        (STATUS[:-1] + b"\x01", "undecodable"),  # Enum index -1.
        (STATUS[:-1] + b"\x0a", "undecodable"),  # Enum index 5.
        (RESIZE[:-1] + b"\x01\x00", "undecodable"),  # Union index -1.
        (STATUS.replace(b"n1", b"\xff\xfe"), "undecodable"),
        (b"\xc3\x01" + bytes(8) + STATUS[10:], "unknown-schema"),
        (avro.pack("job_finished", {"at": 1, "worker": "", "job": "a"}), "invalid"),
        (
            avro.pack("job_resized", msgspec.to_builtins(JobResized(1, "n", "a", {"x": -1}))),
            "invalid",
        ),
    ],
)
def test_a_malformed_record_is_refused_with_a_reason(record, reason):
    with pytest.raises(InvalidEvent) as refusal:
        decode(record)
    assert refusal.value.reason == reason


@settings(max_examples=200)
@given(logs(), st.randoms(use_true_random=True))
def test_a_damaged_record_is_refused_or_is_some_valid_event(events, random):
    for one in events:
        record = bytearray(encode(one))
        at = random.randrange(10, len(record))
        record[at : at + 1] = random.choice([b"\xff" * 9 + b"\x01", b"", random.randbytes(1)])
        with suppress(InvalidEvent):
            survivor = decode(bytes(record))
            assert decode(encode(survivor)) == survivor


@pytest.mark.parametrize(
    "wrong",
    [
        JobStarted(1, "n1", "a", {"mem": 1.9}),
        JobStarted(1, "n1", "a", {"cpu": -0.5}),
        JobStarted(1, "n1", "a", {"cpu": float("nan")}),
        JobStarted(1, "n1", "a", {"cpu": True}),
        JobStarted(1, "n1", "a", {"cpu": 2**53}),
        JobStarted(1.5, "n1", "a", {}),
        JobStarted(1, "n1", "\ud800", {}),
        JobStarted(1, "n1", object(), {}),
    ],
)
def test_a_typed_event_is_checked_before_it_is_written(wrong):
    with pytest.raises(InvalidEvent):
        encode(wrong)
