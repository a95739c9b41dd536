"""Checks that the cuDNN and NCCL that JAX has loaded are new enough. They need not be the ones that pip installed."""

import ctypes
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from longstride.data.base.errors import FaultError, InputError
from longstride.trainer.config import Config
from longstride.trainer.parallel.install import installed

log = logging.getLogger(__name__)

# Both libraries number 2.29.3 as 22903.
LEAST_NCCL, LEAST_CUDNN_DETERMINISTIC, ADVISED_CUDNN = 22903, 91800, 92500
_BLACKWELL = 10.0


class Libraries(NamedTuple):
    """One rank's library versions. A version is None if the library is missing, which JAX and XLA report."""

    host: str
    nccl: int | None
    cudnn: int | None


def load_plugin() -> None:
    """Reads CUDA's libraries and starts the driver, which can take minutes. It waits for no other rank."""
    from jax._src import xla_bridge

    xla_bridge._discover_and_register_pjrt_plugins()


def loaded_libraries(host: str) -> Libraries:
    nccl, cudnn = ctypes.c_int(), None
    if library := _loaded("libnccl.so.2"):
        library.ncclGetVersion(ctypes.byref(nccl))
    if library := _loaded("libcudnn.so.9"):
        cudnn = library.cudnnGetVersion()
    return Libraries(host, nccl.value or None, cudnn)


def check_libraries(ranks: Sequence[Libraries], config: Config, gpus: int, compute_capability: float) -> None:
    """An old library on every host is bad input. On only some hosts it is a fault, and a spare can take over."""
    problems = [" ".join(_problems(found, config, gpus, compute_capability)) for found in ranks]
    if all(problems):
        raise InputError(problems[0])
    for rank, problem in enumerate(problems):
        if problem:
            raise FaultError(f"Rank {rank} on {ranks[rank].host}: {problem}")
    oldest = min(found.cudnn or ADVISED_CUDNN for found in ranks)
    if oldest < ADVISED_CUDNN and _may_use_cudnn(config):
        log.warning(
            f"cuDNN {_dotted(oldest)} does not document empty sequences, which packed rows have. Training first tests "
            f"them on the GPU, and stops if they are wrong. {_cure('cudnn', ADVISED_CUDNN)}"
        )


def _problems(found: Libraries, config: Config, gpus: int, compute_capability: float) -> Iterator[str]:
    if gpus > 1 and found.nccl and found.nccl < LEAST_NCCL:
        yield f"NCCL {_dotted(found.nccl)} is too old: it is known to hang. {_cure('nccl', LEAST_NCCL)}"
    is_needed = config.xla.deterministic and compute_capability >= _BLACKWELL and _may_use_cudnn(config)
    if is_needed and found.cudnn and found.cudnn < LEAST_CUDNN_DETERMINISTIC:
        yield (
            f"cuDNN {_dotted(found.cudnn)} is too old for xla.deterministic on Blackwell, which needs "
            f"{_dotted(LEAST_CUDNN_DETERMINISTIC)}. {_cure('cudnn', ADVISED_CUDNN)}"
        )


def _may_use_cudnn(config: Config) -> bool:
    return config.model.attention in ("auto", "cudnn") and config.model.compute_dtype != "float32"


def _cure(library: str, version: int) -> str:
    cuda = 13 if installed(["jax-cuda13-plugin"]) else 12
    return f"Run: pip install 'nvidia-{library}-cu{cuda}>={_dotted(version)}'"


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def _loaded(name: str) -> ctypes.CDLL | None:
    """The copy of the library that this process has already loaded, or else the one that XLA would load."""
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None
