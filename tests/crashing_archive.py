"""`resledger`, killed just before or after a function: `before|after FUNCTION ARGUMENT...`."""

import inspect
import os
import pkgutil
import signal
import sys

from resledger.cli.main import main

when, target = sys.argv.pop(1), sys.argv.pop(1)
owner, _, name = target.rpartition(".")
original = getattr(owner := pkgutil.resolve_name(owner), name)


def die(*arguments):
    if when == "after":
        original(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)


async def die_later(*arguments):
    if when == "after":
        await original(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)


setattr(owner, name, die_later if inspect.iscoroutinefunction(original) else die)
main()
