"""Outputs appear whole or not at all, one run at a time, and nothing is left beside them."""

import io
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hf_longctx import messages
from hf_longctx.messages import InputError, progress
from hf_longctx.outputs.journal import Journal
from hf_longctx.outputs.whole import locked, new_folder, whole_file, whole_folder, write_json

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def killed_during(block):
    """Enter the block in a child process, write to the path that it gives, and die there."""
    if not (child := os.fork()):
        try:
            with block() as path:
                (path / "config.json" if path.is_dir() else path).write_text("half")
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_run_leaves_no_model_and_the_next_one_cleans_up(exists, tmp_path):
    output = tmp_path / "out"
    if exists:
        output.mkdir()
    killed_during(lambda: new_folder(output))
    assert not (output / "config.json").exists() and output.exists() == exists
    with new_folder(output) as folder:
        assert folder.name == "out" and not names(folder)
        (folder / "config.json").write_text("whole")
    assert names(tmp_path) == ["out", "out/config.json"]


def test_a_killed_run_leaves_the_old_file(tmp_path):
    output = tmp_path / "out.jsonl"
    output.write_text("old")
    killed_during(lambda: whole_file(output))
    with locked(output):
        assert output.read_text() == "old"
    assert names(tmp_path) == ["out.jsonl"]


def test_a_failure_leaves_not_even_the_folders_above(tmp_path):
    with pytest.raises(OSError, match="full"), new_folder(tmp_path / "a" / "b" / "out") as folder:
        (folder / "config.json").write_text("half")
        raise OSError("full")
    assert not names(tmp_path)


def test_a_folder_in_use_is_refused_as_new_and_keeps_its_files_when_added_to(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="already in use"), new_folder(tmp_path):
        pass
    with whole_folder(tmp_path) as folder:
        (folder / "config.json").write_text("whole")
    assert names(tmp_path) == ["config.json", "notes.txt"]


def test_a_link_leads_to_the_same_lock_and_stays_a_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "out")
    with locked(tmp_path / "out"), pytest.raises(InputError, match="Another run"), locked(tmp_path / "link"):
        pass
    write_json(tmp_path / "link", 1)
    assert (tmp_path / "link").is_symlink() and (tmp_path / "out").read_text() == "1\n"


def test_runs_that_race_for_a_lock_never_hold_it_together(tmp_path):
    holders, crowds = [], []

    def attempt(number):
        try:
            with locked(tmp_path / "out"):
                holders.append(number)
                time.sleep(0.0005)
                crowds.append(len(holders))
                holders.remove(number)
        except InputError:
            pass

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(attempt, range(300)))
    assert set(crowds) == {1}


def test_a_journal_computes_only_what_was_cut_short(tmp_path):
    path, computed = tmp_path / "journal.jsonl", []

    def ask_all():
        journal = Journal(path, "model")
        return [journal.get_or_compute(n, lambda n=n: computed.append(n) or n * n) for n in range(3)]

    ask_all()
    path.write_bytes(path.read_bytes()[:-3])
    assert ask_all() == ask_all() == [0, 1, 4]
    assert computed == [0, 1, 2, 2]


def test_progress_in_a_log_is_plain_lines_with_the_time(monkeypatch):
    monkeypatch.setattr("sys.stderr", log := io.StringIO())
    assert list(progress(range(3), "Quick")) == [0, 1, 2] and not log.getvalue()

    monkeypatch.setattr(messages, "SECONDS_BETWEEN_LINES", 0)
    for _ in progress(range(2), "Outer", unit="row"):
        with progress(description="Inner", total=1, leave=True) as bar:
            bar.update()
            bar.set_postfix(loss=1)
    assert all(line.isprintable() for line in log.getvalue().split("\n"))
    assert log.getvalue().splitlines()[-1].startswith("Outer: 100% 2/2 [00:00<00:00")
