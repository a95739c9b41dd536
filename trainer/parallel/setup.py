"""What a command tells the allocator and XLA before JAX starts. Importing this changes nothing."""

import functools
import logging
import os
import subprocess
import sys
from collections.abc import Sequence

from longstride.data.base.errors import InputError
from longstride.trainer.config import Config
from longstride.trainer.config.mesh import XlaConfig
from longstride.trainer.parallel.allocator import keep_freed_memory
from longstride.trainer.parallel.gpu_flags import DETERMINISTIC_FLAGS, gpu_flags, network_flags
from longstride.trainer.parallel.install import PLUGINS, has_cuda_plugin, installed

log = logging.getLogger(__name__)

GPU_MEMORY_FRACTION = 0.9
NOT_DETERMINISTIC = "Without xla.deterministic, GPU kernels add in no fixed order, so nothing can be proved."
PATIENT_FLAGS = (
    "--xla_gpu_executable_terminate_timeout=3600",
    "--xla_gpu_first_collective_call_terminate_timeout_seconds=3600",
)
"""Longer timeouts. XLA would abort when a process's GPUs are 30 or 40 s apart, but NCCL can take minutes to start."""
_JAX_MEMORY_FRACTION = 0.75
_PROBE_SECONDS = 120
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # The second is WSL's.


def prepare_process(config: Config) -> None:
    """Call this before the first use of a device. What the user has set in the environment is left as it is."""
    skip_cuda_without_a_driver()
    on_gpu = expects_gpu()
    if config.xla.keep_freed_memory and not on_gpu:
        keep_freed_memory()
    if on_gpu:
        ask_for_gpu_memory()
        if config.xla.deterministic:
            os.environ.setdefault("NCCL_ALGO", "Ring")
    set_xla_flags((*gpu_flags(config.xla), *network_flags(config), *PATIENT_FLAGS) if on_gpu else (), config.xla)


def skip_cuda_without_a_driver() -> None:
    """Keeps JAX from trying a CUDA plugin on a machine that has no GPU driver, where it would print a traceback."""
    if "JAX_PLATFORMS" in os.environ or any(map(os.path.exists, _DRIVER_FILES)) or not installed(PLUGINS):
        return
    os.environ["JAX_PLATFORMS"] = "cpu"
    if (jax := sys.modules.get("jax")) and not jax.config.jax_platforms:  # JAX reads the variable only at its import.
        jax.config.update("jax_platforms", "cpu")


def expects_gpu() -> bool:
    """Whether JAX will choose CUDA, told without starting it."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms.split(",")[0] in ("cuda", "gpu")
    return has_cuda_plugin() and os.path.exists("/dev/nvidiactl") and os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def ask_for_gpu_memory() -> None:
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # Its newer name. JAX refuses to be given both.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_FRACTION))


def gpu_memory_fraction() -> float:
    """The share of a GPU's memory that XLA takes. The rest is for NCCL and the driver."""
    stated = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
    return float(stated or _JAX_MEMORY_FRACTION)


def set_xla_flags(ours: Sequence[str], config: XlaConfig) -> None:
    """Sets XLA_FLAGS. The environment overrides the config, which overrides `ours`. Unknown flags of ours are
    dropped."""
    environment = os.environ.get("XLA_FLAGS", "")
    taken = {_name(flag) for flag in environment.split()}
    wanted = {_name(flag): flag for flag in (*ours, *config.flags) if _name(flag) not in taken}
    refused = unknown_flags(tuple(wanted.values()))
    needed = (*config.flags, *(DETERMINISTIC_FLAGS if config.deterministic else ()))
    version = f"jaxlib {installed(['jaxlib']).get('jaxlib')}"
    if wrong := [flag for flag in refused if flag in needed]:
        raise InputError(f"{version} does not accept {' '.join(wrong)}. See xla.flags and xla.deterministic.")
    if refused:
        log.info(f"Left out XLA flags that {version} does not have: {' '.join(map(_name, refused))}")
    if accepted := [flag for flag in wanted.values() if flag not in refused]:
        os.environ["XLA_FLAGS"] = " ".join([*accepted, environment]).strip()


@functools.cache
def unknown_flags(flags: tuple[str, ...]) -> tuple[str, ...]:
    """The flags that this jaxlib rejects. XLA aborts on such a flag, so they are tried in another process."""
    if not flags:
        return ()
    probe = subprocess.run(
        [sys.executable, "-c", "from jaxlib import xla_client; xla_client.CompileOptions()"],
        env=os.environ | {"XLA_FLAGS": " ".join(flags)},
        capture_output=True,
        timeout=_PROBE_SECONDS,
    )
    if probe.returncode == 0:
        return ()
    half = len(flags) // 2
    return unknown_flags(flags[:half]) + unknown_flags(flags[half:]) if half else flags


def _name(flag: str) -> str:
    return flag.partition("=")[0]
