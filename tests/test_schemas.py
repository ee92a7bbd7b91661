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
    JobFinished,
    JobStarted,
    avro,
    decode,
    encode,
    from_json,
    to_json,
)
from resledger.schemas.events import EVENT_TYPES
from resledger.streams.batches import decode_batch
from resledger.streams.log import Batch

from strategies import logs
from support import ROOT, Record, event

# Add an entry for each new .avsc file. Never change one, and remove only those of checkpoints.
RELEASED = json.loads((ROOT / "tests" / "released_schemas.json").read_text())
FILES = ROOT / "schemas" / "avsc"


def test_no_schema_is_edited_dropped_or_unlisted():
    found = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in FILES.iterdir()}
    assert found == {name: entry["sha256"] for name, entry in RELEASED.items()}


@pytest.mark.parametrize("name", [name for name in RELEASED if name.split(".")[0] in EVENT_TYPES])
def test_a_record_of_each_released_version_still_reads(name):
    entry = RELEASED[name]
    assert decode(bytes.fromhex(entry["record"])) == from_json(entry["event"])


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
        (avro.pack("worker_declared", {"at": 1, "worker": "n", "capacity": {"x": -1}}), "invalid"),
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


def read_together(records):
    """What a log gives for these records: an event, or the reason that there is none."""
    batch = Batch(0, [Record(n, 2**41, b"n1", one) for n, one in enumerate(records)], len(records))
    decoded = decode_batch(batch, 1)
    outcomes = dict(decoded.events) | {bad.offset: bad.detail for bad in decoded.rejected}
    return [outcomes[offset] for offset in range(len(records))]


@settings(max_examples=300)
@given(logs(), st.randoms(use_true_random=True))
def test_a_record_reads_the_same_whatever_records_are_beside_it(events, random):
    records = [encode(one) for one in events] * 2
    for at in random.sample(range(len(records)), min(len(records), 2)):
        record, cut = records[at], random.randrange(10, len(records[at]))
        records[at] = random.choice(
            [
                record[:cut],
                record + random.choice([b"\0", b"\x80"]),
                record + record,
                record[:cut] + b"\x7e" + record[cut + 1 :],
            ]
        )
    assert read_together(records) == [read_together([record])[0] for record in records]


@pytest.mark.parametrize("before", [[], [STATUS]])
def test_no_byte_may_follow_the_last_record_of_a_batch(before):
    for byte in range(256):
        refusal = read_together([*before, STATUS + bytes([byte])])[-1]
        assert refusal == "1 bytes follow the worker_status record"


@pytest.mark.parametrize("swallowed", range(64))
def test_a_record_cut_short_is_not_made_whole_by_the_next(swallowed):
    whole = encode(event("job_finished", 1, job="a"))
    short = whole[:-2] + bytes([2 * swallowed + 2])  # A name's length, and no name.
    outcomes = read_together([short, whole + whole[-swallowed:], whole])
    assert [type(one) for one in outcomes] == [str, str, JobFinished]


@pytest.mark.parametrize(
    "wrong",
    [
        JobStarted(1, "n1", "a", {"cpu": 1.9}),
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
