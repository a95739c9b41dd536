"""What small runs say about larger ones. It times nothing, and each part goes on where it was stopped.

python benchmarks/scaling.py transfer DIR [--optimizer muon --width 16]   the best rate at two widths, 8 times apart
python benchmarks/scaling.py ladder DIR [--ladder adamw-2]                a forecast, and then the run that it is for
python benchmarks/scaling.py chinchilla FILE                              a CSV with parameters, tokens and loss
python benchmarks/scaling.py regmix FOLDER                                RegMix's four CSV files for 1M parameters
python benchmarks/scaling.py coverage                                     the interval, on 200 simulated laws
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import yaml
from scipy import stats

from longstride.tools.console import print_table
from longstride.tools.sweep.law import Forecaster, Law, Runs
from longstride.tools.sweep.mixtures import MixtureLaw
from longstride.tools.sweep.points import best_runs, points_of_table
from longstride.tools.sweep.table import read_table

COMMON = {
    "model": {"layers": 2, "vocab_size": 257, "compute_dtype": "float32"},
    "data": {"seq_len": 64, "packing": "stream", "sources": {"code": {"path": "builtin:code"}}},
    "train": {"batch_size": 8, "length": "300 steps"},
    "optimizer": {"schedule": "wsd", "warmup": "30 steps", "decay": "20%", "final_lr_ratio": 0},
    "eval": {
        "every": "never",
        "max_tokens": 32768,
        "batch_size": 32,
        "sets": {"code": {"path": "builtin:code-validation"}},
    },
    "checkpoint": {"every": "never", "keep": 1},
    "log": {"tensorboard": False},
}
_MUON = {"optimizer.kind": "muon", "optimizer.lr": 0.016, "model.init_std": 0.1, "train.batch_size": 16}
LADDERS = {
    "adamw-2": (2, {"optimizer.lr": 3e-3}, (24, 32, 48, 64), (800, 1200, 2000, 3200), 160, 6400),
    "adamw-1": (1, {"optimizer.lr": 4e-3, "model.init_std": 0.1}, (16, 24, 32, 48), (500, 800, 1200, 2000), 96, 6400),
    "muon-1": (1, _MUON, (24, 32, 48, 64), (400, 600, 900, 1400), 144, 4000),
}
"""The layers, the settings, the ladder's widths and steps, and the target's width and steps."""


def longstride(*arguments: object) -> str:
    command = [sys.executable, "-m", "longstride.tools", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def write(path: Path, values: dict) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(values))
    return path


def size(dim: int) -> dict[str, int]:
    return {"model.dim": dim, "model.heads": dim // 8, "model.mlp_dim": 2 * dim}


def typed(keys: dict) -> list[str]:
    return [f"{key}={value}" for key, value in keys.items()]


def transfer(folder: Path, optimizer: str, width: int) -> None:
    """Rates go in factors of two. Each search begins at the narrow model's best, and widens until it has a minimum."""
    config, base = write(folder / "common.yaml", COMMON), {"model.base": f"{{dim: {width}, layers: 2}}"}
    middle, found = 0.016, {}
    for name, keys in (("narrow", size(width)), ("base", size(8 * width) | base), ("plain", size(8 * width))):
        rates = [middle / 2, middle, middle * 2]
        while True:
            over = ["--over", "optimizer.lr=" + ",".join(map(str, rates)), f"optimizer.kind={optimizer}"]
            runs = json.loads(longstride("sweep", config, "--out", folder / name, *over, *typed(keys), "--json"))[
                "runs"
            ]
            found[name] = {rate: run["loss"] or float("inf") for rate, run in zip(rates, runs, strict=True)}
            if rates[0] < (best := min(rates, key=found[name].get)) < rates[-1]:
                break
            rates = sorted([*rates, best / 2 if best == rates[0] else best * 2])
        middle = best if name == "narrow" else middle
    rows = [
        [f"{rate:g}", *(f"{each[rate]:.4f}" if rate in each else "" for each in found.values())]
        for rate in sorted(set().union(*found.values()))
    ]
    columns = ("Rate", f"dim {width}", f"dim {8 * width}, model.base", f"dim {8 * width}, without")
    print_table(columns, rows, f"Validation loss with {optimizer}")


def ladder(folder: Path, name: str) -> None:
    """The target's own `forecasts.jsonl` shows the step, 0, at which the forecast was written down."""
    common = write(folder / "common.yaml", COMMON)
    layers, keys, dims, steps, target_dim, target_steps = LADDERS[name]
    keys = keys | {"model.layers": layers, "model.base": f"{{dim: 32, layers: {layers}}}"}
    sizes = write(folder / "sizes.yaml", {f"dim-{dim}": size(dim) for dim in dims})
    lengths = "train.length=" + ",".join(f"{count} steps" for count in steps)
    print(longstride("sweep", common, "--out", folder / "ladder", "--variants", sizes, "--over", lengths, *typed(keys)))
    target = typed(keys | size(target_dim) | {"train.length": f"{target_steps} steps", "run.dir": folder / "target"})
    target.append("checkpoint.every=2 min")
    if not (folder / "target" / "forecasts.jsonl").exists():
        print(longstride("forecast", folder / "ladder", "--for", common, *target), flush=True)
    longstride("train", common, *target)
    print(json.dumps(json.loads(longstride("status", folder / "target", "--json"))["forecast"]))


def chinchilla(path: Path) -> None:
    """Also how often the interval from the smaller runs holds the loss of a larger one."""
    print(longstride("forecast", path, "--parameters", "70B", "--tokens", "1.4T"))
    runs, rows = best_runs(points_of_table(read_table(path, ("parameters", "tokens", "loss")))), []
    for limit in (3e19, 1e20, 3e20, 1e21):
        forecaster, unseen = Forecaster.of(runs.where(runs.flops < limit)), runs.where(runs.flops >= limit)
        low, high = np.array([forecaster.interval(*each) for each in zip(*unseen[:2], strict=True)]).T
        errors = forecaster.fit.law.loss(*unseen[:2]) / unseen.losses - 1
        covered = np.mean((low <= unseen.losses) & (unseen.losses <= high))
        rows.append([f"{limit:g}", len(low), f"{covered:.0%}", f"{errors[unseen.flops.argmax()]:+.1%}"])
    print_table(("Fitted below, FLOP", "Larger runs", "Within the interval", "Error on the largest"), rows)


def regmix(folder: Path) -> None:
    def read(name: str) -> np.ndarray:
        return np.genfromtxt(folder / f"regmix_{name}_1m.csv", delimiter=",", names=True)

    def shares(name: str) -> np.ndarray:
        weights = np.array(read(name).tolist())[:, 1:]
        return weights / weights.sum(axis=1, keepdims=True)

    seen, unseen, rows = read("train_pile_loss"), read("test_pile_loss"), []
    for column in seen.dtype.names[1:]:
        foreseen = MixtureLaw.fit(shares("train_mixture"), seen[column])(shares("test_mixture"))
        name = column.removeprefix("metricthe_pile_").removesuffix("_val_loss")
        rows.append([name, f"{stats.spearmanr(foreseen, unseen[column]).statistic:.3f}"])
    print_table(("Set", "Rank correlation on the test mixtures"), rows)


def coverage(targets: int = 200) -> None:
    """Each target has a law, a ladder and noise of its own, and lies 10 to 1,000 times beyond the ladder's FLOPs."""
    random, hits, widths = np.random.default_rng(0), 0, []
    for _ in range(targets):
        law = Law(*random.uniform((1.5, 300, 400, 0.3, 0.28), (2, 600, 2000, 0.38, 0.38)))
        grid = np.meshgrid(
            np.geomspace(2e7, 5e8, random.integers(3, 7)), np.geomspace(5e8, 2e10, random.integers(3, 6))
        )
        sizes, lengths, noise = *(axis.ravel() for axis in grid), random.uniform(0.001, 0.01)
        losses = law.loss(sizes, lengths) * np.exp(random.normal(0, noise, len(sizes)))
        target = np.array([5e8, 2e10]) * 10 ** random.uniform(0.5, 1.5, 2)
        low, high = Forecaster.of(Runs(sizes, lengths, losses)).interval(*target)
        hits += low <= law.loss(*target) * np.exp(random.normal(0, noise)) <= high
        widths.append(np.log(high / low) / 2)
    print(f"{hits} of {targets} targets are within the interval, whose median is {np.median(widths):.1%} to each side.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("transfer", "ladder", "chinchilla", "regmix", "coverage"))
    parser.add_argument("path", type=Path, nargs="?", default=Path("runs/scaling"))
    parser.add_argument("--optimizer", default="adamw")
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--ladder", choices=LADDERS, default="muon-1")
    options = parser.parse_args()
    if options.part == "transfer":
        transfer(options.path, options.optimizer, options.width)
    elif options.part == "ladder":
        ladder(options.path, options.ladder)
    elif options.part == "coverage":
        coverage()
    else:
        {"chinchilla": chinchilla, "regmix": regmix}[options.part](options.path)


if __name__ == "__main__":
    main()
