"""What git ignores stays out of a `repo:` source, whatever becomes of git."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from hf_longctx import InputError
from hf_longctx.data.reading.sources import as_source

FILES = {"main.py": "run()", ".gitignore": "secrets.*", "secrets.yaml": "key", "lib/.gitignore": "*.pem"}
FILES |= {"lib/util.py": "pass", "lib/host.pem": "key", "lib/secrets.txt": "key"}


def git(folder, *arguments):
    settings = "-c user.name=a -c user.email=a@example.org -c protocol.file.allow=always"
    subprocess.run(["git", *settings.split(), *arguments], cwd=folder, check=True, capture_output=True)


def repository(folder):
    for name, text in FILES.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)
    for arguments in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(folder, *arguments)


def names(folder):
    return re.findall("==> (.*) <==", as_source(f"repo:{folder}").whole_text())


@pytest.fixture(autouse=True)
def _code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    repository("code")


def test_the_rules_hold_in_a_part_of_a_repository_and_without_one():
    assert names("code/lib") == ["util.py"]
    shutil.rmtree("code/.git")
    assert names("code") == ["lib/util.py", "main.py"]


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1", "safe.directory"), ("PATH", "", "Install git")],
)
def test_nothing_is_read_if_git_fails(variable, value, cause, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "no-such-file")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=cause):
        names("code")


def test_a_folder_that_has_no_rules_needs_no_git(monkeypatch):
    Path("plain").mkdir()
    Path("plain/a.py").write_text("pass")
    monkeypatch.setenv("PATH", "")
    assert names("plain") == ["a.py"]


def test_a_folder_that_is_ignored_whole_is_refused():
    Path("code/secrets.d").mkdir()
    Path("code/secrets.d/a.txt").write_text("key")
    with pytest.raises(InputError, match="ignored by git"):
        names("code/secrets.d")


def test_submodules_and_inner_repositories_are_read_by_their_own_rules(caplog):
    repository("engine")
    git("code", "submodule", "add", "../engine", "engine")
    git("code", "commit", "-m", "second")
    Path("code/engine/secrets.yaml").write_text("key")
    repository("code/tool")
    own = ["lib/util.py", "main.py"]
    assert names("code") == [f"{folder}{name}" for folder in ("engine/", "", "tool/") for name in own]
    git(".", "clone", "code", "copy")
    assert names("copy") == own and "copy/engine is not checked out" in caplog.text
