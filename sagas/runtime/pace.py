"""How long each task takes in this process, and so how many to take at once."""

MAX_BATCH = 64
ROUND = 0.03  # seconds of handlers between two commits of a batch
TOO_LONG = 5 * ROUND  # for a run in a batch to wait behind another


class Pace:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}

    def note(self, task: str, seconds: float) -> None:
        self._seconds[task] = 0.8 * self._seconds.get(task, seconds) + 0.2 * seconds

    def fitting(self, task: str, seconds: float) -> int:
        """At least one. A task that has not run here yet is taken to be quick."""
        return max(1, int(seconds / max(seconds / MAX_BATCH, self._seconds.get(task, 0))))
