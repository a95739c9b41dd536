"""The `cluster:` section: the machines that a run is meant for. `plan`, `compile` and `doctor` read it."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer

from longstride.data.base.schema import Bytes, Positive, Seconds, Section, Size
from longstride.data.base.units import parse_bytes

_RATE = re.compile(r"(.+?)(B */ *s|Bps)|(.+?)(?:b(?:it)? */ *s|bps)")


def _rate(value: Any, bits: bool = False) -> int:
    """A small b means bits. It is taken only for a network, which is sold that way, and is likely a slip elsewhere."""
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
    """Unplanned stops."""
    time: Duration
    """In which they were counted."""
    gpus: Size | None = None
    """This cluster's own number, if unset."""


class StorageConfig(Section):
    """The shared store that holds the corpus and the run folder, and the archive behind it."""

    size: Bytes | None = None
    """Its capacity."""
    read: Rate | None = None
    """Over all hosts."""
    write: Rate | None = None
    """Over all hosts."""
    archive_size: Bytes | None = None
    """The archive's capacity."""
    side_files: Bytes = 0
    """What you keep beside each archived checkpoint, such as logs and exports."""


class TargetsConfig(Section):
    """What the store must be fast enough for. The time until a checkpoint is usable is `checkpoint.deadline`."""

    load: Duration = 600.0
    """To read the whole corpus, to fill a cold cache, and to restore a checkpoint."""
    write: Duration = 300.0
    """To write a checkpoint."""


class ClusterConfig(Section):
    gpu: str | None = Field(default=None, max_length=64)
    """Such as H100. By default the measured one, or else H100."""
    gpu_memory: Annotated[Bytes, Field(ge=1)] | None = None
    """With `gpu_tflops`, describes a GPU that is not in the table, or corrects one that is."""
    gpu_tflops: float | None = Field(default=None, ge=1e-6, le=1e9)
    """Its peak rate in the compute dtype."""
    hosts: Size | None = None
    """By default the measured number, or the fewest that the mesh needs."""
    gpus_per_host: Positive | None = None
    """By default 8, or 4 in an NVL72 rack. With no `hosts` either, `plan` takes fewer for a small mesh."""
    link: Rate | None = None
    """At which a GPU sends within its NVLink domain. By default, what others have measured for that GPU."""
    network: NetworkRate = Field(default=None, validate_default=True)
    """Of each GPU's port between hosts, in bits or bytes a second. By default 400 Gb/s."""
    price: float | None = Field(default=None, ge=0, le=1e9)
    """Dollars for a GPU-hour."""
    mfu: float | None = Field(default=None, ge=1e-6, le=1)
    """The pace that a plan assumes, in place of its own estimate."""
    deadline: Duration | None = None
    """How long the whole run may take. The plan says if it does not, and what would cure that."""
    failures: FailureRecord | None = None
    detection: Seconds | None = None
    """From a failure until it is noticed. By default `launch.heartbeat_timeout`."""
    restart: Seconds = 300.0
    """From then until the next step, less the time to restore."""
    save_stall: Seconds | None = None
    """The training time lost to one asynchronous save."""
    storage: StorageConfig = StorageConfig()
    targets: TargetsConfig = TargetsConfig()
