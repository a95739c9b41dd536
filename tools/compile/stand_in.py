"""Compiles a step without a GPU driver, although cuDNN needs one even to compile.

The step is traced and lowered exactly as on a GPU. Then cuDNN's calls are given a name that XLA does not know, so it
leaves them opaque, with their real operands, results and layouts, and the workspace that cuDNN would ask for.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax.extend.mlir import ir

from longstride.tools.compile.target import CUDNN_VERSION, Target
from longstride.trainer.kernels import cudnn
from longstride.trainer.kernels.cudnn_limits import Call


@contextlib.contextmanager
def cudnn_present(target: Target) -> Iterator[None]:
    """Answers JAX's questions about the library and the device as the target would."""
    major, minor = CUDNN_VERSION
    with mock.patch.multiple(
        cudnn.fused,  # type: ignore[attr-defined]
        check_cudnn_version=lambda: 10_000 * major + 100 * minor,
        check_compute_capability=lambda least: target.gpu.compute_capability >= tuple(map(int, least.split("."))),
    ):
        yield


def mosaic_for(target: Target) -> contextlib.AbstractContextManager[Any]:
    """Makes Mosaic lower for the target. When the default device is a CPU, it would always lower for Hopper."""
    from jax.experimental.mosaic.gpu import core, utils

    holder = utils if hasattr(utils, "_infer_arch") else core  # It moved in jax 0.11.
    return mock.patch.object(holder, "_infer_arch", lambda: target.gpu.compute_capability)


def compile_without_gpu(lowered: jax.stages.Lowered, *, generation: int, deterministic: bool) -> jax.stages.Compiled:
    def make_opaque(operation: Any) -> Any:
        name = operation.attributes["call_target_name"].value if operation.name == "stablehlo.custom_call" else ""
        if name.startswith("__cudnn$fmha"):
            operation.attributes["call_target_name"] = ir.StringAttr.get(name.replace("__cudnn", "absent"))
            if name.endswith("Backward"):
                workspace = operation.results[-1]
                size = _call(operation).workspace(generation, deterministic)
                workspace.set_type(ir.RankedTensorType.get([size], workspace.type.element_type))
        return ir.WalkResult.ADVANCE

    module: Any = lowered.compiler_ir("stablehlo")
    with module.context, ir.Location.unknown():
        module.operation.walk(make_opaque)
    # Autotuning would run kernels.
    options: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_mock_custom_calls": True}
    return lowered.compile(options)


def _call(operation: Any) -> Call:
    (rows, queries, heads, head_dim), (_, keys, kv_heads, _) = (operation.operands[n].type.shape for n in (0, 1))
    (slots,) = re.findall(r"max_seg_per_batch\W+(\d+)", operation.attributes["backend_config"].value)
    return Call(rows, int(slots), queries, keys, heads, kv_heads, head_dim)
