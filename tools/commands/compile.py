"""`longstride compile`: compiles the training step for a GPU cluster, on a machine that needs no GPU."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from longstride.data.base.errors import CheckFailedError, InputError
from longstride.data.base.units import format_bytes
from longstride.tools.console import ConfigArgument, JsonOption, OverridesArgument, app, print_json, print_table

if TYPE_CHECKING:
    from longstride.tools.compile.program import Program


@app.command("compile")
def compile_for_cluster(
    source: ConfigArgument,
    overrides: OverridesArgument = None,
    hlo: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the compiled HLO to this file.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Compile the training step for the config's `cluster:`, and show each GPU's memory, traffic and estimated time.

    It needs the `compile` extra, but no GPU, driver or corpus. With no `cluster:` it assumes H100s in hosts of eight.
    With phases it takes the largest batch. It exits 1 if the step does not fit in memory.
    """
    from longstride.tools.compile.target import describe_target, load_gpu_compiler
    from longstride.tools.planner.layouts import refuse_misfit
    from longstride.trainer.run.vocabulary import load_run_config

    config = load_run_config(source, overrides or ())
    target = describe_target(config)
    refuse_misfit(config, target)
    load_gpu_compiler(config)
    from longstride.tools.compile.program import compile_program

    program = compile_program(config, target)
    if hlo:
        try:
            hlo.write_text(program.text)
        except OSError as error:
            raise InputError(f"--hlo: {hlo} cannot be written: {error.strerror}.") from error
    if as_json:
        print_json(program.to_json())
    else:
        _show(program)
    if not program.fits:
        raise CheckFailedError(
            f"A device needs {format_bytes(program.total_bytes)}, but can use {format_bytes(target.usable_memory)}.\n"
            "`longstride plan --suggest` lists the layouts that fit."
        )


def _show(program: "Program") -> None:
    target, (rows, seq_len) = program.target, program.shape
    mesh = " x ".join(f"{axis} {size}" for axis, size in program.mesh.items())
    print(f"{target.devices:,} x {target.gpu.name} as {mesh}; {rows:,} rows of {seq_len:,} tokens\n")
    memory = [
        ("State and batch", format_bytes(program.state_bytes)),
        ("Temporaries", format_bytes(program.temporary_bytes)),
        ("cuDNN's workspace", format_bytes(program.workspace_bytes)),
        ("Total", f"{format_bytes(program.total_bytes)} of {format_bytes(target.usable_memory)} usable"),
        ("Largest array", f"{format_bytes(program.largest_arrays[0].bytes)}, {program.largest_arrays[0]}"),
    ]
    print_table(("Part", "Size"), memory, "Memory of one device")
    print()
    traffic = [
        (c.kind, c.dtype, " x ".join(c.axes), f"{c.calls:,}", format_bytes(c.bytes), format_bytes(c.bytes_sent))
        for c in program.collectives
    ]
    print_table(("Collective", "Type", "Along", "Calls", "Arrays", "Sent"), traffic, "Traffic of one device in a step")
    print()
    estimate, rates = program.estimate, program.estimate.assumed_rates
    kernels = [(kernel.name, f"{kernel.calls:,}", format_bytes(kernel.bytes)) for kernel in estimate.kernels]
    title = f"Memory traffic outside matmuls and attention: {format_bytes(estimate.bytes_per_token)} a token"
    print_table(("Kernel and results", "Calls", "Moved"), kernels, title)
    print()
    domain = f"{format_bytes(rates['link'])}/s among {rates['nvlink_domain']} GPUs"
    beyond = f", {rates['network'] * 8 / 1e9:,.4g} Gb/s beyond" * (target.devices > rates["nvlink_domain"])
    parts = {
        "products": ("Matmuls", f"{rates['products'] / 1e12:,.0f} TFLOP/s; {rates['fp8_products'] / 1e12:,.0f} in fp8"),
        "attention": ("Attention", f"{rates['attention'] / 1e12:,.0f} TFLOP/s"),
        "memory": ("Other kernels", f"{format_bytes(rates['memory'])}/s"),
        "contention": ("Slowed by collectives", ""),
        "collectives": ("Waiting for collectives", domain + beyond),
        "host": ("Waiting for the host", f"{estimate.host_waits:,} times"),
    }
    times = [
        (label, f"{estimate.seconds[part]:.3f} s", f"{estimate.seconds[part] / estimate.step_seconds:.1%}", rate)
        for part, (label, rate) in parts.items()
    ]
    print_table(("Part", "Time", "Share", "Assumed rate"), times, "Estimate, not a measurement")
    print(f"{estimate.step_seconds:.3f} s a step, MFU {estimate.mfu:.1%}")
    print(
        "From best to worst: {:.3f} to {:.3f} s, MFU {:.1%} to {:.1%}".format(
            *estimate.step_seconds_range, *estimate.mfu_range
        )
    )
    print()
    for group in program.remat:
        print(f"{len(group.layers)} layers keep: {', '.join(['input', *sorted(group.keeps)])}")
    print(f"Recomputed: {program.recomputed:.1%} of the model's FLOPs")
    print(f"Involuntary rematerializations: {program.involuntary_rematerializations}")
    print(f"Attention: {program.attention}")
