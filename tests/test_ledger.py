"""A ledger in memory, against a real log with as many partitions."""

from itertools import product

import msgspec

from resledger.projections import DRIFT, ROUNDS, Ledger
from resledger.projections.tables.catalog import TABLES
from resledger.schemas import to_json
from resledger.schemas.json_form import parse_line

from support import SCENARIOS, ask, event, run


def test_a_ledger_of_three_partitions_answers_as_such_a_log_does(kafka_log):
    lines = next(path for path in SCENARIOS if path.stem == "growing-topology").read_text()
    lines += run("simulate", "--to", "-", "--workers", 10).stdout
    for name, at in product(["n1", "n2", "n3", "n4"], [1, 40, 80]):
        report = event("pool_reported", at, f"leaky-{name}", in_use={"cpu": 1})
        lines += msgspec.json.encode(to_json(report)).decode() + "\n"
    run("publish", "--from", "-", "--to", kafka_log, "--partitions", 3, stdin=lines)
    ledger = Ledger(3).fold(map(parse_line, lines.splitlines()))
    assert all(shard.pools for shard in ledger.shards.values())
    assert ledger.rows(ROUNDS)
    assert {row.worker for row in ledger.rows(DRIFT)} >= {"leaky-n1", "leaky-n4"}
    for name, table in TABLES.items():
        assert msgspec.json.decode(msgspec.json.encode(ledger.rows(table))) == ask(name, kafka_log)
