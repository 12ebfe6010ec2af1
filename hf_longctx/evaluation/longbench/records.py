"""Reads LongBench's records and predictions: a JSONL file for each task, in a folder, an archive or on the Hub."""

import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal, TypedDict

from huggingface_hub import hf_hub_download

from hf_longctx.data.chats.turns import as_list, as_text, fields_of
from hf_longctx.data.reading.read import parse_json, read_file, read_text
from hf_longctx.evaluation.longbench import metrics
from hf_longctx.evaluation.longbench.tasks import TASKS, task_names
from hf_longctx.messages import InputError, check_known, logger

HUB_DATA = "THUDM/LongBench"
_MOST_UNPACKED = 1 << 30  # bytes of one file in an archive


class Record(TypedDict, total=False):
    """A question has `context` and `input`. A prediction has `pred` and its costs, or says why it is `unread`."""

    _id: str | None
    answers: list[str]
    all_classes: list[str] | None
    length: object  # kept as the file gives it
    context: str
    input: str
    pred: str | None
    unread: str | None
    prompt_tokens: int
    cut_tokens: int
    calls: int


Records = dict[str, list[Record]]  # by task
TextFields = Sequence[Literal["context", "input", "pred"]]


def load_longbench(
    source: str | os.PathLike = HUB_DATA,
    tasks: Sequence[str] = (),
    *,
    exclude: Collection[str] = (),
    limit: int | None = None,
) -> Records:
    """Read the first `limit` records of each task, leaving out those whose `_id` is in `exclude`.

    `source` is a folder, one task's file, LongBench's `data.zip` or a Hub data set that holds it. `tasks` may name
    the presets `plamo` and `all`; by default they are all that the source has.
    """
    found = read_tasks(_fetch(os.fspath(source)), task_names(tasks), ("context", "input"))
    if exclude:
        left_out = [r["_id"] for records in found.values() for r in records if r["_id"] in exclude]
        logger.warning(f"Left out {len(left_out):,} records. {len(set(exclude) - set(left_out)):,} ids matched none.")
    return {task: [r for r in records if r["_id"] not in exclude][:limit] for task, records in found.items()}


def read_tasks(path: Path, tasks: Sequence[str], texts: TextFields) -> Records:
    """Read the tasks' files from a path, and check that every record has its answers and the fields `texts`."""
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    if path.suffix.lower() != ".zip":
        files = sorted([*path.glob("*"), *path.glob("data/*")]) if path.is_dir() else [path]
        chosen = _choose(path, [str(file) for file in files if file.is_file()], tasks)
        return {task: _read(task, Path(name), name, texts) for task, name in chosen.items()}
    found = {}
    try:
        with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as folder:
            for task, name in _choose(path, archive.namelist(), tasks).items():
                if archive.getinfo(name).file_size > _MOST_UNPACKED:
                    raise InputError(f"{path}/{name} unpacks to more than the limit of 1 GiB.")
                with archive.open(name) as packed, (copy := Path(folder, Path(name).name)).open("wb") as file:
                    shutil.copyfileobj(packed, file)
                found[task] = _read(task, copy, f"{path}/{name}", texts)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"{path} is not a whole, open zip archive: {error}.") from None
    return found


def read_ids(path: Path) -> set[str]:
    """Read ids that stand one on each line, between commas or in a JSON list. A `#` begins a comment."""
    return set(re.findall(r"""[^\s,;"'\[\]]+""", re.sub("#.*", "", read_text(path))))


def read_prompts(path: Path) -> dict[str, str]:
    """Read LongBench's `dataset2prompt.json`, or any part of it."""
    text = read_text(path)
    try:
        return check_prompts(fields_of(parse_json(text), "the file"))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def check_prompts(prompts: Mapping[str, object]) -> dict[str, str]:
    check_known("task", prompts, TASKS)
    for task, prompt in prompts.items():
        if not isinstance(prompt, str) or prompt.count("{context}") != 1:
            raise InputError(f"the prompt for {task} must hold {{context}} once.")
    return {task: str(prompt) for task, prompt in prompts.items()}


def _fetch(source: str) -> Path:
    path = Path(source).expanduser()
    if path.exists() or path.parent.exists() or path.suffix or not re.fullmatch(r"\w[\w.-]*/[\w-]+", source):
        return path
    try:
        return Path(hf_hub_download(source, "data.zip", repo_type="dataset"))
    except OSError as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"There is no folder {source}, and the Hub gave no data.zip of that name: {cause}") from error


def _choose(source: Path, names: list[str], tasks: Sequence[str]) -> dict[str, str]:
    files, others = dict[str, str](), []
    for name in names:
        if match := re.fullmatch(r"([^.].*)\.jsonl(\.gz)?", Path(name).name.lower()):
            if match[1].removesuffix("_e") not in TASKS:  # LongBench-E lies beside it, and is passed over
                others.append(Path(name).name)
            elif match[1] in TASKS and files.setdefault(match[1], name) != name:
                raise InputError(f"{files[match[1]]} and {name} are files of the same task.")
    if others:
        logger.warning(f"{source}: these files are named after no task, and are left out: {', '.join(others)}.")
    if missing := [task for task in tasks if task not in files]:
        raise InputError(f"{source} has no file for {', '.join(missing)}.")
    if not files:
        raise InputError(f"{source} holds no file that is named after a LongBench task, such as qasper.jsonl.")
    return {task: files[task] for task in tasks or TASKS if task in files}


def _read(task: str, path: Path, name: str, texts: TextFields) -> list[Record]:
    records = []
    for where, given in read_file(path):
        try:
            if isinstance(given, InputError):
                raise given
            records.append(_record(task, fields_of(given, "a record"), texts))
        except InputError as error:
            raise InputError(f"{name}{where.removeprefix(str(path))}: {error}") from None
    if not records:
        raise InputError(f"{name} is empty.")
    return records


def _record(task: str, fields: Mapping[str, object], texts: TextFields) -> Record:
    metric, unread = TASKS[task].metric, "pred" in texts and "unread" in fields
    needed = ["answers", *([] if unread else texts), *(["all_classes"] if metric is metrics.named_class else [])]
    if missing := [name for name in needed if fields.get(name, []) == []]:
        raise InputError(f"there is no {missing[0]!r}.")
    key, reason = (as_text(fields[name], name) if name in fields else None for name in ("_id", "unread"))
    answers, classes = (text_list(fields.get(name, []), name) for name in ("answers", "all_classes"))
    record = Record(_id=key, unread=reason, answers=answers, all_classes=classes, length=fields.get("length"))
    for name in texts:
        record[name] = as_text(fields.get(name, ""), name)
    if metric is metrics.same_number and not all(re.search(r"\d", answer) for answer in record["answers"]):
        raise InputError("an answer of this task must hold a number.")
    if re.search("[\ud800-\udfff]", "".join(record[name] or "" for name in texts)):
        raise InputError("the text holds half of a surrogate pair, which is no character.")
    return record


def text_list(value: object, name: str) -> list[str]:
    saved_as_text = isinstance(value, str) and re.match(r"""\s*\[\s*["']""", value)
    is_list = saved_as_text or isinstance(value, list | dict)
    return [as_text(item, name) for item in (as_list(value, name) if is_list else [value])]
