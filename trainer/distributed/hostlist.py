"""Expands lists of hosts in Slurm's notation: `a,b`, `node[01-04,09]`, `rack[1-2]-gpu[1-8]`.

No library fits. The order decides the ranks, but ClusterShell's NodeSet sorts it, and python-hostlist is under the GPL.
"""

import itertools
import re
from collections.abc import Iterator

from longstride.data.base.errors import InputError

MAX_HOSTS = 100_000
_MAX_GROUPS = 8
_ITEM = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_GROUP = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?")


def expand_hosts(text: str) -> list[str]:
    if _ITEM.sub("", text).replace(",", "").strip():
        raise InputError(f"The brackets in the host list {text[:200]!r} do not match.")
    names = (name for item in _ITEM.findall(text) for name in _expand(item))
    hosts = list(itertools.islice(names, MAX_HOSTS + 1))
    if len(hosts) > MAX_HOSTS:
        raise InputError(f"The host list {text[:200]!r} names more than {MAX_HOSTS:,} hosts.")
    return hosts


def _expand(item: str) -> Iterator[str]:
    if item.count("[") > _MAX_GROUPS:
        raise InputError(f"The host name {item[:200]!r} has more than {_MAX_GROUPS} pairs of brackets.")
    if not (group := _GROUP.search(item)):
        yield item
        return
    for part in group[1].split(","):
        span = _RANGE.fullmatch(part)
        if not span or int(span[2] or span[1]) < int(span[1]):
            raise InputError(f"{part[:50]!r} in the host list {item[:200]!r} is not a number or a range like 01-16.")
        for number in range(int(span[1]), int(span[2] or span[1]) + 1):
            for rest in _expand(item[group.end() :]):
                yield f"{item[: group.start()]}{number:0{len(span[1])}d}{rest}"
