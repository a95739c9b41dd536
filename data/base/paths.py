"""Splitting paths, URLs and globs, and walking folders, in the same way for token shards and for raw text."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from longstride.data.base.errors import InputError

T = TypeVar("T")
WILDCARD = re.compile(r"[*?\[]")


def split_location(location: str) -> tuple[str, str]:
    """Splits a path or URL into its folder, with the slash, and its last name. `os.path.split` breaks `s3://name`."""
    cut = location.rfind("/") + 1
    return location[:cut], location[cut:]


def split_glob(path: str, exists: Callable[[str], bool]) -> tuple[str, str]:
    """Splits a glob into its fixed folder and the pattern. In an existing folder's name, wildcards are literal."""
    end = 0
    while (wildcard := WILDCARD.search(path, end)) and (end := path.find("/", wildcard.end()) + 1):
        if not exists(path[:end]):
            break
    cut = path.rfind("/", 0, wildcard.start() if wildcard else None) + 1
    return path[:cut], path[cut:]


def walk(
    top: str,
    entries: Callable[[str], Mapping[str, T]],
    enters: Callable[[str, T, tuple[str, ...]], bool],
    max_depth: int,
    location: Callable[[str], str] = str,
) -> Iterator[tuple[str, T]]:
    """Yields the path and entry of everything under `top` that is not entered. Unlike fsspec's walk, it follows links.

    `entries` lists one folder. `enters` decides whether to descend, given an entry and the folders above it.
    """

    def within(*folders: str) -> Iterator[tuple[str, T]]:
        if len(folders) > max_depth + 1:
            where = location(folders[-1])
            raise InputError(f"{where} lies over {max_depth} folders deep. Does a link lead in a circle?")
        for path, entry in entries(folders[-1]).items():
            yield from within(*folders, path) if enters(path, entry, folders) else [(path, entry)]

    return within(top)
