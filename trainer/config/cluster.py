"""The `cluster:` section, which describes the machines that a run is meant for.

`plan`, `compile` and `doctor` read it. Training reads `gpu_memory` for `model.remat: auto`, and the numbers of hosts
and GPUs for XLA's scheduler.
"""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer

from longstride.data.base.schema import Bytes, Positive, Seconds, Section, Size
from longstride.data.base.units import parse_bytes

_RATE = re.compile(r"(.+?)(B */ *s|Bps)|(.+?)(?:b(?:it)? */ *s|bps)")


def _rate(value: Any, bits: bool = False) -> int:
    """Parse a rate to bytes a second. A small b means bits, which only a network's rate may use."""
    match = _RATE.fullmatch(str(value).strip())
    if match and match[1]:
        return parse_bytes(f"{match[1]}B")
    if match and bits:
        return parse_bytes(f"{match[3]}B") // 8
    kinds = "bits or bytes a second. Write it like 400 Gb/s or 50 GB/s" if bits else _BYTES_ONLY
    raise ValueError(f"{str(value)[:80]!r} is not a rate in {kinds}")


_BYTES_ONLY = "bytes a second. Write it like 500 MB/s or 40 GB/s"
_AS_TEXT = PlainSerializer(lambda n: f"{n} B/s", return_type=str)
Rate = Annotated[int, Field(ge=1), BeforeValidator(_rate), _AS_TEXT]
NetworkRate = Annotated[
    int, Field(ge=1), BeforeValidator(lambda text: _rate("400 Gb/s" if text is None else text, bits=True)), _AS_TEXT
]
Duration = Annotated[Seconds, Field(ge=0.001)]


class FailureRecord(Section):
    """`count` unplanned stops in `time`, on `gpus` GPUs. A plan scales it to its own number of GPUs."""

    count: Positive
    """The number of unplanned stops in the record."""
    time: Duration
    """The time over which the stops were counted."""
    gpus: Size | None = None
    """The number of GPUs on which the stops were counted. By default this cluster's own number."""


class StorageConfig(Section):
    """The shared store that holds the corpus and the run folder, and the archive behind it."""

    size: Bytes | None = None
    """The capacity of the shared storage for the corpus and the run folder. `plan` warns if they need more."""
    read: Rate | None = None
    """The shared storage's read rate, over all hosts. By default `plan`'s target, and at least 1 GB/s."""
    write: Rate | None = None
    """The shared storage's write rate, over all hosts. By default `plan`'s target, and at least 1 GB/s."""
    archive_size: Bytes | None = None
    """The archive's capacity. `plan` warns if the run needs more."""
    side_files: Bytes = 0
    """The size of what you keep beside each archived checkpoint, such as logs and exports."""


class TargetsConfig(Section):
    """What the store must be fast enough for. The time until a checkpoint is usable is `checkpoint.deadline`."""

    load: Duration = 600.0
    """The time allowed for each of: reading the whole corpus, a cold host's first batch, and a restore."""
    write: Duration = 300.0
    """The time allowed for writing a checkpoint."""


class ClusterConfig(Section):
    gpu: str | None = Field(default=None, max_length=64)
    """The GPU: A100, A100-40GB, H100, H100-PCIe, H100-NVL, H200, H200-NVL, B200, GB200, B300 or GB300. By default the
    measured one, or else H100. For another, also set `gpu_memory` and `gpu_tflops`. A GB200 or GB300 is one GPU of an
    NVL72 rack, not the superchip of two."""
    gpu_memory: Annotated[Bytes, Field(ge=1)] | None = None
    """One GPU's memory, in place of the data sheet's. `model.remat: auto` goes by it in training too."""
    gpu_tflops: float | None = Field(default=None, ge=1e-6, le=1e9)
    """One GPU's peak TFLOP/s in the compute dtype, in place of the data sheet's."""
    hosts: Size | None = None
    """The number of hosts. By default the measured number, or the fewest that the mesh needs. Training passes this and
    `gpus_per_host` on to XLA's scheduler."""
    gpus_per_host: Positive | None = None
    """GPUs in each host: by default 8, or 4 in an NVL72 rack. Without `hosts`, a small mesh gets fewer."""
    link: Rate | None = None
    """The rate at which a GPU sends within its NVLink domain. By default a published measurement of that GPU."""
    network: NetworkRate = Field(default=None, validate_default=True)
    """The rate of each GPU's network port between hosts, in bits or bytes a second. By default 400 Gb/s."""
    price: float | None = Field(default=None, ge=0, le=1e9)
    """Dollars for a GPU-hour. By default 2.50."""
    mfu: float | None = Field(default=None, ge=1e-6, le=1)
    """The MFU that `plan` assumes, like 0.45, in place of its own estimate. A measured speed wins over it."""
    deadline: Duration | None = None
    """How long the whole run may take. If the run would take longer, `plan` says what would meet the deadline."""
    failures: FailureRecord | None = None
    """A record of failures, which `plan` scales to this cluster's GPUs. Without one it takes
    `checkpoint.mean_time_between_failures` if you changed that, or else Llama 3's 419 in 54 days on 16,384 GPUs."""
    detection: Seconds | None = None
    """The time from a failure until it is noticed. By default `launch.heartbeat_timeout`."""
    restart: Seconds = 300.0
    """The time from noticing a failure until the next step, without the restore. `status` shows real restarts."""
    save_stall: Seconds | None = None
    """The training time lost to one asynchronous save. By default 1 s plus a copy at 10 GB/s from each device."""
    storage: StorageConfig = StorageConfig()
    targets: TargetsConfig = TargetsConfig()
