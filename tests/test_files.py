import errno
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import worldnets as wn
from tests.replay.rows import add_steps, counting
from worldnets._base import files
from worldnets._base.files import atomic_path

# The module is run by its path, which spares the process the import of torch.
WRITER = """
import runpy, sys
with runpy.run_path(sys.argv[1])["atomic_path"](sys.argv[2]) as temporary:
    temporary.write_text("theirs")
    temporary.with_name(".tmpOfALibrary").write_text("half")
    print("writing", flush=True)
    sys.stdin.read()
"""


def writer(path):
    command, pipe = [sys.executable, "-c", WRITER, files.__file__, path], subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
    assert process.stdout.readline() == "writing\n"
    return process


def write(path, text):
    with atomic_path(path) as temporary:
        temporary.write_text(text)


@pytest.mark.parametrize("name", ["model[1].safetensors", "é" * 127], ids=["brackets", "long"])
def test_the_next_save_removes_what_killed_writers_left(tmp_path, name):
    with writer(tmp_path / name) as process:
        process.kill()
    (tmp_path / ".notes.tmp").write_text("someone else's")
    assert len(list(tmp_path.iterdir())) == 3
    wn.save(wn.Critic(2, units=4), tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == [".notes.tmp", name]


def test_a_live_writer_is_left_alone_and_the_last_one_wins(tmp_path):
    with writer(path := tmp_path / "file") as process:
        write(path, "ours")
        assert path.read_text() == "ours"
        process.communicate()
    assert (process.returncode, path.read_text(), os.listdir(tmp_path)) == (0, "theirs", ["file"])


def test_writers_that_race_all_succeed(tmp_path):
    texts = [str(number) * 100 for number in range(100)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda text: write(tmp_path / "file", text), texts))
    assert (tmp_path / "file").read_text() in texts and os.listdir(tmp_path) == ["file"]


def test_a_claim_that_is_swept_before_it_is_locked_is_made_again(tmp_path, monkeypatch):
    lock = files.lock

    def sweep_first(file, wait):
        monkeypatch.setattr(files, "lock", lock)
        files.remove_abandoned(tmp_path.iterdir())
        lock(file, wait)

    monkeypatch.setattr(files, "lock", sweep_first)
    path, file = files.claim(tmp_path, "a", ".tmp")
    with file:
        assert list(tmp_path.iterdir()) == [path]


def test_the_home_folder_is_expanded(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    add_steps(counting(), range(3)).save("~/r.npz")
    wn.io.save_csv(torch.ones(2), "~/t.csv")
    assert sorted(os.listdir(tmp_path)) == ["r.npz", "t.csv"]
    assert len(wn.SequenceReplay.load("~/r.npz")) == 3
    assert wn.io.load_csv("~/t.csv").tolist() == [[1, 1]]


def test_a_folder_that_cannot_be_flushed_is_no_error_but_a_failing_disk_is(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    code = errno.EINVAL
    write(tmp_path / "file", "new")
    assert (tmp_path / "file").read_text() == "new"
    code = errno.EIO
    with pytest.raises(OSError, match="Input/output"):
        write(tmp_path / "file", "newer")
