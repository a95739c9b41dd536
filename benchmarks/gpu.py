"""Everything that needs a GPU, sized to take about a quarter of an hour on one H100.

    python benchmarks/gpu.py [--tiny] [--out DIR] [--only PART]...

It needs no network. A part that fails does not stop the others. Logs and results.json go to runs/gpu-DATE, or --out.
`--tiny` rehearses it all on a CPU with the `compile` extra, where the figures mean nothing.

  tests            tests/gpu: cuDNN is chosen, gradients match a float32 Llama's, and nothing leaks between documents
  drill            `longstride drill` on a small model, with dropout and xla.deterministic
  135m             200 steps with a SIGKILL: repeated steps must have the same batches, and a loss within 5%
  stream           the speed, MFU and profile of `1b`, on 16 rows of 4,096 tokens a step
  fp8              like stream, with model.fp8
  experts          like stream, with 4 layers of `30b-a3b` that have 64 experts each
  documents        like stream, with document packing, and what a save costs
  deterministic    like documents, with xla.deterministic: a second process must repeat the steps bit for bit
  scan             stream's model in plain JAX, with a differentiated `lax.scan` in place of our layer loops
  pytorch          stream's model in PyTorch, compiled and tuned as TorchTitan is
  pytorch-experts  the same for the model of experts, with PyTorch's grouped matmul

A speed is from the median of steps 4 to 10. A profile covers steps 13 and 14, and the part's kernels.tsv lists its
kernels. `compile`'s estimate is shown beside the measurements.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

from contender import Contender, exit_on_signals
from kernel_times import KINDS, kernel_seconds, kind_of

from longstride.data.corpus.sample import unigram_entropy
from longstride.tools.console import print_table
from longstride.trainer.config import Config
from longstride.trainer.config.loader import dump_config, load_config, with_overrides
from longstride.trainer.costs.size import flops_per_token
from longstride.trainer.metrics.events import read_events
from longstride.trainer.parallel.gpu_specs import peak_flops

ROOT = Path(__file__).parent.parent
TEXT = "builtin:code"
# Steps 4 to 10 are timed, and 13 and 14 traced. Results come two steps late, so neither disturbs the other.
WARM_UP, TIMED_TO, TRACE_FROM, TRACED, SAVE_AT, AFTER_SAVE = 3, 10, 13, 2, 18, 8
ONE_GPU = [f"data.sources.web.path={TEXT}", "train.batch_size=16", "cluster.hosts=1", "cluster.gpus_per_host=1"]
ONE_GPU += ["train.length=200 steps", "optimizer.lr=1e-3", "optimizer.warmup=20 steps", "checkpoint.keep=1"]
SMALL = ["model.layers=2", "model.dim=256", "model.heads=4", "model.kv_heads=2", "model.head_dim=64"]
SMALL += ["model.mlp_dim=256", "model.vocab_size=512", "data.seq_len=128", "train.microbatches=2", "model.scan=true"]
TIMED = ["train.microbatches=4", "checkpoint.every=never", f"xla.trace_from={TRACE_FROM}", f"xla.trace_steps={TRACED}"]
MIXTURE = ["model.layers=4", "model.heads=32", "model.kv_heads=4", "model.head_dim=128", "train.microbatches=2"]
MIXTURE += ["model.experts={count: 64, active: 8, mlp_dim: 768}", "model.scan=true"]  # 30b-a3b, with half its experts.
Figures = dict[str, object]


def run_logged(command: list[object], folder: Path) -> str:
    folder.mkdir(parents=True)
    done = subprocess.run([sys.executable, "-m", *map(str, command)], cwd=ROOT, capture_output=True, text=True)
    (folder / "log.txt").write_text(done.stdout + done.stderr)
    if done.returncode:
        raise ChildProcessError(f"exit {done.returncode}:\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout


def report_of(command: str, config: Config, folder: Path, *options: object) -> dict:
    path = folder.with_suffix(".yaml")
    path.write_text(dump_config(with_overrides(config, [f"run.dir={folder}/run"])))
    return json.loads(run_logged(["longstride.tools", command, path, *options, "--json"], folder))


def tests(config: Config, folder: Path) -> Figures:
    return {"pytest": run_logged(["pytest", "-q", "-m", "gpu", "tests/gpu"], folder).splitlines()[-1]}


def drill(config: Config, folder: Path) -> Figures:
    """On a small model, since what it tests is that a GPU's steps and restores repeat bit for bit."""
    return {"identical": report_of("drill", config, folder, "--steps", 3)["passed"]}


def kill_and_resume(config: Config, folder: Path) -> Figures:
    """With the default kernels, which need not repeat bit for bit."""
    with contextlib.closing(Contender(config, folder)) as first:
        first.run_until(lambda: events(first, "sealed"))
        first.run_until(lambda: len(first.records()) >= events(first, "sealed")[0]["step"] + 5)
    before = first.records()
    with contextlib.closing(Contender(config, folder)) as second:
        second.finish()
    after, resumed = second.records(), events(second, "start")[-1]["step"]
    twice = list(zip(before[resumed:], after[resumed:], strict=False))
    last_loss, baseline = statistics.mean(record["loss"] for record in after[-10:]), unigram_entropy(TEXT)
    gap = max(abs(old["loss"] / new["loss"] - 1) for old, new in twice)
    same_batches = all(old["batch_hash"] == new["batch_hash"] for old, new in twice)
    return {
        "passed": resumed > 0 and same_batches and gap < 0.05 and last_loss < baseline,
        "attention": config.model.attention,
        "killed after step": len(before),
        "resumed from step": resumed,
        "same batches in the steps done twice": same_batches,
        "largest relative gap in their loss": gap,
        "first loss": before[0]["loss"],
        "loss of the last ten steps": last_loss,
        "loss from the bytes' frequencies alone": baseline,
    }


def speed_and_profile(config: Config, folder: Path) -> Figures:
    """Killed once it has been timed, so that it spends no time on a last save."""
    with contextlib.closing(Contender(config, folder)) as ours:
        ours.run_until(lambda: len(ours.records()) >= TRACE_FROM + TRACED)
    return measured(config, ours)


def speed_and_save(config: Config, folder: Path) -> Figures:
    """The speed before a save, and then what the save costs."""
    with contextlib.closing(Contender(config, folder)) as ours:
        ours.run_until(lambda: events(ours, "save_failed") or events(ours, "sealed"))
        ours.run_until(lambda: len(ours.records()) >= SAVE_AT + AFTER_SAVE)
    if failed := events(ours, "save_failed"):
        raise OSError(failed[0]["cause"])
    times = [record["time"] for record in ours.records()]
    lost = times[SAVE_AT + AFTER_SAVE - 1] - times[SAVE_AT - 1] - AFTER_SAVE * step_seconds(ours)
    return measured(config, ours) | {
        "seconds blocked by the save": events(ours, "save")[0]["blocked_seconds"],
        "seconds lost in the steps after it": lost,
        "seconds until it was verified": events(ours, "sealed")[0]["seconds"],
    }


def deterministic(config: Config, folder: Path) -> Figures:
    """At full length, where Hopper's backward pass goes in chunks. A second process must repeat the first's steps."""
    with contextlib.closing(Contender(config, folder)) as ours:
        ours.run_until(lambda: len(ours.records()) >= TRACE_FROM + TRACED)
    with contextlib.closing(Contender(config, folder / "again")) as again:
        again.run_until(lambda: len(again.records()) >= TIMED_TO)
    first, second = ([(r["loss"], r["grad_norm"]) for r in each.records()[:TIMED_TO]] for each in (ours, again))
    figures = measured(config, ours)
    return figures | {"passed": figures["passed"] and first == second, "repeats bit for bit": first == second}


def peer_speed(script: str, config: Config, folder: Path) -> Figures:
    with contextlib.closing(Contender(config, folder, script)) as peer:
        peer.run_until(lambda: len(peer.records()) >= TIMED_TO)
    return speed(config, step_seconds(peer))


def events(contender: Contender, kind: str) -> list[dict]:
    return [event for event in read_events(contender.run_dir) if event["event"] == kind]


def step_seconds(contender: Contender) -> float:
    times = [record["time"] for record in contender.records()][WARM_UP - 1 : TIMED_TO]
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def speed(config: Config, seconds: float) -> Figures:
    rate = config.train.batch_size * config.data.seq_len / seconds
    peak = peak_flops(config.cluster.gpu or "", config.model.compute_dtype)
    mfu = peak and rate * flops_per_token(config.model, config.data.seq_len) / peak
    return {"tokens a second": round(rate), "MFU": mfu, "seconds a step": seconds}


def measured(config: Config, ours: Contender) -> Figures:
    """A machine that allows no tracing still gives the speed. Each kernel's time goes to kernels.tsv."""
    first, loss = (ours.records()[step - 1]["loss"] for step in (1, TIMED_TO))
    figures = speed(config, step_seconds(ours)) | {"passed": loss < first, f"loss at step {TIMED_TO}": loss}
    try:
        (trace,) = ours.run_dir.rglob("*.xplane.pb")
        traced = kernel_seconds(trace, on_gpu=os.environ["JAX_PLATFORMS"] != "cpu")
    except ValueError as error:
        return figures | {"passed": False, "profile": str(error)}
    kernels = [(seconds / TRACED, kind_of(name), name) for name, seconds in traced.most_common()]
    (ours.run_dir.parent / "kernels.tsv").write_text("".join("{:.6f}\t{}\t{}\n".format(*row) for row in kernels))
    return figures | {f"seconds in {kind}": sum(row[0] for row in kernels if row[1] == kind) for kind in KINDS}


def estimated(config: Config, folder: Path) -> Figures:
    """What `compile` expects, under the names of the measurements. It leaves the GPU alone."""
    estimate = report_of("compile", config, folder)["estimate"]
    seconds = estimate["seconds"]
    return speed(config, estimate["step_seconds"]) | {
        "MFU": estimate["mfu"],
        "seconds in products": seconds["products"],
        "seconds in attention": seconds["attention"],
        "seconds in the rest": estimate["step_seconds"] - seconds["products"] - seconds["attention"],
        "bytes a token in the rest": round(estimate["bytes_per_token"]),
    }


PARTS: dict[str, tuple[Callable[[Config, Path], Figures], str, list[str]]] = {
    "tests": (tests, "1b", []),
    "drill": (drill, "1b", [*SMALL, "model.dropout=0.1", "xla.deterministic=true"]),
    "135m": (kill_and_resume, "135m", ["train.microbatches=1", "checkpoint.every=70 steps", "model.attention=cudnn"]),
    "stream": (speed_and_profile, "1b", [*TIMED, "data.packing=stream"]),
    "fp8": (speed_and_profile, "1b", [*TIMED, "data.packing=stream", "model.fp8=true"]),
    "experts": (speed_and_profile, "1b", [*TIMED, "data.packing=stream", *MIXTURE]),
    "documents": (speed_and_save, "1b", [*TIMED, "data.packing=document", f"checkpoint.every={SAVE_AT} steps"]),
    "deterministic": (deterministic, "1b", [*TIMED, "data.packing=document", "xla.deterministic=true"]),
    "scan": (partial(peer_speed, "scanned_llama.py"), "1b", TIMED),
    "pytorch": (partial(peer_speed, "tuned_torch_llama.py"), "1b", TIMED),
    "pytorch-experts": (partial(peer_speed, "tuned_torch_llama.py"), "1b", [*TIMED, *MIXTURE]),
}
ESTIMATED = ("stream", "fp8", "experts", "documents", "deterministic")


def attempt(action: Callable[[], Figures]) -> Figures:
    try:
        return {"passed": True} | action()
    except Exception:
        traceback.print_exc()
        return {"passed": False}


def run_part(name: str, config: Config, folder: Path, estimates: dict[str, Future]) -> Figures:
    if name in (*ESTIMATED, "scan", "pytorch", "pytorch-experts"):
        wait(estimates.values())  # Nothing else runs while steps are timed.
    started = time.monotonic()
    figures = attempt(lambda: PARTS[name][0](config, folder)) | {"seconds taken": round(time.monotonic() - started)}
    if name in estimates:
        estimate = attempt(estimates[name].result)
        figures |= {"passed": estimate.pop("passed") and figures["passed"], "estimated": estimate}
    return figures


def show(results: dict[str, Figures], title: str) -> None:
    def cell(value: object) -> object:
        return f"{value:.4g}" if isinstance(value, float) else "" if value is None else value

    rows = []
    for name, figures in results.items():
        estimate = figures.get("estimated", {})
        labels = [label for label in figures | estimate if label != "estimated"]
        rows += [(name, label, cell(figures.get(label)), cell(estimate.get(label))) for label in labels]
    print_table(("", "", "Measured", "Estimated"), rows, title)


def compare_with_stream(results: dict[str, Figures], name: str) -> None:
    ours, stream = results[name], results.get("stream", {})
    for mine, base in ((ours, stream), (ours.get("estimated", {}), stream.get("estimated", {}))):
        if mine is not base and "seconds a step" in mine and "seconds a step" in base:
            mine["speed over stream's"] = base["seconds a step"] / mine["seconds a step"]


def device_kind() -> str:
    """Asked in another process, which gives the GPU's memory back when it ends."""
    ask = [sys.executable, "-c", "import jax; print(jax.devices()[0].device_kind)"]
    if (answer := subprocess.run(ask, capture_output=True, text=True)).returncode:
        raise SystemExit("JAX finds no GPU. Install one of the extras cuda12 and cuda13, or rehearse with --tiny.")
    return answer.stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="rehearse on the CPU")
    parser.add_argument("--out", type=Path, default=Path(time.strftime("runs/gpu-%Y%m%d-%H%M%S")), help="takes 35 GB")
    parser.add_argument("--only", choices=PARTS, action="append")
    options = parser.parse_args()
    exit_on_signals()
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if options.tiny else first_gpu
    os.environ["JAX_PLATFORMS"] = "cpu" if options.tiny else "cuda,cpu"
    out, device = options.out.absolute(), device_kind()
    names = [name for name in PARTS if name in (options.only or PARTS)]
    if any((out / name).exists() for name in names):
        parser.error(f"{out} already holds results")
    out.mkdir(parents=True, exist_ok=True)
    machine = [*SMALL, "model.attention=auto", "cluster.gpu=H100"] if options.tiny else [f"cluster.gpu={device}"]
    configs = {name: load_config(PARTS[name][1], [*ONE_GPU, *PARTS[name][2], *machine]) for name in names}

    results: dict[str, Figures] = {}
    with ThreadPoolExecutor(1) as thread:
        estimates = {n: thread.submit(estimated, configs[n], out / f"{n}-estimate") for n in names if n in ESTIMATED}
        for name in names:
            print(f"{name} on {device} ...", flush=True)
            results[name] = run_part(name, configs[name], out / name, estimates)
            compare_with_stream(results, name)
            (out / "results.json").write_text(json.dumps({"device": device, "tiny": options.tiny} | results, indent=2))
    show(results, f"{device}: a rehearsal, with an H100's peak and estimates" if options.tiny else device)
    sys.exit(not all(figures["passed"] for figures in results.values()))


if __name__ == "__main__":
    main()
