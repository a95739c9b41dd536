"""Keeps JAX off the GPUs, for commands that do not need them."""

import os
import sys

from longstride.trainer.parallel.install import check_install


def stay_on_cpu() -> None:
    """Call before JAX is imported, so that the tool takes no memory from a GPU that a job is using."""
    check_install()
    os.environ["JAX_PLATFORMS"] = "cpu"
    if jax := sys.modules.get("jax"):  # An extension has imported it, and it reads the variable only then.
        jax.config.update("jax_platforms", "cpu")
