"""`plan --suggest`, with no compiler."""

import pytest

from support.commands import call
from support.plans import plan


def suggestions(config, *overrides):
    return plan(config, "--suggest", "--confirm=0", *overrides)["layouts"]


@pytest.mark.parametrize("config", ["8b", "30b-a3b", "8b-128k"])
def test_layouts_come_fastest_first_and_their_overrides_fit(config):
    found = suggestions(config)
    plans = [plan(config, *layout["overrides"]) for layout in found[:3]]
    seconds = [each["timing"]["step_seconds"] for each in plans]
    assert seconds[0] < seconds[1] < seconds[2] and seconds[0] <= plan(config)["timing"]["step_seconds"] * (1 + 1e-9)
    for layout, each in zip(found, plans, strict=False):
        assert each["memory"]["fits"] and each["memory"]["total"] == pytest.approx(layout["memory"])


def test_a_slow_network_costs_time_and_a_cluster_that_is_too_small_is_refused():
    fast, slow = (suggestions("70b", f"cluster.network={rate} GB/s")[0]["step_seconds"] for rate in (400, 2))
    assert slow > 1.1 * fast
    assert "No mesh of 8 x B200 fits in memory" in call("plan", "500b", "--suggest", "cluster.hosts=1").expect(2).err
