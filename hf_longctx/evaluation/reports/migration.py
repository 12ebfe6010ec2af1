"""Gives a stored report the fields of today's format. It keeps its own, and what it did not measure stays empty."""

from typing import Any

Stored = dict[str, Any]
_KINDS_OF_FORMAT_1 = ("facts", "passages")


def migrated(report: Any) -> Any:
    """Format 1 had two kinds of recall, as fields of their own, and neither floors nor intervals in its verdict."""
    if report["format_version"] == 1 and report["kind"] == "recall":
        report = report | {"floors": {}, "lengths": [_with_kinds(row) for row in report["lengths"]]}
    if report["format_version"] == 1 and report["kind"] == "verdict":
        outcome = {True: "worked", False: "failed", None: "unclear"}[report["worked"]]
        report = report | {side: _with_kinds(report[side]) for side in ("original", "final")}
        report |= {"outcome": outcome, "counted": list(_KINDS_OF_FORMAT_1), "checks": {}, "shares": {}, "floors": {}}
    return report


def _with_kinds(row: Stored) -> Stored:
    return row | {"kinds": {kind: row[kind] for kind in _KINDS_OF_FORMAT_1}}
