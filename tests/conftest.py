"""Every test runs on the CPU with eight simulated devices, and nothing may look for a cloud's metadata server."""

import gc
import logging
import os
import signal
import socket
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support.commands import only_devices

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# The sample corpus and compiled programs are built once for all tests, and never in the user's own cache.
os.environ["XDG_CACHE_HOME"] = os.environ.setdefault(
    "LONGSTRIDE_TEST_CACHE", str(Path(tempfile.gettempdir()) / f"longstride-tests-{os.getuid()}")
)
os.environ["XDG_STATE_HOME"] = f"{os.environ['XDG_CACHE_HOME']}/state"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each process that a test starts compiles the package again.
# An s3:// address that a test gives no server goes to this port, which is ours and refuses every connection.
_NO_STORE = socket.socket()
_NO_STORE.bind(("127.0.0.1", 0))
os.environ.update(
    AWS_ENDPOINT_URL=f"http://127.0.0.1:{_NO_STORE.getsockname()[1]}",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test-key-id",
    AWS_SECRET_ACCESS_KEY="test-secret-never-logged",
    AWS_DEFAULT_REGION="us-east-1",
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    # The trackers send nothing anywhere, about a run or about themselves.
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    MLFLOW_DISABLE_TELEMETRY="true",
)

# A shell starts a background job with SIGINT ignored, and the processes that the tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

pytest_plugins = ["support.s3"]


def pytest_configure(config):
    """`make test` and `make slow` compile many tiny programs, and hardly run them. Others keep a user's settings."""
    if "not chaos" in config.option.markexpr or config.option.markexpr == "slow":
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{os.environ['XDG_CACHE_HOME']}/longstride/xla")
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        gc.set_threshold(50_000)  # Tracing makes many objects and few cycles.


def pytest_collection_modifyitems(items):
    """The files in tests/data are short. Run last, they let the workers end together."""
    data = Path(__file__).with_name("data")
    items.sort(key=lambda item: item.path.is_relative_to(data))


@pytest.fixture
def one_device():
    """For runs in this process whose mesh is not the point: they compile in half the time."""
    with only_devices(1):
        yield


@pytest.fixture(autouse=True)
def _logs_reach_caplog():
    """A command run in this process takes the logger over; give it back."""
    yield
    logger = logging.getLogger("longstride")
    logger.handlers, logger.propagate = [], True
