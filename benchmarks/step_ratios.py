"""What experts and the per-source loss cost in a CPU step, from interleaved steps in one process.

python benchmarks/step_ratios.py [--rounds N] [--rows N] [--only experts|sources]

The comparison with transformers needs `make parity`'s environment, and is left out without it.
"""

import argparse
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np

from longstride.data.api import Loader, build_recipe, open_catalog, write_corpus
from longstride.tools.console import print_table
from longstride.trainer.config import Config
from longstride.trainer.config.loader import load_config, with_overrides
from longstride.trainer.parallel import allocator
from longstride.trainer.parallel.setup import prepare_process

MIXTURE = ["model.experts={count: 64, active: 4, mlp_dim: 192}"]
SETTLING_STEPS = 4
Step = Callable[[], object]


def batches(config: Config):
    """The recipe, and its loader."""
    catalog = open_catalog(config.data, config.model.vocab_size)
    recipe = build_recipe(config.data, catalog, seed=0, batch_size=config.train.batch_size)
    return recipe, Loader(recipe, catalog, config.data, vocab_size=config.model.vocab_size)


def ours(config: Config, by_source: bool = True) -> Step:
    """Without `by_source` the rows' sums are not among the results, so the compiler leaves them out."""
    import jax

    from longstride.trainer.engine.training_spec import compiler_options, training_spec
    from longstride.trainer.metrics import breakdown
    from longstride.trainer.parallel.mesh import build_mesh
    from longstride.trainer.state import init_state
    from longstride.trainer.step import place_requests, step_function

    mesh, (recipe, loader) = build_mesh(config.mesh), batches(config)
    state, requests, whole = init_state(config, mesh), place_requests(mesh, 0), step_function(config, mesh)

    def program(*arguments):
        state, metrics, _ = whole(*arguments)
        return state, metrics if by_source else metrics._replace(row_losses=None, row_targets=None)

    placed = jax.tree.map(lambda array: array.sharding, state)
    compiled = jax.jit(
        program,
        donate_argnums=0,
        out_shardings=(placed, None),
        compiler_options=compiler_options(training_spec(config, mesh)),
    )

    def step() -> None:
        nonlocal state
        number, batch, _ = next(loader)
        state, metrics = compiled(state, batch, np.float32(3e-4), requests)
        metrics = jax.device_get(metrics)
        if by_source:
            sources = recipe.phase_at(number).sources(number)
            breakdown.by_source(sources, metrics.row_losses.tolist(), metrics.row_targets.tolist())

    return step


def transformers_mixture(config: Config) -> Step:
    import torch
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    m, (_, loader) = config.model, batches(config)
    shape = {"vocab_size": m.vocab_size, "hidden_size": m.dim, "num_hidden_layers": m.layers, "head_dim": m.head_dim}
    shape |= {"num_attention_heads": m.heads, "num_key_value_heads": m.kv_heads, "norm_topk_prob": True}
    shape |= {"num_experts": m.experts.count, "num_experts_per_tok": m.experts.active}
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**shape, moe_intermediate_size=m.experts.mlp_dim, use_cache=False))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)

    def step() -> None:
        tokens = torch.tensor(next(loader).batch.tokens, dtype=torch.long)
        model(tokens, labels=tokens, output_router_logits=True).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def ratios(base: Step, others: dict[str, Step], rounds: int, settling: int) -> list[list[str]]:
    steps, seconds = {"": base} | others, {name: [] for name in ("", *others)}
    for turn in range(settling + rounds):
        for name in list(steps)[:: 1 if turn % 2 else -1]:
            started = time.perf_counter()
            steps[name]()
            seconds[name].append(time.perf_counter() - started)
    rows = []
    for name in others:
        low, median, high = statistics.quantiles(np.divide(seconds[name], seconds[""])[settling:])
        rows.append(
            [name, f"{statistics.median(seconds[name][settling:]):.3f}", f"{median:.3f}", f"{low:.3f} to {high:.3f}"]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--rows", type=int, default=16, help="of the mixtures' batches")
    parser.add_argument("--only", choices=("experts", "sources"))
    options, config = parser.parse_args(), load_config("ref-small")
    rounds = options.rounds
    # Steps of several sizes take turns here. A trimmed heap would add page faults that a real run does not have.
    allocator._SMALL_PROCESS = 2**62
    prepare_process(config)
    rows = []
    if options.only != "experts":
        rows += ratios(ours(config, by_source=False), {"Per-source loss, over none": ours(config)}, 6 * rounds, 5)
    with tempfile.TemporaryDirectory() as folder:
        # Random ids load a new router evenly. Text in bytes has so few kinds of token that a few experts get them all.
        write_corpus(folder, np.random.default_rng(0).integers(config.model.vocab_size, size=(500, 1000)))
        loads = {"even": [f"data.sources={{ids: {{path: {folder}}}}}"], "uneven": []}
        for load, data in loads.items() if options.only != "sources" else ():
            mixture = with_overrides(config, [*MIXTURE, *data, f"train.batch_size={options.rows}"])
            others = {f"64 experts over dense, {load} load": ours(mixture)}
            if importlib.util.find_spec("transformers"):
                others[f"transformers' over our dense, {load} load"] = transformers_mixture(mixture)
            rows += ratios(ours(with_overrides(mixture, ["model.experts=null"])), others, rounds, SETTLING_STEPS)
    print_table(("Step", "Seconds", "Ratio", "Quartiles"), rows)


if __name__ == "__main__":
    main()
