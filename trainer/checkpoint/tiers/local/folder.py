"""Stores one rank's pieces on its host: `DIR/run-<hash of run.dir>/<host>-<n>/<save>/<piece>`. Imports no JAX.

A save's name is never used twice. A file ends with a checksum of its content, that name and its piece's number.
Nothing is flushed, since a file that a power cut tears fails its checksum.
"""

import os
import shutil
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import xxhash

from longstride.data.base.errors import InputError
from longstride.trainer.checkpoint.format import records
from longstride.trainer.distributed.rank_info import host_name

_CHECKSUM_BYTES = 8


def folder_on(host: str, template: str) -> Path:
    return Path(template.replace("{host}", host.replace("/", "_")))


def refuse_a_strangers(template: str, run_dir: Path) -> None:
    if problem := HostFolder(template, run_dir, host_name(os.environ), 0).problem:
        raise InputError(f"checkpoint.local.dir: {problem} Have it removed, or choose another folder.")


class HostFolder:
    def __init__(self, template: str, run_dir: Path, host: str, number: int) -> None:
        """`number` tells apart the processes of a host. The claim on the run folder keeps every other job out."""
        self._home = folder_on(host, template) / f"run-{records.sha256(bytes(run_dir))[:16]}"
        self.path = folder_on(host, str(self._home / f"{{host}}-{number}"))

    @property
    def problem(self) -> str | None:
        """Why the folder is unsafe, if it is. Its name can be guessed, and anyone can write to /dev/shm."""
        try:
            status = self._home.lstat()
        except OSError:
            return None
        is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o022
        return None if is_ours else f"{self._home} is a link, another user's, or writable by others."

    def write(self, save: str, pieces: Mapping[int, Sequence[np.ndarray]]) -> None:
        self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if problem := self.problem:
            raise PermissionError(problem)
        (self.path / save).mkdir(parents=True, exist_ok=True)
        for piece, slices in pieces.items():
            checksum = xxhash.xxh3_64(f"{save}/{piece}".encode())
            with (self.path / save / str(piece)).open("wb") as file:
                for part in slices:
                    checksum.update(part.view(np.uint8).data)
                    file.write(part.view(np.uint8).data)
                file.write(checksum.digest())

    def read(self, save: str) -> tuple[dict[int, np.ndarray], list[str]]:
        """The bytes of each intact piece, and what is wrong with the others."""
        if problem := self.problem:
            return {}, [problem]
        pieces, problems = {}, []
        for path in (path for path in (self.path / save).glob("*") if path.name.isdecimal()):
            try:
                content = path.read_bytes()
            except OSError as error:
                problems.append(f"{path} cannot be read: {error.strerror}.")
                continue
            piece = np.frombuffer(content, np.uint8)[:-_CHECKSUM_BYTES]
            checksum = xxhash.xxh3_64(f"{save}/{path.name}".encode())
            checksum.update(piece.data)
            if checksum.digest() == content[-_CHECKSUM_BYTES:]:
                pieces[int(path.name)] = piece
            else:
                problems.append(f"{path} does not match its checksum.")
        return pieces, problems

    def keep_only(self, save: str | None) -> None:
        for path in () if self.problem else self.path.glob("*"):
            if path.name != save:
                shutil.rmtree(path, ignore_errors=True)

    def remove(self) -> None:
        """Removes all of the run's pieces on this host, whichever process wrote them."""
        if not self.problem:
            shutil.rmtree(self._home, ignore_errors=True)
