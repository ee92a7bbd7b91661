"""Decoding in bulk gives what fastavro gives for each record alone, or leaves the record to it."""

from contextlib import suppress

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resledger.schemas import InvalidEvent, avro, decode, encode
from resledger.schemas.bulk_decode import decode_many
from resledger.schemas.events import EVENT_TYPES
from resledger.streams.log.decode import decode_batch
from resledger.streams.log.protocol import RecordBatch

from strategies import logs, variants
from support import RELEASED, Record, event

ENOUGH = 100  # Copies of the smallest record, for a type to be read in bulk.
# Numbers that no writer should give: too long, padded, and the extremes as a length or a count.
ODD_NUMBERS = [
    *(b"\xff" * 9 + last for last in (b"\x00", b"\x01", b"\x03", b"\x7f", b"\xff\x01")),
    *(b"\xfe" + b"\xff" * 8 + b"\x01", b"\x80" * 9 + b"\x02", b"\x80\x00", b"\x82\x00"),
    *(b"\x80\x80\x80\x80\x20", b"\x82\x80\x80\x80\x20", b"\x01\x00", b"\x01\x7e"),
    b"\xff" * 9 + b"\x01\x00\x00",
]


def example(name):
    return bytes.fromhex(RELEASED[f"{name}.v{avro.newest(name).version}.avsc"]["record"])


def alone(record):
    with suppress(InvalidEvent):
        return decode(record)


def in_bulk(record, beside):
    return decode_many([*[beside] * ENOUGH, record])[-1]


def batch_of(values):
    return RecordBatch(
        0, [Record(n, 2**41, b"n1", one) for n, one in enumerate(values)], len(values)
    )


@given(logs())
def test_valid_records_are_all_read_in_bulk(events):
    read = decode_many([encode(one) for one in events] * ENOUGH)
    assert read == events * ENOUGH
    assert repr(read[: len(events)]) == repr([decode(encode(one)) for one in events])


@pytest.mark.parametrize("name", EVENT_TYPES)
def test_each_field_has_the_same_limits_in_bulk(name):
    valid, outcomes = example(name), set()
    for fields in variants(avro.unpack(valid)[1]):
        try:
            record = avro.pack(name, fields)
        except (TypeError, ValueError, AttributeError):  # Avro itself has no such value.
            continue
        assert in_bulk(record, valid) == alone(record), fields
        outcomes.add(alone(record) is None)
    assert outcomes == {True, False}


@pytest.mark.parametrize("name", [name for name in RELEASED if "record" in RELEASED[name]])
def test_no_damage_is_read_in_bulk_as_what_it_is_not(name):
    valid = bytes.fromhex(RELEASED[name]["record"])
    assert in_bulk(valid, valid) == decode(valid)
    for at in range(avro.HEADER_BYTES, len(valid) + 1):
        assert at == len(valid) or in_bulk(valid[:at], valid) is None
        for odd in b"", b"\0", b"\x01", b"\x02", b"\x7e", b"\x80", b"\xed\xa0\x80", *ODD_NUMBERS:
            record = valid[:at] + odd + valid[at + 1 :]
            assert in_bulk(record, valid) in (None, alone(record)), record


def test_no_byte_may_follow_a_record():
    valid = example("worker_status")
    for byte in range(256):
        decoded = decode_batch(batch_of([*[valid] * ENOUGH, valid + bytes([byte])]), 1, bulk=True)
        assert [(bad.offset, bad.detail) for bad in decoded.rejected] == [
            (ENOUGH, "1 bytes follow the worker_status record")
        ]


def test_a_record_over_the_size_limit_is_not_read_in_bulk():
    fields = msgspec.to_builtins(event("rusage", 1, usage={"mem": {"a": 1}}))
    small = avro.pack("rusage", fields)
    fields["usage"]["mem"] = {f"{n:0500}": 1 for n in range(2000)}
    assert in_bulk(avro.pack("rusage", fields), small) is None


@pytest.mark.parametrize(
    ("sizes", "counts"),
    [
        ([], [0]),
        ([None, 0], [2]),
        ([900_000] * 2 + [30] * 2000, [1, 1, 2000]),
        ([1024] * 256, [128] * 2),
    ],
)
def test_a_piece_ends_with_the_record_that_brings_it_to_128_kib(sizes, counts):
    records = [
        Record(2 * n, 0, None, None if size is None else bytes(size))
        for n, size in enumerate(sizes)
    ]
    pieces = list(RecordBatch(0, records, 9999).pieces())
    assert [len(piece.records) for piece in pieces] == counts
    assert [piece.end for piece in pieces] == [*(one.records[0].offset for one in pieces[1:]), 9999]


@settings(max_examples=300)
@given(logs(), st.randoms(use_true_random=True))
def test_a_batch_has_the_same_events_and_rejections_either_way(events, random):
    values = [encode(one) for one in events] * 30
    for at in random.sample(range(len(values)), 2):
        cut = random.randrange(len(values[at]))
        values[at] = random.choice([None, values[at][:cut], values[at] * 2])
    batch = batch_of(values)
    assert decode_batch(batch, 1, bulk=True) == decode_batch(batch, 1)
