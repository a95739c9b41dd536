"""XLA's real GPU compiler on the shipped configs, for clusters that are not there."""

import math
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest

from longstride.tools.compile import hlo
from longstride.trainer.config.loader import load_config
from longstride.trainer.costs.size import flops_per_token, parameter_count
from longstride.trainer.model.slots import stored_shapes
from support.commands import longstride

pytestmark = pytest.mark.gpu_compile
IS_NEW_JAX = tuple(map(int, metadata.version("jax").split(".")[:2])) >= (0, 12)
new_jax = pytest.mark.skipif(not IS_NEW_JAX, reason="before jax 0.12, products cannot write into a stack")
CLUSTERS = {"500b": ("B200", 5120, [5, 128, 8]), "8b": ("H100", 8, [1, 8, 1])}
SCATTERS = {"500b": (("all-to-all", "bf16"), 2), "8b": (("reduce-scatter", "f32"), 4)}
SMALL = ["1b", "model.layers=2", "data.seq_len=128", "train.microbatches=1", "mesh.data=2"]


@pytest.fixture(scope="module", params=CLUSTERS)
def program(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("compiled") / "step.hlo"
    report = longstride("compile", request.param, "--hlo", path, "--json").expect(0).json
    config = load_config(request.param)
    data, fsdp, tensor = report["mesh"].values()
    layer = [shape[1:] for shape in stored_shapes(config.model).values() if len(shape) == 3]
    return SimpleNamespace(
        name=request.param,
        report=report,
        arrays=hlo.Module(path.read_text()).arrays_in_memory(),
        model=config.model,
        microbatches=config.train.microbatches,
        data=data,
        fsdp=fsdp,
        tensor=tensor,
        chunks=2 if tensor > 1 else 1,
        tokens=config.train.batch_size * config.data.seq_len // (data * fsdp * config.train.microbatches),
        layer=sum(map(math.prod, layer)) // tensor,
        table=config.model.padded_vocab * config.model.dim // tensor,
    )


def along(report, *axes):
    return {(each["kind"], each["dtype"]): each for each in report["collectives"] if each["axes"] == list(axes)}


def test_it_is_compiled_for_the_whole_cluster_and_fits(program):
    report = program.report
    assert (report["gpu"], report["devices"], list(report["mesh"].values())) == CLUSTERS[program.name]
    assert report["fits"]
    assert report["memory"]["state"] < report["memory"]["total"] < report["memory"]["usable"]
    assert report["involuntary_rematerializations"] == 0


def test_weights_are_gathered_in_bfloat16_once_for_each_pass(program):
    collectives = along(program.report, "fsdp")
    # The tables come once a step, and so does the first layer, ahead of the loops.
    weights = (2 * program.model.layers * program.microbatches + 1) * program.layer + 2 * program.table
    assert collectives["all-gather", "bf16"]["bytes"] == pytest.approx(2 * weights, rel=0.01)
    rows = load_config(program.name).train.batch_size  # In float32 there is only each row's loss, for its source.
    assert collectives.get(("all-gather", "f32"), {"bytes": 0})["bytes"] <= 4 * rows


def test_gradients_are_scattered_as_the_config_says_and_cross_replicas_once(program):
    weights = program.model.layers * program.layer + 2 * program.table
    turns = program.model.layers * program.microbatches + 1  # Each scatters the gradients of the one before.
    collectives = along(program.report, "fsdp")
    kind, width = SCATTERS[program.name]
    assert collectives[kind]["bytes"] == width * (turns * program.layer + 2 * program.table)
    assert ("reduce-scatter", "bf16") not in collectives
    if program.data > 1:
        assert along(program.report, "data")["all-reduce", "f32"]["bytes"] == 4 * weights // program.fsdp


def test_nothing_else_of_any_size_is_moved(program):
    wanted = {("all-gather", "bf16", "fsdp"), (*SCATTERS[program.name][0], "fsdp")}
    if program.name == "500b":  # Activations go in and out of each sublayer, where they would otherwise be all-reduced.
        wanted |= {
            ("all-gather", "bf16", "tensor"),
            ("reduce-scatter", "bf16", "tensor"),
            ("all-reduce", "f32", "data"),
        }
    large = [each for each in program.report["collectives"] if each["bytes"] > 50e6]
    assert {(each["kind"], each["dtype"], *each["axes"]) for each in large} == wanted


def test_no_device_holds_all_the_weights(program):
    model, shards = program.model, program.fsdp * program.tensor
    assert program.report["memory"]["state"] == pytest.approx(12 * parameter_count(model) / shards, rel=0.02)
    assert along(program.report, "fsdp")["all-gather", "bf16"]["largest"] <= 2 * max(program.layer, program.table)
    # Gathered layers that were kept for the backward pass would be stacked.
    counts = {model.layers, *(group["layers"] for group in program.report["remat"])}
    stacked = {array.shape[1:] for array in program.arrays if array.shape and array.shape[0] in counts}
    columns = model.mlp_dim // program.tensor
    assert (model.dim // program.fsdp, columns) in stacked
    if program.tokens // program.chunks != model.dim:  # Or kept activations have that shape too.
        assert (model.dim, columns) not in stacked
    assert not {(columns, model.dim), (model.dim, model.kv_heads * model.head_dim)} & stacked


def test_kept_activations_are_split_along_the_tensor_axis(program):
    shapes, tokens = {array.shape for array in program.arrays}, program.tokens // program.chunks
    for group in program.report["remat"]:
        assert (group["layers"], tokens // program.tensor, program.model.dim) in shapes
        assert program.tensor == 1 or (group["layers"], tokens, program.model.dim) not in shapes


def test_no_device_holds_all_of_its_tokens_logits(program):
    columns, dim = program.model.padded_vocab // program.tensor, program.model.dim
    others = [math.prod(a.shape) // columns for a in program.arrays if a.shape[-1:] == (columns,)]
    assert others
    assert max(set(others) - {dim}) * columns <= program.tokens * program.model.padded_vocab / 2


@new_jax
def test_the_estimate_and_what_is_recomputed_and_waited_for(program):
    estimate = program.report["estimate"]
    assert program.report["attention"] == "cudnn"
    assert estimate["mfu"] >= {"500b": 0.48, "8b": 0.556}[program.name]
    assert estimate["host_waits"] == 0
    assert estimate["seconds"]["collectives"] < 0.05 * estimate["step_seconds"]
    assert program.report["recomputed"] < 0.12


@new_jax
def test_a_plan_has_nearly_the_compilers_pace_and_500b_meets_its_deadline_at_the_slow_end(program):
    estimate, timing = program.report["estimate"], longstride("plan", program.name, "--json").json["timing"]
    assert timing["step_seconds"] == pytest.approx(estimate["step_seconds"], rel=0.03)
    if program.name == "500b":
        slowest = timing["wall_seconds"] / timing["step_seconds"] * estimate["step_seconds_range"][1]
        assert slowest < 76 * 86400


def test_the_compiler_agrees_with_the_flops_and_nearly_with_the_memory_of_a_plan(program):
    config, flops = load_config(program.name), program.report["flops"]
    tokens = config.train.batch_size * config.data.seq_len / program.report["devices"]
    counted = tokens * flops_per_token(config.model, config.data.seq_len) * (1 + program.report["recomputed"])
    # Attention's backward kernel computes the scores again, which no count of a model's FLOPs includes.
    assert counted < sum(flops.values()) < counted + flops["attention"] / 6
    planned = longstride("plan", program.name, "--json").json["memory"]["total"]
    assert program.report["memory"]["total"] == pytest.approx(planned, rel=0.1)


@new_jax
def test_1b_with_documents_moves_little_and_never_waits_for_the_host():
    one_gpu = ["cluster.gpus_per_host=1", "train.batch_size=16", "train.microbatches=4", "data.packing=document"]
    report = longstride("compile", "1b", *one_gpu, "--json").expect(0).json
    assert report["estimate"]["bytes_per_token"] <= 6e6
    assert report["estimate"]["mfu"] >= 0.55
    assert report["estimate"]["host_waits"] == 0


@pytest.mark.parametrize("program", ["8b"], indirect=True)
def test_every_product_of_a_layer_is_an_fp8_call(program):
    report, bf16 = longstride("compile", "8b", "model.fp8=true", "--json").expect(0).json, program.report
    tokens = program.tokens * program.microbatches
    assert report["flops"]["fp8_products"] == 6 * program.model.layers * program.layer * tokens
    assert report["flops"]["products"] == 6 * program.table * tokens
    assert (
        along(report, "fsdp")["all-gather", "u8"]["bytes"] < 0.51 * along(bf16, "fsdp")["all-gather", "bf16"]["bytes"]
    )
    assert not IS_NEW_JAX or bf16["estimate"]["step_seconds"] >= 1.3 * report["estimate"]["step_seconds"]


def test_the_start_up_check_of_fp8_finds_its_calls_and_an_a100_is_refused():
    script = """
import jax
from longstride.tools.compile import target
from longstride.trainer.config.loader import load_config
from longstride.trainer.engine.training_spec import compiler_options, training_spec
from longstride.trainer.engine import kernel_checks
from longstride.trainer.parallel.mesh import build_mesh

config = load_config("1b", ["model.fp8=true", "cluster.gpus_per_host=1"])
mesh = build_mesh(config.mesh, target.absent_devices(target.describe_target(config)))
everywhere = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
shapes = [((256, 128), "bfloat16"), ((128, 64), "float32"), ((256, 64), "bfloat16")]
products = jax.jit(kernel_checks.fp8_products, static_argnums=0)
inputs = [jax.ShapeDtypeStruct(*each, sharding=everywhere) for each in shapes]
spec = training_spec(config, mesh)
options = compiler_options(spec) | {"xla_gpu_autotune_level": 0}
print(kernel_checks.fp8_calls(products.lower(spec, *inputs).compile(options)))
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) == 3
    assert "has no fp8" in longstride("compile", "1b", "model.fp8=true", "cluster.gpu=A100").expect(2).err


def test_auto_keeps_more_in_some_layers_and_a_plan_takes_its_pace_from_the_estimate():
    tight = ["1b", "cluster.gpus_per_host=1", "train.batch_size=8", "train.microbatches=1", "cluster.gpu_memory=45 GB"]
    report = longstride("compile", *tight, "data.packing=stream", "--json").expect(0).json
    fewer, more = report["remat"]
    assert set(fewer["keeps"]) < set(more["keeps"])
    assert 0.85 * report["memory"]["usable"] < report["memory"]["total"] <= report["memory"]["usable"]
    plan = longstride("plan", *tight, "data.packing=stream", "--compile", "--json").expect(0).json
    assert plan["compute"]["mfu"] == pytest.approx(report["estimate"]["mfu"])


def test_gradients_can_be_reduced_in_bfloat16_and_a_model_that_does_not_fit_fails():
    result = longstride("compile", *SMALL, "optimizer.reduce_dtype=bfloat16", "cluster.gpu_memory=1 GB", "--json")
    assert "but can use 900 MB" in result.expect(1).err
    assert not result.json["fits"]
    large = {(c["kind"], c["dtype"], *c["axes"]) for c in result.json["collectives"] if c["bytes"] > 1e6}
    assert large == {("all-gather", "bf16", "fsdp"), ("reduce-scatter", "bf16", "fsdp"), ("all-reduce", "bf16", "data")}


def test_an_involuntary_rematerialization_would_be_noticed():
    script = """
import jax
from jax.sharding import NamedSharding, PartitionSpec as P
from longstride.tools.compile import compiler_log, target
from longstride.trainer.config.loader import load_config
from longstride.trainer.parallel.mesh import build_mesh

config = load_config("8b", ["mesh.data=2", "mesh.tensor=2"])
mesh = build_mesh(config.mesh, target.absent_devices(target.describe_target(config)))
x = jax.ShapeDtypeStruct((64, 64, 64), "float32", sharding=NamedSharding(mesh, P(("data", "fsdp", "tensor"))))
with compiler_log.compiler_log() as messages:
    jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P(None, "tensor", "data"))).lower(x).compile()
print(compiler_log.count_rematerializations(messages))
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) > 0
