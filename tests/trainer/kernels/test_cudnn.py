"""What can be shown of the cuDNN path with no GPU. tests/gpu runs the kernels themselves."""

import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longstride.data.base.errors import CheckFailedError, InputError
from longstride.trainer import step_queue
from longstride.trainer.engine import kernel_checks
from longstride.trainer.engine.training_spec import training_spec
from longstride.trainer.kernels import cudnn, cudnn_documents, cudnn_limits, reference
from longstride.trainer.kernels.cudnn_documents import Kernel
from longstride.trainer.kernels.precision import Precision
from longstride.trainer.model import attention
from longstride.trainer.model import compute_spec as plans
from longstride.trainer.model.layer_kinds import LayerKind
from longstride.trainer.parallel.prefetch import to_devices
from longstride.trainer.run import self_check
from longstride.trainer.state import init_state
from longstride.trainer.step import trace_step
from support.emulated_cudnn import emulated_attention
from support.models import LATENT, assert_close, packed_batch, tiny

HALF = ("model.compute_dtype=bfloat16", "model.head_dim=16", "model.max_documents=4")
SEQ, CAP = 24, 6


@pytest.fixture
def hopper(monkeypatch):
    """Plans are made as for an H100, and JAX's own checks of the device pass."""
    monkeypatch.setattr(cudnn, "obstacle", lambda *_: None)
    monkeypatch.setattr(plans, "Precision", lambda dtype, on_cpu: Precision(dtype, on_cpu=False))
    monkeypatch.setattr(cudnn.fused, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn.fused, "check_compute_capability", lambda _: True)


def emulate(monkeypatch, **faults):
    monkeypatch.setattr(cudnn.fused, "dot_product_attention", emulated_attention(**faults))
    # XLA cannot run every bfloat16 product that a GPU's plan holds on a CPU.
    return training_spec(*tiny(*HALF, "model.compute_dtype=float32"))


@pytest.mark.parametrize(
    ("overrides", "crowded", "forward_calls", "backward_calls"),
    [
        (("data.packing=stream",), True, 1, 1),
        (("data.packing=stream", "model.remat=full"), True, 2, 1),
        (("model.remat=attention",), False, 1, 1),
        # Each has a loop for crowded rows beside it, and the backward one's runs the forward kernel too.
        (("model.remat=attention",), True, 1 + 2, 1 + 1),
    ],
)
def test_the_sharded_step_lowers_for_cuda_with_cudnn_forward_and_backward(
    hopper, overrides, crowded, forward_calls, backward_calls
):
    config, mesh = tiny(*HALF, *overrides, "mesh.data=2", "mesh.fsdp=2", "mesh.tensor=2")
    text = trace_step(config, mesh, (4, 256), crowded=crowded).lower(lowering_platforms=("cuda",)).as_text()
    calls = re.findall(r"custom_call @\"?__cudnn\$(\w+)", text)
    # The names of the calls that take a dense mask have `Bias` in them.
    assert sorted(calls) == ["fmhaSoftmax"] * forward_calls + ["fmhaSoftmaxBackward"] * backward_calls
    assert "stablehlo.case" not in text
    packed = config.data.packing == "document"
    assert ("PADDING_CAUSAL" in text) == packed
    assert re.search(rf"max_seg_per_batch\\22: {4 if packed else 1}\b", text)


@st.composite
def rows(draw):
    cuts = sorted(draw(st.sets(st.integers(1, SEQ - 1), max_size=CAP - 1)))
    ids = np.searchsorted(cuts, np.arange(SEQ), side="right") + 1
    return np.where(ids == ids[-1], 0, ids) if draw(st.booleans()) else ids


@given(st.lists(rows(), min_size=3, max_size=3))
def test_offsets_and_lengths_give_back_the_segments(segment_ids):
    lengths, offsets = map(np.asarray, cudnn.Segments.of(cudnn_documents.ordinals(np.array(segment_ids)), CAP))
    assert (lengths.shape, offsets.shape, lengths.dtype, offsets.dtype) == ((3, CAP), (3, CAP + 1), "int32", "int32")
    for ids, row_lengths, row_offsets in zip(segment_ids, lengths, offsets, strict=True):
        _, starts, counts = np.unique(ids, return_index=True, return_counts=True)
        order, unused = np.argsort(starts), [-1] * (CAP - len(starts))
        assert row_offsets.tolist() == [*starts[order], *unused, -1]
        assert row_lengths.tolist() == [*counts[order], *unused]


def test_jax_turns_the_offsets_into_the_addresses_of_grouped_keys(monkeypatch):
    """Some versions stride through the keys by the queries' number of heads."""

    def addresses(q, k, v, *, q_seqlen, kv_seqlen, q_offsets, kv_offsets, **_):
        *_, found = cudnn.fused._fix_seqlen_offsets(q_seqlen, kv_seqlen, q_offsets, kv_offsets, q, k, *layout)
        return jnp.zeros(q.shape).at[0, 0, 0, :4].set(found.ravel()[:4] // (k.shape[2] * k.shape[3]))

    takes_layout = cudnn.fused._fix_seqlen_offsets.__code__.co_argcount > 6
    layout = [cudnn.fused.AttentionLayout.BTNH.value] * takes_layout
    monkeypatch.setattr(cudnn.fused, "dot_product_attention", addresses)
    q, k = np.zeros((2, 4, 6, 8)), np.zeros((2, 4, 2, 8))
    found = jax.jit(partial(cudnn_documents.attend, Kernel(3)))(q, k, k, np.int32([[1, 1, 1, 2], [1] * 4]))
    assert found[0, 0, 0, :4].tolist() == [0, 3, 4, 8]


def test_the_self_check_passes_a_sound_kernel_and_a_row_over_the_cap_stays_right(hopper, monkeypatch):
    plan = emulate(monkeypatch)
    packed, crowded = kernel_checks._layouts(plan)
    assert (attention.crowded_rows(plan, packed), attention.crowded_rows(plan, crowded)) == (0, 1)
    assert kernel_checks.verify_attention(plan) < 1e-5


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"spoil": jnp.ones_like}, "leaks across documents"), ({"scale_by": 4.0}, "is off by .* in the result")],
)
def test_start_up_refuses_a_bad_kernel(hopper, monkeypatch, fault, message):
    emulate(monkeypatch, **fault)
    with pytest.raises(CheckFailedError, match=f"cudnn attention kernel {message}"):
        self_check.check_gpu_paths(*tiny(*HALF, "model.compute_dtype=float32"))


@pytest.mark.slow
def test_start_up_checks_a_window_to_the_key_however_long_it_is(hopper, monkeypatch):
    spec = training_spec(*tiny(*HALF, "model.compute_dtype=float32", "model.window=4096"))
    emulate(monkeypatch)
    assert kernel_checks.verify_attention(spec) < 1e-5
    emulate(monkeypatch, widen=1)
    monkeypatch.setitem(kernel_checks.TOLERANCE, "float32", kernel_checks.TOLERANCE["bfloat16"])
    with pytest.raises(CheckFailedError, match="cudnn attention kernel with a window is off"):
        kernel_checks.verify_attention(spec)


@pytest.mark.parametrize("packing", ["stream", "document"])
def test_cudnn_is_given_the_window_in_local_layers_alone(hopper, packing):
    config, mesh = tiny(*HALF, f"data.packing={packing}", "model.window=100", "model.window_pattern=LG")
    text = trace_step(config, mesh, (4, 256)).lower(lowering_platforms=("cuda",)).as_text()
    calls = re.findall(r"__cudnn\$fmhaSoftmax(Backward)?.*sliding_window_length\\22: (\d+)", text)
    assert set(calls) == {(direction, window) for direction in ("", "Backward") for window in ("0", "100")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chunk", "window", "cap"), [(8, None, 8), (4, None, 8), (7, 5, 8), (4, 9, 8), (8, None, 2), (4, 6, 2)]
)
def test_a_backward_pass_in_chunks_gives_the_gradients_of_the_whole(monkeypatch, chunk, window, cap):
    """Unrolled and looped, with a last chunk that is short, with a window, and with rows over the cap."""
    emulate(monkeypatch)
    lengths = [[24], [3, 1, 15, 5], [8, 8, 8], [1, 2, 1, 1, 2, 1, 16]]
    segment_ids = np.int32([np.repeat(np.arange(len(row)) + 1, row) for row in lengths])
    q, k, v, pull = (np.random.default_rng(n).standard_normal((4, SEQ, h, 4), "f") for n, h in enumerate((4, 2, 2, 4)))
    kernel = partial(cudnn_documents.attend, Kernel(cap, window, chunk), crowded=cap == 2)
    found, wanted = (
        kernel_checks._with_gradients(each)(segment_ids, q, k, v, pull)
        for each in (kernel, partial(reference.attend, window=window))
    )
    assert_close(found, wanted, 1e-5)


@pytest.mark.parametrize(
    ("packing", "window", "chunk"), [("stream", None, None), pytest.param("document", 9, 128, marks=pytest.mark.slow)]
)
def test_sinks_go_through_cudnn(hopper, monkeypatch, packing, window, chunk):
    emulate(monkeypatch)
    spec = training_spec(
        *tiny(*HALF, "model.compute_dtype=float32", "model.attention_sinks=true", f"data.packing={packing}")
    )
    assert kernel_checks._verify_kernel(replace(spec, kind=LayerKind(window), backward_chunk=chunk)) < 1e-5


@pytest.mark.slow
def test_narrow_values_and_largest_logits_go_through_cudnn(hopper, monkeypatch):
    """JAX would address packed values by the width of the keys."""

    def same_widths(q, k, v, **settings):
        assert v.shape[3] == q.shape[3]
        return emulated_attention()(q, k, v, **settings)

    monkeypatch.setattr(cudnn.fused, "dot_product_attention", same_widths)
    spec = training_spec(*tiny(*LATENT, "optimizer.qk_clip=100"))
    assert kernel_checks.verify_attention(spec) < 1e-5
    monkeypatch.setattr(attention, "_SHARPNESS", 1)
    with pytest.raises(CheckFailedError, match="wrong largest logits"):
        kernel_checks.verify_attention(spec)


def test_start_up_checks_the_chunked_backward_pass_where_it_is_used(hopper, monkeypatch):
    spec = replace(emulate(monkeypatch), deterministic=True, generation=9)
    monkeypatch.setattr(kernel_checks, "_layouts", lambda spec, layouts=kernel_checks._layouts: layouts(spec)[:1])
    monkeypatch.setattr(cudnn.Segments, "by_slot", lambda self, x: jnp.zeros((self.lengths.size, *x.shape[:0:-1])))
    assert kernel_checks.verify_attention(replace(spec, generation=10)) < 1e-5
    with pytest.raises(CheckFailedError, match="in the gradient of the queries"):
        kernel_checks.verify_attention(spec)


@pytest.mark.parametrize(("rows", "seq", "heads"), [(16, 2048, 9), (1, 8192, 32), (1, 131072, 4), (3, 5000, 64)])
def test_deterministic_calls_on_hopper_are_cut_until_their_workspace_is_small(rows, seq, heads):
    call = cudnn_limits.Call(rows, 32, seq, seq, heads, 1, 128)
    assert call.workspace(9, True) > 30e9 > 10e9 > call.largest_workspace(9, True, None)
    assert call.chunk(9, False, None) is call.chunk(10, True, None) is None


def test_only_batches_with_a_crowded_row_get_the_program_with_the_loop(hopper, monkeypatch):
    """The first steps ask the devices. The later ones go by word that an earlier step has carried."""
    emulate(monkeypatch)
    config, mesh = tiny(*HALF, "model.compute_dtype=float32", "model.layers=1", "log.layer_norms_every=never")
    asked, ran = [], []
    compile_step, ask = step_queue.compile_step, step_queue.has_crowded_rows

    def recording(*arguments, crowded):
        compiled, remat = compile_step(*arguments, crowded=crowded)
        return lambda *inputs: ran.append(crowded) or compiled(*inputs), remat

    monkeypatch.setattr(step_queue, "compile_step", recording)
    monkeypatch.setattr(step_queue, "has_crowded_rows", lambda *given: asked.append(len(ran)) or ask(*given))
    sparse = packed_batch(2, 12)._replace(segment_ids=np.int32([np.arange(12) // 3 + 1] * 2))
    crowded = sparse._replace(segment_ids=np.int32([np.arange(12) // 3, np.arange(12) // 2]) + 1)
    wanted = [False, True, False, False, True, True, False, False]
    batches = [crowded if each else sparse for each in wanted]
    queue = step_queue.StepQueue(config, mesh, MagicMock(own_seconds=0.0), Mock(is_due=lambda step: False))
    state, results = init_state(config, mesh), []
    for step, batch in enumerate(batches):
        upcoming = next((later.segment_ids for later in batches[step + step_queue.FORESIGHT :]), None)
        state = queue.launch(step + 1, state, to_devices(batch, mesh, 2), 1e-3, 0, 0.0, upcoming=upcoming)
        results += [each.metrics for each in queue.results(leave=step_queue.FORESIGHT - 1)]
    results += [each.metrics for each in queue.results(leave=0)]
    assert (ran, asked) == (wanted, [0, 1, 2])
    assert [bool(each.crowded_rows) for each in results] == wanted
    assert all(np.isfinite(each.grad_norm) and each.requests == 0 for each in results)


def test_falling_back_from_cudnn_is_announced(hopper, monkeypatch, caplog):
    monkeypatch.setattr(cudnn, "obstacle", lambda *_: "it needs luck")
    monkeypatch.setattr(self_check, "verify_attention", lambda spec: 0.0)
    monkeypatch.setattr(self_check, "verify_gradients", lambda config, mesh: 0.0)
    self_check.check_gpu_paths(*tiny())
    assert "blockwise kernel, which is slower than cuDNN's: it needs luck" in caplog.text


@pytest.mark.parametrize(
    ("capability", "documents", "override", "obstacle"),
    [
        ("9.0", True, "model.head_dim=256", None),
        ("10.0", True, "model.compute_dtype=float16", None),
        ("10.0", False, "model.head_dim=256", None),
        ("10.0", True, "model.head_dim=256", "up to a model.head_dim of 128"),
        ("10.0", False, "model.head_dim=192", "up to 128"),
        ("8.0", False, "model.head_dim=128", None),
        ("8.0", True, "model.head_dim=128", "H100"),
        ("8.0", False, "model.head_dim=256", "up to 128"),
        ("7.5", False, "model.head_dim=64", "A100"),
        ("9.0", False, "model.compute_dtype=float32", "bfloat16"),
        ("9.0", False, "model.head_dim=20", "multiple of 8"),
    ],
)
def test_where_cudnn_can_be_used(monkeypatch, capability, documents, override, obstacle):
    monkeypatch.setattr(cudnn.fused, "check_cudnn_version", lambda: 91000)
    device = SimpleNamespace(platform="gpu", compute_capability=capability)
    model = tiny(*HALF, override)[0].model
    found = cudnn.obstacle(model, device, documents)
    assert found is None if obstacle is None else obstacle in found


def test_asking_for_cudnn_where_it_cannot_run_is_refused():
    with pytest.raises(InputError, match=r"model\.attention is cudnn, but it needs an NVIDIA GPU"):
        training_spec(*tiny("model.attention=cudnn"))
