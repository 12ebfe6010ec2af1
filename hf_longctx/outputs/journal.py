"""Keeps each result on disk as it comes, so that a run that was stopped does no work twice."""

import hashlib
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")


class Journal:
    """A file with a line for each result. Its key is a digest of the question and of `identity`, the model's setup.

    Threads may share a journal. Other runs are kept away by the lock of the output that it belongs to.
    """

    def __init__(self, path: Path, identity: object) -> None:
        self.path = path
        self.identity = identity
        self.results: dict[str, Any] = {}
        self._writing = threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        for line in path.read_bytes().splitlines():
            try:
                self.results.update(json.loads(line))
            except (ValueError, TypeError):  # cut short; that result is computed again
                continue

    def get_or_compute(self, question: object, compute: Callable[[], Result]) -> Result:
        """Return the stored result, or compute and store it. If `compute` raises, nothing is stored."""
        key = hashlib.sha256(json.dumps([self.identity, question], sort_keys=True).encode()).hexdigest()
        if key not in self.results:
            result = compute()
            with self._writing, self.path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps({key: result}))  # the break comes first, as the last line may be cut short
            self.results[key] = result
        return self.results[key]
