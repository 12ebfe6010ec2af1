"""The JSON report, which is written anew after each result, and its lines on the terminal."""

import json
import time
from pathlib import Path
from typing import Any

from benchmarks.gpu.parts import CHECKS


class Report:
    """A part's status ends as passed, failed, crashed, timed out or skipped."""

    def __init__(self, path: Path, names: list[str]) -> None:
        self.path, self.began, self.finished = path, time.monotonic(), False
        self.machine: dict[str, Any] = {}
        self.parts: dict[str, dict[str, Any]] = {name: {"status": "waiting", "results": []} for name in names}
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    @property
    def ok(self) -> bool:
        return self.finished and not self._findings()

    def update(self, name: str, **fields: Any) -> None:
        self.parts[name] |= fields
        self._write()

    def add(self, name: str, result: dict[str, Any]) -> None:
        """A timing's result gains its ratio to ours, and joins an earlier one of its case and contender."""
        results = self.parts[name]["results"]
        same = [old for old in results if (old["case"], old.get("who")) == (result["case"], result.get("who"))]
        if same:
            same[0] |= result
        else:
            results.append(result)
        ours = {row["case"]: row["ms"] for row in results if row.get("who") == "ours" and "ms" in row}
        for row in results:
            if "ms" in row and row["case"] in ours:
                row["time_over_ours"] = row["ms"] / ours[row["case"]]
        self._write()

    def end(self, name: str, status: str, **fields: Any) -> None:
        """`status` is how the process ended. One that is done has passed unless a result of ours has a fault."""
        part = self.parts[name]
        if status == "done":
            status = "failed" if _our_faults(part) else "passed"
        self.update(name, status=status, **fields)
        print(f"{self.seconds:4.0f} s  {name}: {status}{_summary(name, part)}", flush=True)

    def finish(self) -> None:
        self.finished = True
        self._write()
        findings = self._findings()
        outcome = f"Not passed: {', '.join(findings)}." if findings else "No fault of ours was found."
        print(f"\n{self.machine.get('device', 'No part started')}, {self.seconds:.0f} s. {outcome} Wrote {self.path}.")

    def _findings(self) -> list[str]:
        """The parts that count against us. A peer's trouble, or a timing that found no time, does not."""

        def is_excused(name: str, part: dict[str, Any]) -> bool:
            in_a_peer = not part.get("contender", "ours").startswith("ours")
            return name not in CHECKS and not _our_faults(part) and (in_a_peer or part["status"] == "skipped")

        return [name for name, part in self.parts.items() if part["status"] != "passed" and not is_excused(name, part)]

    def _write(self) -> None:
        content = {"ok": self.ok, "finished": self.finished, "seconds": round(self.seconds, 1)}
        content |= {"machine": self.machine, "parts": self.parts}
        draft = self.path.with_name(self.path.name + ".part")
        draft.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        draft.replace(self.path)


def _our_faults(part: dict[str, Any]) -> list[dict[str, Any]]:
    return [row for row in part["results"] if "fault" in row and row.get("who", "ours").startswith("ours")]


def _summary(name: str, part: dict[str, Any]) -> str:
    """A line for each timed case, for each fault, and for the end of a crash's output."""
    lines: dict[str, list[str]] = {}
    for row in sorted(part["results"], key=lambda row: row.get("who") == "bandwidth limit"):
        if "fault" in row or "skipped" in row:
            trouble = row.get("fault", row.get("skipped")).strip().splitlines()[-1][:200]
            lines.setdefault(row["case"], []).append(f"{row.get('who', 'ours')}: {trouble}")
        elif name not in CHECKS:
            ratio = f" (×{row['time_over_ours']:.2f})" if row["who"] != "ours" and "time_over_ours" in row else ""
            peak = f", {row['peak_mib']:,.0f} MiB" if "peak_mib" in row else ""
            lines.setdefault(row["case"], []).append(f"{row['who']} {row.get('ms', 0):.3f} ms{ratio}{peak}")
    shown = [f"{case}: {'; '.join(found)}" for case, found in lines.items()]
    return "".join(f"\n        {line}" for line in shown + part.get("output", "").splitlines()[-3:])
