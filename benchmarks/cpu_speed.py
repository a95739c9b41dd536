"""Tokens a second of `longstride train` on this machine's CPU, beside XLA's limit and other trainers. Linux only.

    python benchmarks/cpu_speed.py [CONFIG] [KEY=VALUE]... [--overheads] [--maxtext|--levanter|--torch PYTHON]...

Each trainer is a process of its own. They start one after another, then take turns of a few steps while the others are
stopped, and the limit is measured once in each round. A ratio is the median of the rounds' ratios. Ours reads real
shards and logs as usual. docs/figures.md says how to install the others.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path

from contender import Contender, exit_on_signals

from longstride.data.base.units import format_bytes
from longstride.data.corpus.catalog import open_catalog
from longstride.tools.console import print_table
from longstride.trainer.config import Config
from longstride.trainer.config.loader import load_config, with_overrides
from longstride.trainer.costs.size import flops_per_token
from longstride.trainer.parallel.allocator import keep_freed_memory

OURS, LIMIT = "longstride", "limit"
PEERS = ("maxtext", "levanter", "torch")
# What `keep_freed_memory` asks of glibc, for a program that does not call it.
OUR_ALLOCATOR = ":".join(
    f"glibc.malloc.{setting}" for setting in ("mmap_max=0", f"trim_threshold={2**62}", "arena_max=1", "hugetlb=1")
)


class Limit:
    """The tokens a second that the model's FLOPs allow at the rate of XLA's best square product, 512 to 4,096."""

    def __init__(self, config: Config):
        import jax
        import jax.numpy as jnp

        self._flops = flops_per_token(config.model, config.data.seq_len)
        self._multiply = jax.jit(lambda a: jnp.matmul(a, a, preferred_element_type=jnp.float32))
        self._matrices = [jnp.ones((size, size), config.model.compute_dtype) for size in (512, 1024, 2048, 4096)]
        for matrix in self._matrices:
            self._multiply(matrix).block_until_ready()

    def take_turn(self, steps: int) -> float:
        return max(map(self._rate, self._matrices)) / self._flops

    def _rate(self, matrix) -> float:
        started, products = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < 0.15:
            self._multiply(matrix).block_until_ready()
            products += 1
        return products * 2 * len(matrix) ** 3 / seconds


def entries(config: Config, options: argparse.Namespace) -> dict[str, tuple[Config, dict]]:
    found = {OURS: (config, {})}
    if options.overheads:
        found["bare step"] = (config, {"script": "bare_step.py"})
        found["document packing"] = (with_overrides(config, ["data.packing=document"]), {})
    for checkout in options.baseline:
        found[checkout.name] = (config, {"PYTHONPATH": str(checkout.absolute())})
    for peer in PEERS:
        if python := getattr(options, peer):
            arguments = {"script": f"{peer}_llama.py", "python": python}
            if options.allocator != "equal":
                found[peer] = (config, arguments)
            if options.allocator != "installed":
                found[f"{peer}, our allocator"] = (config, arguments | {"GLIBC_TUNABLES": OUR_ALLOCATOR})
    return found


def interleave(racers: dict[str, Contender | Limit], rounds: int, steps: int) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {name: [] for name in racers}
    for number in range(rounds):
        for name in reversed(racers) if number % 2 else racers:
            rates[name].append(racers[name].take_turn(steps))
    return rates


def report(rates: dict[str, list[float]], first_steps: dict[str, float], memory: dict[str, int]) -> None:
    def ratios(top: str, bottom: str) -> list[float]:
        return [a / b for a, b in zip(rates[top], rates[bottom], strict=True)]

    def row(name: str) -> list[str]:
        low, middle, high = statistics.quantiles(ratios(OURS, name), method="inclusive")
        return [
            name,
            f"{statistics.median(rates[name]):,.0f}",
            f"{middle:.3f} ({low:.2f} to {high:.2f})",
            f"{statistics.median(ratios(name, LIMIT)):.0%}",
            *((f"{first_steps[name]:.1f} s", format_bytes(memory[name])) if name in memory else ("", "")),
        ]

    print_table(
        ("", "Tokens/s", "Ours to it (quartiles)", "Of the limit", "First step", "Peak memory"), map(row, rates)
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", nargs="?", default="ref-small")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--steps", type=int, default=3, help="in a turn")
    parser.add_argument("--settle", type=int, default=0, help="more untimed steps for those with our allocator")
    parser.add_argument("--overheads", action="store_true", help="also run the bare step, and document packing")
    parser.add_argument(
        "--baseline", type=Path, action="append", default=[], help="a folder with another version's longstride package"
    )
    for peer in PEERS:
        parser.add_argument(f"--{peer}", metavar="PYTHON", help="the Python of its environment")
    parser.add_argument("--allocator", choices=("installed", "equal", "both"), default="both", help="for the peers")
    parser.add_argument("--cache", type=Path, help="keep compiled programs here; a second run then starts warm")
    options = parser.parse_intermixed_args()
    if options.rounds < 2 or options.steps < 1:
        parser.error("this needs at least two rounds of one step")
    return options


def main() -> None:
    options = parse_arguments()
    exit_on_signals()
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    keep_freed_memory()
    endless = ["train.length=1M steps", "checkpoint.every=never", "launch.deadlines.step=1 day"]
    config = load_config(options.config, [*endless, *options.overrides])
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as processes:
        cache = (options.cache or Path(scratch) / "cache").absolute()
        os.environ.update(XDG_CACHE_HOME=str(cache), TORCHINDUCTOR_CACHE_DIR=str(cache / "torch"))
        open_catalog(config.data, config.model.vocab_size)  # Builds the sample corpus, before the clock starts.
        contenders, first_steps = {}, {}
        for number, (name, (settings, arguments)) in enumerate(entries(config, options).items()):
            contenders[name] = Contender(settings, Path(scratch) / str(number), **arguments)
            processes.callback(contenders[name].close)
            first_steps[name] = contenders[name].warm_up()
            if options.settle and name not in PEERS:
                contenders[name].take_turn(options.settle)
        rates = interleave({LIMIT: Limit(config), **contenders}, options.rounds, options.steps)
        report(rates, first_steps, {name: contender.peak_memory() for name, contender in contenders.items()})


if __name__ == "__main__":
    main()
