"""A ledger in memory, against a real log with as many partitions."""

import msgspec

from resledger.projections import DRIFT, ROUNDS, Ledger
from resledger.projections.tables.catalog import TABLES
from resledger.schemas.json_form import parse_line

from support import SCENARIOS, ask, run


def test_a_ledger_of_three_partitions_answers_as_such_a_log_does(kafka_log):
    lines = "".join(path.read_text() for path in SCENARIOS)
    lines += run("simulate", "--to", "-", "--workers", 10).stdout
    run("publish", "--from", "-", "--to", kafka_log, "--partitions", 3, stdin=lines)
    ledger = Ledger(3).fold(map(parse_line, lines.splitlines()))
    assert all(shard.pools for shard in ledger.shards.values())
    assert ledger.rows(ROUNDS)
    assert ledger.rows(DRIFT)
    for name, table in TABLES.items():
        assert msgspec.json.decode(msgspec.json.encode(ledger.rows(table))) == ask(name, kafka_log)
