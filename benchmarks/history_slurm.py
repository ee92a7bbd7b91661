"""A month's usage by account from history, and from Slurm's own accounting of the same jobs.

Start a fresh `tests/slurm-sandbox` first. The jobs are written straight into its MariaDB.
"""

import asyncio
import os
import subprocess
from collections import Counter
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import click
from history import milliseconds, period

from resledger.api import Client
from resledger.projections import USAGE
from resledger.schemas import JobFinished, JobStarted
from resledger.schemas.times import SECOND, micros

from rig import RESLEDGER, fill, seconds_for, worker

FIRST, LAST = "2026-03-01T00:00:00", "2026-04-01T00:00:00"
MONTH = micros(f"{FIRST}Z"), micros(f"{LAST}Z")
ACCOUNTS = "astro", "bio", "chem", "ml", "physics"
COLUMNS = """id_job, id_assoc, account, time_submit, time_eligible, time_start, time_end,
    tres_alloc, state, nodes_alloc, nodelist, `partition`, job_name, cpus_req, id_wckey,
    id_user, id_group, het_job_id, het_job_offset, id_resv, kill_requid, state_reason_prev,
    priority"""


def jobs_of(count, seed):
    random, (first, last) = Random(seed), (at // SECOND for at in MONTH)
    for job in range(1, count + 1):
        start = random.randrange(first, last - 1)
        end = min(last - 1, start + random.randint(1, 8 * 3600))
        yield job, random.choice(ACCOUNTS), start, end, random.choice((1, 2, 4, 8))


def events_of(jobs):
    for job, account, start, end, cpu in jobs:
        place, reserved = (f"n{job % 100}", str(job)), {"cpu": cpu, "mem": cpu << 30}
        yield JobStarted(start * SECOND, *place, reserved, account, "root")
        yield JobFinished(end * SECOND, *place)


def output(*command, text=None):
    done = subprocess.run(map(str, command), input=text, capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(f"{command[0]}: {done.stdout}{done.stderr}")
    return done.stdout


def load_slurm(sandbox, jobs):
    for account in ACCOUNTS[:-1]:  # The sandbox has the last.
        output("sacctmgr", "-i", "add", "account", account, "cluster=sandbox")
        output("sacctmgr", "-i", "add", "user", "root", f"account={account}")
    listed = output("sacctmgr", "-nP", "show", "assoc", "user=root", "format=account,id")
    ids = dict(line.split("|") for line in listed.split())
    rows = [
        f"({job},{ids[account]},'{account}',{start},{start},{start},{end},"
        f"'1={cpu},2={cpu << 10},4=1',3,1,'cpu1','batch','j',{cpu},0,0,0,0,4294967294,0,-1,0,1)"
        for job, account, start, end, cpu in jobs
    ]
    statements = [
        "SET GLOBAL innodb_buffer_pool_size = 1 << 30; SET sql_mode = '';",
        # sreport shows nothing of a time before the cluster existed.
        f"UPDATE sandbox_event_table SET time_start = {MONTH[0] // SECOND - 1}, tres = '1=12800';",
    ]
    for first in range(0, len(rows), 5000):
        values = ",".join(rows[first : first + 5000])
        statements.append(f"INSERT INTO sandbox_job_table ({COLUMNS}) VALUES {values};")
    socket = f"--socket={sandbox}/run/mariadbd.sock"
    output("mariadb", "--no-defaults", socket, "slurm_acct_db", text="\n".join(statements))
    output("sacctmgr", "-i", "rollup", FIRST, LAST)


def sreport():
    span = f"start={FIRST}", f"end={LAST}"
    report = "cluster", "AccountUtilizationByUser", "format=account,login,used"
    cells = [line.split("|") for line in output("sreport", "-nP", "-tsec", *report, *span).split()]
    return {account: int(used) for account, user, used in cells if user}


def sacct():
    totals = Counter()
    for line in output("sacct", "-anPX", "-S", FIRST, "-E", LAST, "-oaccount,cputimeraw").split():
        account, seconds = line.split("|")
        totals[account] += int(seconds)
    return totals


async def compare(log):
    with worker(log) as (_, url):
        async with Client(url) as client:
            rows = await client.ask(USAGE, **period(MONTH))
            ours = {row.account: row.reserved_seconds["cpu"] for row in rows}
            if not ours == sreport() == sacct():
                raise click.ClickException(f"they differ: {ours}, {sreport()}, {sacct()}")
            span = "--since", f"{FIRST}Z", "--until", f"{LAST}Z"
            contenders = {
                "over HTTP": lambda: client.ask(USAGE, **period(MONTH)),
                "the command": lambda: asyncio.to_thread(
                    output, *RESLEDGER, "usage", "--from", log, *span
                ),
                "sreport": lambda: asyncio.to_thread(sreport),
                "sacct": lambda: asyncio.to_thread(sacct),
            }
            for name, took in zip(contenders, await milliseconds(*contenders.values(), runs=7)):
                click.echo(f"{name}: {took:,.0f} ms")


@click.command()
@click.argument("sandbox", type=Path)
@click.option("--jobs", "count", default=80_000)
@click.option("--seed", default=1)
def main(sandbox, count, seed):
    os.environ |= {"SLURM_CONF": f"{sandbox}/etc/slurm.conf", "TZ": "UTC"}
    jobs = list(jobs_of(count, seed))
    load_slurm(sandbox, jobs)
    with TemporaryDirectory() as scratch:
        log = Path(scratch, "ledger.db")
        asyncio.run(fill(log, sorted(events_of(jobs), key=lambda one: one.at)))
        seconds_for("catch-up", "--from", log)
        asyncio.run(compare(log))


if __name__ == "__main__":
    main()
