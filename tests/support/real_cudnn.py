"""The real cuDNN with no GPU: it takes or refuses a call's shapes, and says what workspace it needs. It runs nothing.

`make gpu-compile` puts NVIDIA's wheels in the folder that CUDNN_WHEELS names. cuDNN also loads the driver, to hand it
the kernels that it has built, so `environment` builds a driver that accepts kernels and has no device.

    python -m support.real_cudnn compile CONFIG ...     # `longstride compile`, within `environment`
"""

import os
import re
import subprocess
import sys
from pathlib import Path

VERSION = "9.23.0"
"""Later versions want a field in the device's description that XLA does not send."""
_WORKING = {
    "cuDriverGetVersion": "(int *version) { *version = 12090; return 0; }",
    "cuGetErrorName": '(int error, const char **text) { *text = "CUDA_ERROR_NO_DEVICE"; return 0; }',
    "cuGetErrorString": '(int error, const char **text) { *text = "there is no device"; return 0; }',
    "cuLibraryLoadData": "(void **library) { *library = token; return 0; }",
    "cuLibraryGetKernel": "(void **kernel) { *kernel = token; return 0; }",
    "cuLibraryUnload": "(void) { return 0; }",
}
_NO_DEVICE = "(void) { return 100; }"


def environment(folder):
    """For a process that calls `install`."""
    wheels = Path(os.environ["CUDNN_WHEELS"], "nvidia")
    headers = "".join(path.read_text() for path in (wheels / "cuda_runtime/include").glob("cuda*.h"))
    names = {name + suffix for name in re.findall(r"\bcu[A-Z]\w+", headers) for suffix in ("", "_ptsz", "_ptds")}
    source = "".join(f"int {name}{_WORKING.get(name, _NO_DEVICE)}\n" for name in sorted(names))
    compiler = ["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", "-x", "c", "-"]
    subprocess.run(compiler, input=f"static char token[64];\n{source}", text=True, check=True)
    libraries = os.pathsep.join(map(str, [folder, *wheels.glob("*/lib")]))
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")]))
    return os.environ | {"JAX_PLATFORMS": "cpu", "LD_LIBRARY_PATH": libraries, "PYTHONPATH": path}


def install():
    """Makes `longstride.tools.compile` leave cuDNN's calls to cuDNN. Call it before JAX is imported."""
    from longstride.tools.compile import target

    describe, load = target._description, target.load_gpu_compiler

    def described(gpus):
        more = f"""name: "NVIDIA {gpus.gpu.name}" mem_clock_ghz: 2.619 max_blocks_per_multiprocessor: 32
            thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
            reserved_shared_memory_per_block: 1024 dnn_version: "{VERSION}"
            driver_version: "12.9.0" runtime_version: "12.9.0" compile_time_toolkit_version: "12.9.0"
        """
        return describe(gpus).replace("gpu_device_info {", f"gpu_device_info {{ {more}")

    def loaded(config):
        load(config)
        from longstride.tools.compile import program

        program.compile_without_gpu = lambda lowered, **_: compile_with_cudnn(lowered)

    target.CUDNN_VERSION = tuple(map(int, VERSION.split(".")[:2]))
    target._description, target.load_gpu_compiler = described, loaded


def compile_with_cudnn(lowered, **options):
    always = "CUDNN_DEVICELESS_COMPILATION_ALWAYS"
    return lowered.compile({"xla_gpu_autotune_level": 0, "xla_gpu_cudnn_deviceless_compilation_mode": always} | options)


if __name__ == "__main__":
    install()
    from longstride.tools.cli import main

    sys.exit(main())
