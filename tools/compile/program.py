"""Compiles the training step for a target, and says what one device would hold, move and send, and for how long."""

from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from longstride.tools.compile import estimate, hlo
from longstride.tools.compile.collectives import Collective, collectives
from longstride.tools.compile.compiler_log import compiler_log, count_rematerializations
from longstride.tools.compile.rates import Rates
from longstride.tools.compile.stand_in import compile_without_gpu, cudnn_present, mosaic_for
from longstride.tools.compile.target import Target, absent_devices
from longstride.tools.compile.timeline import StepTime, Timeline
from longstride.trainer.config import Config
from longstride.trainer.costs.expert_load import expert_work
from longstride.trainer.costs.memory import Remat
from longstride.trainer.engine.training_spec import step_memory, training_spec
from longstride.trainer.parallel.axes import shown
from longstride.trainer.parallel.fit import config_shapes, largest_shape
from longstride.trainer.parallel.mesh import build_mesh, check_fit
from longstride.trainer.step import compile_step, device_bytes

_KERNELS_SHOWN = 12


@dataclass(frozen=True)
class Estimate(StepTime):
    host_waits: int
    bytes_per_token: float
    """Memory traffic outside matmuls and attention."""
    kernels: list[estimate.Kernel]
    assumed_rates: dict[str, float]


@dataclass(frozen=True)
class Program:
    target: Target
    mesh: dict[str, int]
    shape: tuple[int, int]
    """The batch size and the sequence length."""
    attention: str
    remat: Remat
    recomputed: float
    state_bytes: int
    """The step's arguments and results on one device: the state, and a little for the batch."""
    temporary_bytes: int
    workspace_bytes: int
    """The scratch memory of cuDNN's largest call. It is not in `temporary_bytes`."""
    collectives: list[Collective]
    largest_arrays: list[hlo.Array]
    flops: dict[str, int]
    estimate: Estimate
    involuntary_rematerializations: int
    """Places where XLA could get from one sharding to another only by gathering a whole array."""
    text: str

    @property
    def total_bytes(self) -> int:
        return self.state_bytes + self.temporary_bytes + self.workspace_bytes

    @property
    def fits(self) -> bool:
        return self.total_bytes <= self.target.usable_memory

    def to_json(self) -> dict[str, Any]:
        return {
            "gpu": self.target.gpu.name,
            "devices": self.target.devices,
            "mesh": self.mesh,
            "batch_size": self.shape[0],
            "seq_len": self.shape[1],
            "attention": self.attention,
            "remat": [{"layers": len(group.layers), "keeps": sorted(group.keeps)} for group in self.remat],
            "recomputed": self.recomputed,
            "fits": self.fits,
            "memory": {
                "state": self.state_bytes,
                "temporaries": self.temporary_bytes,
                "workspace": self.workspace_bytes,
                "total": self.total_bytes,
                "usable": self.target.usable_memory,
            },
            "collectives": [asdict(each) | {"bytes_sent": each.bytes_sent} for each in self.collectives],
            "largest_arrays": [asdict(array) for array in self.largest_arrays],
            "flops": self.flops,
            "estimate": asdict(self.estimate),
            "involuntary_rematerializations": self.involuntary_rematerializations,
        }


def compile_program(config: Config, target: Target) -> Program:
    shapes = config_shapes(config)
    shape = largest_shape(shapes)
    with compiler_log() as messages, cudnn_present(target), mosaic_for(target):
        mesh = build_mesh(config.mesh, absent_devices(target))
        check_fit(config, mesh, shapes)
        attention = training_spec(config, mesh).attention
        compile = partial(compile_without_gpu, generation=target.gpu.generation, deterministic=config.xla.deterministic)
        compiled, remat = compile_step(config, mesh, shape, compile, crowded=False)
    text, (state_bytes, temporary_bytes) = compiled.as_text() or "", device_bytes(compiled)
    module, memory = hlo.Module(text), step_memory(config, mesh, shape)

    def play(rates: Rates) -> Timeline:
        module.experts = expert_work(config.model.experts, memory, rates.expert_spread)
        return estimate.play(module, mesh.shape, rates)

    time, rates = StepTime.of(config, target, shape, play), Rates(config, target)
    module.experts = expert_work(config.model.experts, memory, rates.expert_spread)
    kernels, workspace = estimate.memory_traffic(module), estimate.largest_workspace(module)
    return Program(
        target=target,
        mesh=shown(mesh.shape),
        shape=shape,
        attention=attention,
        remat=remat,
        recomputed=memory.recomputed(remat),
        state_bytes=state_bytes,
        temporary_bytes=temporary_bytes - workspace,
        workspace_bytes=workspace,
        collectives=collectives(module, mesh.shape),
        largest_arrays=module.arrays_in_memory()[:5],
        flops=dict(estimate.product_flops(module)),
        estimate=Estimate(
            **vars(time),
            host_waits=estimate.host_waits(module),
            bytes_per_token=sum(kernel.bytes for kernel in kernels) * mesh.size / (shape[0] * shape[1]),
            kernels=kernels[:_KERNELS_SHOWN],
            assumed_rates=rates.to_json(shape[1], config.model.head_dim),
        ),
        involuntary_rematerializations=count_rematerializations(messages),
        text=text,
    )
