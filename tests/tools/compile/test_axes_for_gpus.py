"""XLA's real GPU compiler on experts, and on the expert, context and pipeline axes."""

import itertools
from importlib import metadata

import pytest

from support.commands import longstride

pytestmark = [
    pytest.mark.gpu_compile,
    pytest.mark.skipif(
        metadata.version("jax").startswith("0.10."), reason="minutes each, for a JAX that is not for GPUs"
    ),
]
SMALL = ["1b", "model.layers=4", "model.scan=true", "data.seq_len=512", "train={batch_size: 32, microbatches: 1}"]
EXPERT_PARALLEL = {("all-gather", "fsdp"), ("all-to-all", "fsdp")}
EXPERT_PARALLEL |= {(kind, "expert") for kind in ("all-gather", "reduce-scatter", "all-reduce")}
EXPECTED = {
    "30b-a3b": {("all-gather", "fsdp"), ("reduce-scatter", "fsdp")},
    "8b-128k": {("all-to-all", "context"), ("all-gather", "fsdp", "context"), ("reduce-scatter", "fsdp", "context")},
    "235b-a22b": EXPERT_PARALLEL,
    "671b-a37b": EXPERT_PARALLEL,
    "70b": set(itertools.product(("all-gather", "reduce-scatter"), ("fsdp", "tensor"))),
}
LEAST_MFU = {"70b": 0.508, "30b-a3b": 0.32, "235b-a22b": 0.30}


def compiled(*arguments):
    return longstride("compile", *arguments, "--json").expect(0).json


@pytest.mark.parametrize("name", EXPECTED)
def test_the_shipped_configs_fit_with_only_the_expected_collectives(name):
    report = compiled(name)
    assert report["fits"] and report["involuntary_rematerializations"] == 0
    assert {(each["kind"], *each["axes"]) for each in report["collectives"] if each["bytes"] > 50e6} == EXPECTED[name]
    plan, estimate = longstride("plan", name, "--json").json, report["estimate"]
    assert 0.75 < report["memory"]["total"] / plan["memory"]["total"] < 1.05
    assert plan["timing"]["step_seconds"] == pytest.approx(estimate["step_seconds"], rel=0.05)
    assert estimate["mfu"] > LEAST_MFU.get(name, 0)
    assert (estimate["host_waits"] > 0) == (EXPECTED[name] == EXPERT_PARALLEL)
    if "-a" in name:
        assert report["flops"]["grouped_products"] > report["flops"]["products"]
        assert estimate["seconds"]["collectives"] < 0.1 * estimate["step_seconds"]


def test_the_hybrid_fits():
    """`full` is the least to which its own `auto` falls back, and compiles in a fraction of the time."""
    report = compiled("80b-a3b", "model.remat=full")
    assert report["fits"] and report["attention"] == "cudnn" and report["involuntary_rematerializations"] == 0
    large = {(each["kind"], *each["axes"]) for each in report["collectives"] if each["bytes"] > 50e6}
    assert large == {("all-gather", "fsdp"), ("reduce-scatter", "fsdp")}


def test_flops_do_not_grow_with_the_number_of_experts():
    few, many = (
        compiled(*SMALL, f"model.experts={{count: {count}, active: 2, mlp_dim: 1024}}", "model.vocab_size=128")["flops"]
        for count in (8, 64)
    )
    half_a_tile_each = 6 * 3 * 2048 * 1024 * 4 * 64 * (64 - 8)
    assert many["grouped_products"] - half_a_tile_each == pytest.approx(few["grouped_products"], rel=0.001)


def test_activation_memory_falls_in_proportion_to_context():
    long = [*SMALL, "model.layers=16", "model.remat=dots", "model.vocab_size=128", "data.seq_len=65536"]
    long += ["data.packing=stream"]
    two, eight = (
        compiled(*long, "train.batch_size=1", f"mesh.context={size}", f"cluster.gpus_per_host={size}")["memory"]
        for size in (2, 8)
    )
    assert two["temporaries"] / eight["temporaries"] == pytest.approx(4, rel=0.15)


@pytest.mark.parametrize(
    "layout",
    [
        "mesh.tensor=2 train.microbatches=2 divergence.replay_every=100",
        "mesh.context=2 mesh.pipeline=2 mesh.tensor=2 train.microbatches=4",
        "mesh.expert=4 model.experts.count=8 model.experts.active=2 model.experts.mlp_dim=256",  # By all-to-all.
    ],
)
def test_loops_that_keep_everything_compile_with_interleaved_exchanges(layout):
    assert compiled(*SMALL, *layout.split())["recomputed"] == 0


def test_a_suggestion_is_confirmed_by_the_compiler():
    best = longstride("plan", *SMALL, "--suggest", "--confirm=1", "--json").expect(0).json["layouts"][0]
    assert best["compiled"] and best["step_seconds"] == compiled(*SMALL, *best["overrides"])["estimate"]["step_seconds"]
