"""Where data comes from: files, folders, patterns, repositories, a `datasets` object or a data set on the Hub."""

import glob
import json
import math
import re
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from hf_longctx.data.reading import documents, read
from hf_longctx.data.reading.read import LANGUAGE_REFERENCE, READERS, Record, kind_of
from hf_longctx.data.reading.repository import repository_files
from hf_longctx.data.shapes import FIELDS
from hf_longctx.messages import InputError, logger, unknown

PYTHON_CORPUS = "builtin:python"
REFERENCE_CORPUS = "builtin:reference"  # its prose alone
_REPOSITORY = "repo:"
SKIP_ADVICE = "To leave such input out, use --skip-bad-rows."
_IN_FOLDERS = {*READERS, *read.OTHER_DOCUMENTS}


@dataclass(frozen=True)
class Source:
    path: str | Path | Iterable[object]  # any source of docs/guides/data.md
    weight: float | None = None  # its share of the rows, beside other sources
    columns: Mapping[str, str] = field(default_factory=dict)  # our name for a field → the data's
    name: str | None = None  # of a Hub data set's configuration
    split: str = "train"
    files: tuple[Path, ...] = ()

    def __str__(self) -> str:
        return str(self.path) if isinstance(self.path, str | Path) else "the data set"

    @property
    def repository(self) -> Path | None:
        """The folder whose files make one document, if the source is named repo:FOLDER."""
        is_named_so = str(self).startswith(_REPOSITORY) and not Path(str(self)).exists()
        return Path(str(self).removeprefix(_REPOSITORY)).expanduser() if is_named_so else None

    def open(self, streaming: bool = False) -> "Source":
        """List the files, or load the Hub's data set. No record is read yet."""
        if self.files or not isinstance(self.path, str | Path):
            return self
        path = Path(self.path).expanduser()
        if self.path == PYTHON_CORPUS:
            library = Path(sysconfig.get_path("stdlib"))
            return replace(self, files=(LANGUAGE_REFERENCE, *sorted(library.glob("[a-z]*.py"))))
        if self.path == REFERENCE_CORPUS:
            return replace(self, files=(LANGUAGE_REFERENCE,))
        if path.is_dir():
            _report_others(path)
        if files := self.local_files():
            if not self.repository:
                _check_extra(files)
            return replace(self, files=tuple(files))
        if self.repository and self.repository.is_dir():
            raise InputError(f"{self} holds no file that is neither hidden nor ignored by git.")
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(self)) or path.parent.exists() or kind_of(path) in READERS:
            raise InputError(f"There is no file or folder {self}.")
        import datasets

        try:
            return replace(
                self, path=datasets.load_dataset(str(self), self.name, split=self.split, streaming=streaming)
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"There is no file or folder {self}, and the Hub says: {error}") from error

    def local_files(self) -> list[Path]:
        """List the files that the name stands for. Of a folder, these are the files of a known kind."""
        path = Path(str(self)).expanduser()
        if self.repository:
            return repository_files(self.repository) if self.repository.is_dir() else []
        if path.exists():
            return [path] if path.is_file() else _in_folder(path)
        matches = map(Path, sorted(glob.glob(str(path), recursive=True)))
        found = (file for match in matches for file in ([match] if match.is_file() else _in_folder(match)))
        once = dict.fromkeys(found)  # ** matches a folder, and then the files in it
        return [file for file in once if not _is_lock(file)]

    def whole_text(self, skip: bool = False) -> str:
        """Return the text of the local files, one after another, for a model to read. No file is read as records.

        With `skip`, a faulty file, such as a scan, is named in the log and left out.
        """
        if not (self.local_files() or (self.repository or Path(str(self))).is_dir()):
            raise InputError(f"There is no file {self}.")
        files = self.open().files
        wholes = (record for path in files for record in read.read_whole(path))
        records = read.read_repository(self.repository, files) if self.repository else wholes
        texts = []
        for record in records:
            try:
                texts.append(read.text_of(record))
            except InputError as error:
                if not skip:
                    raise InputError(f"{error} {SKIP_ADVICE}") from None
                logger.warning(f"Skipped {error}")
        if not texts:
            raise InputError(f"No file of {self} can be read.")
        return "\n\n".join(texts)

    def records(self) -> Iterator[Record]:
        if self.repository:
            yield from read.read_repository(self.repository, self.files)
            return
        for path in self.files:
            yield from read.read_file(path)
        if not self.files and not isinstance(self.path, Path):
            rows = self.path.with_format(None) if hasattr(self.path, "with_format") else self.path
            yield from ((f"{self}, row {number}", row) for number, row in enumerate(rows, 1))


def as_source(given: object, columns: Mapping[str, str] | None = None) -> Source:
    """Make a source from a path, a data set, or its fields as a mapping or as JSON. `columns` is a default."""
    if isinstance(given, str) and given.startswith("{"):
        try:
            given = json.loads(given)
        except ValueError as error:
            raise InputError(f"The source {given} is not valid JSON: {error}.") from None
    if isinstance(given, Mapping):
        known = [f.name for f in fields(Source) if f.name != "files"]
        if wrong := [key for key in given if key not in known]:
            raise unknown("key of a source", wrong[0], known)
        if "path" not in given:
            raise InputError(f"The source {dict(given)} needs a path.")
        given = Source(**given)
    path = given.path if isinstance(given, Source) else given
    if isinstance(path, Mapping) or not isinstance(path, Path | Iterable):
        raise InputError(f"A source is a path, a Hub name or one data set, not a {type(path).__name__}.")
    source = given if isinstance(given, Source) else Source(path)
    if source.weight is not None and not (isinstance(source.weight, int | float) and 0 < source.weight < math.inf):
        raise InputError(f"The weight of {source} must be a number above 0, not {source.weight!r}.")
    columns = source.columns or columns or {}
    if not isinstance(columns, Mapping):
        raise InputError("columns must map our names to the data's, such as {text: body}.")
    if wrong := [name for name in columns if name not in FIELDS]:
        raise unknown("field in columns", wrong[0], FIELDS)
    return replace(source, columns={ours: str(theirs) for ours, theirs in columns.items()})


def _check_extra(files: list[Path]) -> None:
    """Refuse documents that this installation cannot read, before any file is read or skipped as faulty."""
    first_of_kind = {kind_of(path): path for path in reversed(files)}
    for kind, path in first_of_kind.items():
        if documents.lacks_extra(kind):
            raise InputError(f"{path}: {kind} files need other packages. {documents.INSTALL}")


def _in_folder(folder: Path) -> list[Path]:
    return [path for path in sorted(_walk(folder, set())) if path.is_file() and kind_of(path) in _IN_FOLDERS]


def _walk(folder: Path, entered: set[Path]) -> Iterator[Path]:
    """What is not hidden, at any depth. Links to folders are followed, but no folder is entered twice."""
    entered.add(folder.resolve())
    for path in sorted(folder.glob("[!.]*"), key=lambda path: (path.is_symlink(), path)):
        if path.is_dir() and path.resolve() not in entered:
            yield from _walk(path, entered)
        elif not path.is_dir() and not _is_lock(path):
            yield path


def _is_lock(path: Path) -> bool:
    """Whether this is the file that Word or PowerPoint keeps beside a document while it is open."""
    return path.name.startswith("~$")


def _report_others(folder: Path) -> None:
    """Count a folder's files that are not read, and refuse a folder that has no others."""
    found = Counter(kind_of(path) or "no suffix" for path in _walk(folder, set()) if path.is_file())
    others = {kind: count for kind, count in found.items() if kind not in _IN_FOLDERS}
    advice = f"For source code, give repo:{folder}, or a pattern such as '**/*.py'."
    if len(others) == len(found):
        raise InputError(f"{folder} holds no file that ends in {', '.join(READERS)}. {advice}")
    if others:
        counts = ", ".join(f"{count} {kind}" for kind, count in others.items())
        logger.warning(f"{folder}: left out files of other kinds: {counts}. {advice}")
