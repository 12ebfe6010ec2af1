"""Keeps each result on disk as it comes, so that a run that was stopped does no work twice."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")


class Journal:
    """A file with a line for each result. Its key is a digest of the question and of `identity`, the model's setup."""

    def __init__(self, path: Path, identity: object) -> None:
        self.path, self.identity, self.results = path, identity, dict[str, Any]()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        for line in path.read_bytes().splitlines():
            try:
                self.results.update(json.loads(line))
            except (ValueError, TypeError):  # cut short; that result is computed again
                continue

    def get_or_compute(self, question: object, compute: Callable[[], Result]) -> Result:
        key = hashlib.sha256(json.dumps([self.identity, question], sort_keys=True).encode()).hexdigest()
        if key not in self.results:
            self.results[key] = compute()
            with self.path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps({key: self.results[key]}))
        return self.results[key]
