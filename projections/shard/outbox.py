"""What a shard has yet to publish."""

from collections.abc import Iterable
from typing import final

from resledger.projections.drift.detector import EpisodeKey
from resledger.projections.drift.state import Reading, Run, Series
from resledger.schemas.events import PoolReported
from resledger.schemas.rows import Episode


@final
class Outbox:
    """It holds ended episodes only if it is one of drift's observers, as in a stream worker."""

    def __init__(self) -> None:
        self.workers: set[str] = set()  # Whose pool or open episodes may have changed.
        self.episodes: list[Episode | EpisodeKey] = []  # A key is of one that was withdrawn.

    def add(self, worker: str) -> None:
        self.workers.add(worker)

    def add_all(self, workers: Iterable[str]) -> None:
        self.workers.update(workers)

    def take_workers(self) -> list[str]:
        taken, self.workers = self.workers, set()
        return list(taken)

    def drop_episodes(self, count: int) -> None:
        """The oldest so many are published."""
        del self.episodes[:count]

    def on_compared(self, report: PoolReported) -> None: ...

    def on_unjudged(self, worker: str, reading: Reading) -> None:
        pass

    def on_ended(self, worker: str, series: Series, run: Run, episode: Episode | None) -> None:
        if episode:
            self.episodes.append(episode)

    def on_withdrawn(self, key: EpisodeKey) -> None:
        self.episodes.append(key)
