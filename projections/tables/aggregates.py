"""The partitions and accounts tables: sums over machines that any stream worker may hold."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, Final

from msgspec import Struct

from resledger.projections.fold.arithmetic import minus, sum_by_account, total
from resledger.projections.fold.fixed_point import exact_all
from resledger.projections.fold.pool import Pool
from resledger.projections.fold.topology import Topology
from resledger.projections.shard.shard import Shard
from resledger.projections.tables.admission import admission
from resledger.projections.tables.query import Query, Table
from resledger.schemas.amounts import Amount
from resledger.schemas.rows import AccountRow, PartitionRow


class WorkerGroup(Struct, tag="workers"):
    """Workers that are in just the same partitions. Any set of partitions is a union of groups."""

    partitions: tuple[str, ...]
    workers: int
    frozen_workers: int
    capacity: dict[str, int]
    in_use: dict[str, int]
    frozen: dict[str, int]
    frozen_capacity: dict[str, int]
    free: dict[str, int]


class AccountPartial(Struct, tag="jobs"):
    """An account's jobs on one shard."""

    account: str | None
    jobs: set[str]
    reserved: dict[str, int]
    in_use: dict[str, int]
    frozen: dict[str, int]


def _groups(shard: Shard, query: Query[Any], topology: Topology) -> Iterator[WorkerGroup]:
    partitions_of = topology.defined.partitions_of
    groups: dict[tuple[str, ...], list[Pool]] = defaultdict(list)
    for name, pool in shard.pools.items():
        if name in partitions_of and pool.worker.listed and pool.worker.is_machine:
            groups[partitions_of[name]].append(pool)
    for partitions, pools in groups.items():
        frozen = [pool for pool in pools if pool.worker.frozen]
        open_ = [pool for pool in pools if pool.worker.status == "OK"]
        yield WorkerGroup(
            partitions,
            len(pools),
            len(frozen),
            total(pool.worker.offered for pool in pools),
            total(pool.in_use for pool in pools),
            total(pool.in_use for pool in frozen),
            total(pool.worker.offered for pool in frozen),
            total(minus(pool.worker.capacity, pool.taken) for pool in open_),
        )


def _sum(partials: Iterable[WorkerGroup | AccountPartial], figure: str) -> dict[str, int]:
    return total(getattr(partial, figure) for partial in partials)


def _exact_sum(partials: Iterable[WorkerGroup | AccountPartial], figure: str) -> dict[str, Amount]:
    return exact_all(_sum(partials, figure))


def _free(groups: list[WorkerGroup]) -> dict[str, Amount]:
    """Every resource that has capacity is shown, so that a full one reads 0."""
    return exact_all(dict.fromkeys(_sum(groups, "capacity"), 0) | _sum(groups, "free"))


def _by_partition(groups: Iterable[WorkerGroup]) -> dict[str, list[WorkerGroup]]:
    index = defaultdict(list)
    for group in groups:
        for name in group.partitions:
            index[name].append(group)
    return index


def _merge_partitions(
    groups: list[WorkerGroup], shards: int, topology: Topology
) -> Iterator[PartitionRow]:
    groups_of = _by_partition(groups)
    for name, partition in topology.defined.partitions.items():
        mine = groups_of[name]
        known = sum(group.workers for group in mine)
        yield PartitionRow(
            partition=name,
            accounts=_names(partition.accounts),
            workers=known,
            unknown_workers=len(set(partition.workers)) - known,
            frozen_workers=sum(group.frozen_workers for group in mine),
            capacity=_exact_sum(mine, "capacity"),
            in_use=_exact_sum(mine, "in_use"),
            free=_free(mine),
            frozen=_exact_sum(mine, "frozen"),
            frozen_capacity=_exact_sum(mine, "frozen_capacity"),
            state=partition.state or "UP",
            denied_accounts=_names(partition.denied_accounts),
        )


def _names(accounts: tuple[str, ...] | None) -> tuple[str, ...] | None:
    return tuple(sorted(set(accounts))) if accounts else None


def _joined(groups: list[WorkerGroup]) -> WorkerGroup:
    """With only the figures that an account's row needs."""
    return WorkerGroup((), 0, 0, _sum(groups, "capacity"), {}, {}, {}, _sum(groups, "free"))


def _accounts(
    shard: Shard, query: Query[AccountRow], topology: Topology
) -> Iterator[WorkerGroup | AccountPartial]:
    yield from _groups(shard, query, topology)
    machines = [pool.worker for pool in shard.pools.values() if pool.worker.is_machine]
    for account, held in sum_by_account(machines).items():
        yield AccountPartial(
            account, held.jobs, held.every.reserved, held.every.charged, held.frozen.charged
        )


def _merge_accounts(
    partials: list[WorkerGroup | AccountPartial], shards: int, topology: Topology
) -> Iterator[AccountRow]:
    restricted = admission(topology.defined).restricted
    named_by: dict[str | None, list[str]] = defaultdict(list)
    for name, accounts in restricted.items():
        for admitted in (accounts.allowed or frozenset()) - accounts.denied:
            named_by[admitted].append(name)
    all_but = {name: one.denied for name, one in restricted.items() if one.allowed is None}
    held: dict[str | None, list[AccountPartial]] = {account: [] for account in named_by}
    open_to_all: list[WorkerGroup] = []
    closed: list[WorkerGroup] = []
    for partial in partials:
        if isinstance(partial, AccountPartial):
            held.setdefault(partial.account, []).append(partial)
        elif all(name in restricted for name in partial.partitions):
            closed.append(partial)
        else:
            open_to_all.append(partial)
    everyones, groups_of = _joined(open_to_all), _by_partition(closed)

    @cache  # Many accounts are named by just the same partitions.
    def open_through(*partitions: str) -> WorkerGroup:
        distinct = {id(group): group for name in partitions for group in groups_of[name]}
        return _joined([everyones, *distinct.values()])

    for account, parts in held.items():
        undenied = (name for name, denied in all_but.items() if account not in denied)
        usable = [open_through(*named_by[account], *undenied)]
        yield AccountRow(
            account=account,
            jobs=len(set[str]().union(*(part.jobs for part in parts))),
            reserved=_exact_sum(parts, "reserved"),
            in_use=_exact_sum(parts, "in_use"),
            frozen=_exact_sum(parts, "frozen"),
            capacity=_exact_sum(usable, "capacity"),
            free=_free(usable),
            parent=topology.defined.parents.get(account or ""),
        )


PARTITIONS: Final = Table(
    "partitions",
    PartitionRow,
    ("partition",),
    _groups,
    _merge_partitions,
    WorkerGroup,
    joins_topology=True,
)
ACCOUNTS: Final = Table(
    "accounts",
    AccountRow,
    ("account",),
    _accounts,
    _merge_accounts,
    WorkerGroup | AccountPartial,
    joins_topology=True,
)
