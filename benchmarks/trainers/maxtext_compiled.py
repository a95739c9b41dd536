"""Compiles MaxText's own training step for GPUs that are not there, and writes the program's text.

    python maxtext_compiled.py HOSTS OUT.hlo [MaxText's KEY=VALUE]...

Its `cudnn_flash_te` needs Transformer Engine and a GPU. `cudnn_flash_jax` calls the same cuDNN kernels through JAX.
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

os.environ.update(DECOUPLE_GCLOUD="TRUE", NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1", HF_HUB_OFFLINE="1")
os.environ.update(JAX_PLATFORMS="cpu", XLA_PYTHON_CLIENT_MEM_FRACTION="0.94")

import jax
import maxtext
import numpy as np
from maxtext.trainers.pre_train import train_compile

from longstride.tools.compile.stand_in import cudnn_present
from longstride.tools.compile.target import Target, absent_devices
from longstride.trainer.parallel.gpu_specs import GPUS
from support import real_cudnn

real_cudnn.install()
hosts, out, *settings = sys.argv[1:]
target = Target(GPUS["H100"], int(hosts), 8, GPUS["H100"].memory)
compile_step = jax.stages.Lowered.compile


def mesh_of(config):
    sizes = [target.devices if axis == "fsdp" else 1 for axis in config.mesh_axes]
    kinds = (jax.sharding.AxisType.Auto,) * len(sizes)
    return jax.sharding.Mesh(np.reshape(absent_devices(target), sizes), config.mesh_axes, axis_types=kinds)


def compile_and_write(lowered, **_):
    with mock.patch.object(lowered, "compile", partial(compile_step, lowered)):
        compiled = real_cudnn.compile_with_cudnn(lowered)
    Path(out).write_text(compiled.as_text())
    print(compiled.memory_analysis(), flush=True)
    os._exit(0)


fixed = {
    "base_output_directory": tempfile.gettempdir(),
    "run_name": "calibration",
    "hardware": "gpu",
    "skip_jax_distributed_system": "true",
    "compile_topology": "a3",
    "compile_topology_num_slices": hosts,
    "dataset_type": "synthetic",
    "enable_checkpointing": "false",
    "attention": "cudnn_flash_jax",
    "use_iota_embed": "true",
    "logits_dot_in_fp32": "false",
    "per_device_batch_size": 2,
}
train_compile.get_topology_mesh = mesh_of
jax.stages.Lowered.compile = compile_and_write
base = Path(maxtext.__file__).parent / "configs" / "base.yml"
with cudnn_present(target):
    train_compile.main(["train_compile", str(base), *(f"{key}={value}" for key, value in fixed.items()), *settings])
