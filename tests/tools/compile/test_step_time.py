"""The rates, and the timeline on which `plan` and `compile` spend them."""

import pytest

from longstride.tools.compile.rates import BEST, LIKELY, WORST, Rates, Transfer
from longstride.tools.compile.target import describe_target
from longstride.tools.compile.timeline import Timeline
from longstride.trainer.config.loader import load_config
from longstride.trainer.parallel.axes import AXES


def rates(*overrides, outlook=LIKELY):
    config = load_config("8b", overrides)
    return Rates(config, describe_target(config), outlook)


def gather(rates, axis, **sizes):
    return rates.transfer("all-gather", 2e9, dict.fromkeys(AXES, 1) | sizes, (axis,))


def test_a_collective_slows_kernels_only_while_it_sends():
    timeline = Timeline()
    end = timeline.start(Transfer(latency=1, sending=4, slowdown=0.25, on_network=False), "stream")
    timeline.compute("products", 10)
    timeline.wait(end)
    assert (timeline.now, timeline.spent["contention"], timeline.spent["collectives"]) == (11, 1, 0)


def test_collectives_take_turns_on_one_stream_and_not_on_two():
    timeline, transfer = Timeline(), Transfer(1, 2, 0, False)
    assert [timeline.start(transfer, stream) for stream in "aab"] == [3, 6, 3]
    timeline.compute("memory", 2)
    timeline.wait(6)
    assert timeline.spent["collectives"] == 4


def test_the_ends_of_the_range_are_the_published_rates():
    best, likely, worst = (rates(outlook=each) for each in (BEST, LIKELY, WORST))
    assert (best.products, worst.products) == pytest.approx((753e12, 701e12))
    assert worst.products < likely.products < best.products
    assert best.attention(4096, 128, backward=True) == pytest.approx(474e12)
    by_length = [likely.attention(length, 128, backward=False) for length in (256, 2048, 3000, 4096, 2**17)]
    assert by_length == sorted(set(by_length))


def test_a_collective_goes_at_the_networks_rate_only_if_it_leaves_the_nvlink_domain():
    hosts, racks = rates("cluster.hosts=8"), rates("cluster={gpu: GB200, hosts: 16, gpus_per_host: 4}")
    assert not gather(hosts, "tensor", fsdp=8, tensor=8).on_network
    assert 2e9 / gather(hosts, "fsdp", fsdp=8, tensor=8).sending == pytest.approx(47e9, rel=0.01)
    assert not gather(racks, "fsdp", fsdp=8, tensor=8).on_network


def test_a_gather_on_256_gpus_is_no_faster_at_worst_than_one_that_was_measured():
    """NVIDIA/nccl#1218 reports 200 GB/s for 2 GB."""
    seconds = gather(rates("cluster.hosts=32", outlook=WORST), "fsdp", fsdp=256).seconds
    assert 2e9 / seconds == pytest.approx(180e9, abs=20e9)
