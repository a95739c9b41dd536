import contextlib
import os

import pytest

from longstride.data.base.errors import FaultError, InputError
from longstride.trainer.distributed import shared_files
from support.light_ranks import light_ranks
from support.throttle import throttled

LARGE = os.urandom(50_000).hex()


@pytest.fixture(scope="module")
def on_three_ranks():
    with light_ranks(3) as run:
        yield run


@pytest.mark.slow
def test_a_value_that_is_long_on_its_way_arrives():
    with contextlib.ExitStack() as links:

        def reach(rank, address):
            slow = rank and links.enter_context(throttled(f"http://{address}", bytes_a_second=len(LARGE) / 2 / 7))
            return slow.removeprefix("http://") if slow else address

        with light_ranks(2, timeout=30, reach=reach) as run:
            assert run(lambda peers: peers.from_leader("send", lambda: LARGE)) == [LARGE] * 2


def test_large_answers_go_through_the_folder_and_leave_nothing(on_three_ranks, tmp_path, monkeypatch):
    read, read_part = [], shared_files.read_part
    monkeypatch.setattr(shared_files, "read_part", lambda *where: read.append(read_part(*where)) or read_part(*where))

    def talk(peers):
        peers = peers.channel(folder=tmp_path / "run")
        small = peers.from_leader("small", lambda: "small"), peers.scatter("small", lambda: [4, 5, 6])
        return *small, peers.from_leader("all", lambda: LARGE), peers.scatter("each", lambda: ["a", LARGE, None])

    assert on_three_ranks(talk) == [("small", 4, LARGE, "a"), ("small", 5, LARGE, LARGE), ("small", 6, LARGE, None)]
    assert sorted(map(len, read)) == [3, 4, *[len(LARGE) + 2] * 4] and not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_written_stops_no_message(on_three_ranks, tmp_path, caplog):
    (tmp_path / "file").touch()
    answers = on_three_ranks(lambda peers: peers.channel(folder=tmp_path / "file").from_leader("all", lambda: LARGE))
    assert answers == [LARGE] * 3 and "goes through rank 0" in caplog.text


def test_a_rank_that_does_not_see_the_folder_is_named_on_all(on_three_ranks, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_files, "_APPEAR_SECONDS", 0)
    errors = on_three_ranks(lambda p: p.channel(folder=tmp_path / str(p.rank // 2)).from_leader("all", lambda: LARGE))
    assert all("is not the folder that rank 0 sees" in str(error) for error in errors)
    assert str(errors[0]).startswith("Rank 2: ")


def test_one_ranks_error_is_every_ranks(on_three_ranks):
    def fail(peers):
        if peers.rank == 1:
            raise InputError("no such shard")

    errors = on_three_ranks(lambda peers: peers.together("read", lambda: fail(peers)))
    assert all(isinstance(error, InputError) and "no such shard" in str(error) for error in errors)


def test_ranks_are_counted_in_groups(on_three_ranks, monkeypatch):
    monkeypatch.setattr("longstride.trainer.distributed.peers._GROUP", 2)
    assert on_three_ranks(lambda peers: peers.decide("count", lambda: peers.rank or None, list)) == [[None, 1, 2]] * 3


def test_a_rank_that_stays_away_is_named(on_three_ranks):
    def meet(peers):
        channel = peers.channel(timeout=2)
        return peers.rank != 1 and channel.together("meet")

    first, _, last = on_three_ranks(meet)
    assert isinstance(first, FaultError) and str(first) == str(last) == "No word from rank 1 within 2 s, at: meet."
