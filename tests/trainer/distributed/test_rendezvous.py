from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import permutations

import pytest

from longstride.data.base.errors import FaultError, InputError
from longstride.trainer.distributed import join
from longstride.trainer.distributed import rendezvous as rendezvous_module
from longstride.trainer.distributed.rank_info import RankInfo, free_port
from longstride.trainer.distributed.rendezvous import LocalRank, Member, check_members, connect, rendezvous


def member(rank, **changes):
    return replace(Member(rank, f"host{rank // 2}", f"machine{rank // 2}", {"jax": "1"}, {"run.seed": "0"}), **changes)


def call_roll(members, size, timeout=60, meanwhile=lambda info: None):
    info = RankInfo(0, size, "127.0.0.1", free_port(), "N")
    with ThreadPoolExecutor(len(members)) as threads:
        leader = threads.submit(rendezvous, info, members[0], timeout)
        meanwhile(info)
        calls = [leader, *(threads.submit(rendezvous, replace(info, rank=m.rank), m, timeout) for m in members[1:])]
        return [call.exception() or call.result() for call in calls]


def test_ranks_learn_their_seats_although_a_health_check_calls_first():
    def health_check(info):
        with connect(info, 60) as connection:
            connection.sendall(b"GET / HTTP/1.0\r\n\r\n")

    local_ranks = call_roll([member(rank) for rank in range(201)], 201, meanwhile=health_check)
    assert local_ranks == [LocalRank(0, 2), LocalRank(1, 2)] * 100 + [LocalRank(0, 1)]


def test_the_rank_with_another_version_is_named_even_if_it_is_the_first():
    errors = call_roll([member(0, versions={"jax": "2"}), member(1), member(2)], 3)
    assert {type(error) for error in errors} == {FaultError}
    assert all(str(error).startswith("Rank 0 on host0 has jax 2, but rank 1 has 1.") for error in errors)


def test_the_lowest_rank_that_differs_is_named_in_any_order_of_arrival():
    members = [member(rank, settings={"run.seed": str(int(rank >= 3))}) for rank in range(5)]
    for arrivals in permutations(members[1:]):
        with pytest.raises(InputError, match=r"^Rank 3 on host1 has run.seed 1, but rank 0 has 0\."):
            check_members([members[0], *arrivals])


def test_one_rank_given_twice():
    errors = call_roll([member(0), member(1), member(1)], 3)
    assert all(isinstance(error, InputError) and "was given to two processes" in str(error) for error in errors)


def test_a_missing_first_rank_is_named():
    with pytest.raises(FaultError, match=r"Rank 0 did not answer at 127.0.0.1:\d+ within 0.2 s.*2 processes were"):
        rendezvous(RankInfo(1, 2, "127.0.0.1", free_port(), "N"), member(1), 0.2)


@pytest.mark.parametrize(
    ("counts", "kind", "wanted", "cause"),
    [
        ([7, 8, 8], "B200", None, "Rank 0 on h has 7 B200 devices, but 8 B200 were expected"),
        ([4, 4], "B200", 8, "has 4 B200 devices, but 8 were expected"),
        ([8, 8], "cpu", 8, "JAX cannot use its GPUs"),
        ([1, 1], "cpu", None, "JAX cannot use its GPUs"),
    ],
)
def test_device_counts(counts, kind, wanted, cause):
    with pytest.raises(FaultError, match=cause):
        join.check_devices([("h", count, kind) for count in counts], wanted, expect_gpus=True)


def test_settings_travel_as_a_digest_and_a_difference_is_still_named(monkeypatch):
    sent, send = [], rendezvous_module._send
    monkeypatch.setattr(rendezvous_module, "_send", lambda to, message: (sent.append(str(message)), send(to, message)))
    many = {f"data.sources.{number}.path": "somewhere" for number in range(1000)}
    members = [member(rank, settings=many | {"run.seed": str(int(rank >= 7))}) for rank in range(9)]
    assert all("Rank 7 on host3 has run.seed 1, but rank 0 has 0" in str(error) for error in call_roll(members, 9))
    assert sum(len(message) > 500 for message in sent) == 1


WAITED = "Unable to initialize backend '{}': Getting local topologies failed: GetKeyValue() timed out with key"


@pytest.mark.parametrize(
    ("healthy", "faulty"),
    [
        ((0, WAITED.format("cuda")), (0, "Unable to initialize backend 'cuda': CUDA_ERROR_SYSTEM_NOT_READY")),
        ((0, WAITED.format("cuda")), (0, WAITED.format("cpu"))),
        ((8, "B200"), (1, "cpu")),
        ((8, "B200"), (7, "B200")),
    ],
)
@pytest.mark.parametrize("rank", [0, 1])
def test_the_host_on_which_cuda_fails_is_named_and_not_one_that_waited_for_it(healthy, faulty, rank):
    found = [("sound", *healthy)]
    found.insert(rank, ("faulty", *faulty))
    with pytest.raises(FaultError, match=f"^Rank {rank} on faulty "):
        join.check_devices(found, None, expect_gpus=True)
