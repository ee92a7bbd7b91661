"""Running the product as a user does, and writing events briefly."""

import asyncio
import json
import subprocess
import sys
import time
from collections import namedtuple
from pathlib import Path

from resledger.infra.kafka import free_port
from resledger.schemas import from_json
from resledger.streams.log.address import parse_log
from resledger.streams.log.open import open_storage

RESLEDGER = [sys.executable, "-m", "resledger.cli"]
ROOT = Path(__file__).parent.parent
# Add an entry for each new .avsc file. Never change one, and remove only those of checkpoints.
RELEASED = json.loads((ROOT / "tests" / "released_schemas.json").read_text())
SCENARIOS = sorted((ROOT / "tests" / "scenarios").glob("*.jsonl"))
Record = namedtuple("Record", "offset timestamp key value")


def event(kind, at, worker="n1", **fields):
    """An event dated in seconds."""
    if kind == "round" or kind.startswith(("partition", "reservation")):
        return from_json({"type": kind, "at": at, **fields})
    return from_json({"type": kind, "at": at, "worker": worker, **fields})


def run(*arguments, status=0, stdin=None, **options):
    done = subprocess.run(
        [*RESLEDGER, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        timeout=90,
        **options,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done


def ask(command, source, *arguments, status=0):
    done = run(command, "--from", source, "--format", "json", *arguments, status=status)
    return json.loads(done.stdout)


def expected(scenario):
    return json.loads(scenario.with_suffix(".expected.json").read_text())


def shown(rows, wanted):
    """The rows, cut down to the keys that the expected rows show."""
    assert len(rows) == len(wanted), rows
    return [
        {key: _cut(key, row[key], value) for key, value in want.items()}
        for row, want in zip(rows, wanted, strict=True)
    ]


def _cut(key, value, wanted):
    return shown([value], [wanted])[0] if key == "event" else value


async def output(log, name):
    async with open_storage(parse_log(log)) as storage:
        return await storage.outputs.read_output(name)


async def eventually(check, seconds=60):
    """The first true result of an async check."""
    deadline = time.monotonic() + seconds
    while not (result := await check()):
        assert time.monotonic() < deadline, f"still {result!r} after {seconds} s"
        await asyncio.sleep(0.1)
    return result


class StreamWorker:
    def __init__(self, log, folder, arguments, port=None, crash=None, program=RESLEDGER, **options):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._output = folder / f"worker-{self.port}-{time.time_ns()}.log"
        program = [sys.executable, ROOT / "tests" / "crashing.py", crash] if crash else program
        command = [*program, "worker", "--from", log, "--port", self.port, *arguments]
        with self._output.open("w") as output:
            self.process = subprocess.Popen(map(str, command), stderr=output, **options)

    @property
    def output(self):
        return self._output.read_text()

    def wait_for(self, words, seconds=60):
        deadline = time.monotonic() + seconds
        while words not in self.output:
            assert self.process.poll() is None or words in self.output, self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.05)
        return self

    @property
    def partitions(self):
        """Those that it last said it serves."""
        said = self.output.rpartition("Serving partitions ")[2]
        return json.loads(said[: said.index("]") + 1])

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(30) == 0, self.output
        assert "Traceback" not in self.output, self.output


class Workers:
    """Starts workers, and kills whichever are left."""

    def __init__(self, folder):
        self._folder = folder
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self._started:
            worker.kill()
            print(f"--- worker on port {worker.port}\n{worker.output[-3000:]}")

    def launch(self, log, *arguments, **options):
        worker = StreamWorker(log, self._folder, ["--session-timeout", 6, *arguments], **options)
        self._started.append(worker)
        return worker

    def start(self, log, *arguments, **options):
        return self.launch(log, *arguments, **options).wait_for("Serving")

    def service(self, log, *arguments):
        """One worker on an embedded log, or two that have shared out a Kafka log."""
        if not log.startswith("kafka"):
            return [self.start(log, *arguments)]
        pair = [self.launch(log, *arguments) for _ in range(2)]
        deadline = time.monotonic() + 60
        while True:
            one, other = (set(worker.wait_for("Serving").partitions) for worker in pair)
            if one and other and not one & other:
                return pair
            assert time.monotonic() < deadline
            time.sleep(0.1)
