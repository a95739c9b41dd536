import errno
import fcntl
import os
import socket
import subprocess
import sys

import psutil
import pytest

from longstride.data.base import lock
from longstride.data.base.errors import InputError
from longstride.data.base.lock import has_died, holder, try_lock


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_TOUCH_SECONDS", 0.02)
    return tmp_path / "lock"


def test_a_lock_keeps_others_out_until_it_is_closed_whoever_reads_its_file(path):
    with try_lock(path):
        assert holder(path) == (f"process {os.getpid()} on {socket.gethostname()}", False)
        assert not has_died(path) and try_lock(path) is None
    assert holder(path) == ("", False) and not has_died(path)
    with try_lock(path), path.open("r+") as file:
        for other_program in (fcntl.flock, fcntl.lockf):
            with pytest.raises(BlockingIOError):
                other_program(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize("local", [["flock"], ["fcntl"], ["flock", "fcntl"]], ids=" and ".join)
def test_a_second_host_is_kept_out_where_these_locks_do_not_reach_it(path, monkeypatch, local):
    with try_lock(path):
        first = path.read_text()
        monkeypatch.setattr(socket, "gethostname", lambda: "second")
        for name in local:
            monkeypatch.setattr(fcntl, name, lambda *_: None)
        assert try_lock(path) is None and path.read_text() == first
    with try_lock(path):
        assert path.read_text().endswith(" on second\n")


def test_a_killed_holder_is_known_to_be_dead_and_keeps_no_host_out(path, monkeypatch):
    script = "import os, pathlib, sys; from longstride.data.base.lock import *; try_lock(pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", f"{script}; os.kill(os.getpid(), 9)", path])
    assert has_died(path)
    monkeypatch.setattr(socket, "gethostname", lambda: "second")
    monkeypatch.setattr(lock, "_WATCH_SECONDS", 0.2)
    assert not has_died(path)
    with try_lock(path):
        assert path.read_text().endswith(" on second\n")


def test_a_child_that_has_the_file_open_does_not_keep_the_lock(path):
    with try_lock(path):
        opened = [file.fd for file in psutil.Process().open_files() if file.path == str(path)]
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=opened)
    with child, try_lock(path):
        assert opened


def test_a_file_system_whose_two_kinds_of_lock_are_one(path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", fcntl.lockf)  # This one is in the way of the same process's other lock.
    with try_lock(path):
        assert try_lock(path) is None


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
@pytest.mark.parametrize("call", ["flock", "fcntl"])
def test_a_file_system_without_locks_is_refused(path, monkeypatch, call, code):
    def refuse(*_):
        raise OSError(code, "no locks")

    monkeypatch.setattr(fcntl, call, refuse)
    with pytest.raises(InputError, match=r"has no locks.*-o flock"):
        try_lock(path)


def test_a_link_in_place_of_the_lock_is_not_followed(path, tmp_path):
    (tmp_path / "precious").write_text("kept")
    path.symlink_to(tmp_path / "precious")
    with pytest.raises(OSError, match="symbolic link"):
        try_lock(path)
    assert (tmp_path / "precious").read_text() == "kept"
