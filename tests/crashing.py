"""`resledger`, made to die at a point that a signal from outside would seldom hit."""

import os
import signal
import sys

from resledger.cli.main import main
from resledger.projections.fold import rules
from resledger.schemas import JobFinished
from resledger.streams.checkpoints import codec
from resledger.streams.worker import faust_app


def die():
    os.kill(os.getpid(), signal.SIGKILL)


point = sys.argv.pop(1)
put, load = faust_app._TableCheckpointStore.put, codec.load


async def put_all_but_the_manifest(store, partition, records):
    await put(store, partition, dict(list(records.items())[:-1]))
    die()


if point == "checkpoint":
    faust_app._TableCheckpointStore.put = put_all_but_the_manifest
elif point == "restore":
    codec.load = lambda *arguments: (load(*arguments), die())
elif point == "fold":
    rules._RULES[JobFinished] = lambda *_: 1 / 0
main()
