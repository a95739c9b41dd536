"""Tests `compile`'s estimate on two runs that NVIDIA has timed, whose programs it compiles with MaxText itself.

    make .venv/.cudnn
    CUDNN_WHEELS=.venv/cudnn python benchmarks/calibration.py --python PYTHON

PYTHON has MaxText 0.2.5, and Longstride with its extra `compile` at the versions in constraints.txt. With MaxText's own
jax 0.11.1, cuDNN's attention does not compile. No GPU is needed. It exits 1 if an estimate is more than 10% off.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from longstride.tools.compile import estimate, hlo
from longstride.tools.compile.target import describe_target
from longstride.tools.compile.timeline import PARTS, StepTime
from longstride.tools.console import print_table
from longstride.trainer.config.loader import load_config
from longstride.trainer.parallel.axes import AXES

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests"))
FLAGS = """--xla_gpu_enable_latency_hiding_scheduler=true --xla_gpu_enable_triton_gemm=false
    --xla_gpu_enable_command_buffer= --xla_gpu_enable_while_loop_double_buffering=true
    --xla_gpu_pipeline_all_gather=on --xla_gpu_pipeline_reduce_scatter=on --xla_gpu_pipeline_all_reduce=on
    --xla_gpu_enable_all_gather_combine_by_dim=false --xla_gpu_enable_reduce_scatter_combine_by_dim=false
    --xla_disable_hlo_passes=rematerialization"""


class Run(NamedTuple):
    """Each GPU takes two rows, and `fsdp` spans all of them."""

    seconds: float
    hosts: int
    settings: str
    thresholds: tuple[int, int, int]
    """Up to which XLA combines all-reduces, all-gathers and reduce-scatters."""
    model: str
    """The same shape as a Longstride config, for the MFU."""


RUNS = {
    # NVIDIA/JAX-Toolbox, docs/frameworks/maxtext/README.md
    "Llama 2 7B": Run(
        0.721,
        1,
        "model_name=llama2-7b max_target_length=4096 scan_layers=false remat_policy=minimal_with_context",
        (2**30, 2**30, 2**27),
        "8b model.kv_heads=32 model.mlp_dim=11008 model.vocab_size=32000 data.seq_len=4096",
    ),
    # NVIDIA/dgxc-benchmarking, maxtext/README_70b.md and configure.sh
    "Llama 3 70B": Run(
        15.57,
        16,
        "model_name=llama3-70b max_target_length=8192 scan_layers=true remat_policy=save_qkv_proj",
        (2**31, 2**31, 2**25),
        "70b mesh.tensor=1",
    ),
}


def compile_with_maxtext(python: str, run: Run, folder: Path) -> Path:
    from support import real_cudnn

    kinds, path = ("all_reduce", "all_gather", "reduce_scatter"), folder / f"{run.hosts}-hosts.hlo"
    flags = [f"--xla_gpu_{kind}_combine_threshold_bytes={n}" for kind, n in zip(kinds, run.thresholds, strict=True)]
    environment = real_cudnn.environment(folder) | {"XLA_FLAGS": " ".join([*FLAGS.split(), *flags])}
    command = [python, HERE / "trainers/maxtext_compiled.py", str(run.hosts), path, *run.settings.split()]
    if not path.exists():
        subprocess.run(command, env=environment, check=True, stdout=sys.stderr)
    return path


def estimated(run: Run, program: Path) -> StepTime:
    name, *overrides = run.model.split()
    config = load_config(name, [*overrides, f"cluster.hosts={run.hosts}", "mesh.fsdp=auto"])
    target = describe_target(config)
    mesh = dict.fromkeys(AXES, 1) | {"fsdp": target.devices}
    play = partial(estimate.play, hlo.Module(program.read_text()), mesh)
    return StepTime.of(config, target, (2 * target.devices, config.data.seq_len), play)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--programs", type=Path, help="a folder that keeps the compiled programs for the next time")
    options, rows, errors = parser.parse_args(), [], []
    with tempfile.TemporaryDirectory() as scratch:
        for name, run in RUNS.items():
            time = estimated(run, compile_with_maxtext(options.python, run, options.programs or Path(scratch)))
            errors.append(time.step_seconds / run.seconds - 1)
            figures = (run.seconds, time.step_seconds, *time.step_seconds_range, *time.seconds.values())
            rows.append((name, f"{errors[-1]:+.1%}", *(f"{seconds:.3f}" for seconds in figures)))
    print_table(("", "Off by", "Measured", "Estimated", "Best", "Worst", *PARTS), rows, "Seconds a step")
    sys.exit(max(map(abs, errors)) > 0.1)


if __name__ == "__main__":
    main()
