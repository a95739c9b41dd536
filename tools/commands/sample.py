"""`longstride sample`, which generates text from a checkpoint."""

import itertools
import math
from typing import Annotated

import typer

from longstride.data.base.errors import InputError
from longstride.tools.console import CheckpointArgument, JsonOption, OverridesArgument, app, print_json, printable

MAX_TOKENS = 2**17


@app.command()
def sample(
    checkpoint: CheckpointArgument,
    overrides: OverridesArgument = None,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.")] = "",
    tokens: Annotated[
        int, typer.Option(min=1, max=MAX_TOKENS, metavar="N", help="Stop after this many new tokens, or at EOS.")
    ] = 64,
    temperature: Annotated[float, typer.Option(min=0, help="The sampling temperature. 0 is greedy decoding.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same text.")] = 0,
    named: Annotated[str | None, typer.Option("--tokenizer", help="A tokenizer, if CKPT holds none.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Generate a continuation of a prompt with a checkpoint's model.

    It computes in float32 unless `model.compute_dtype` is overridden.
    """
    from longstride.trainer.checkpoint.locate import locate
    from longstride.trainer.distributed.join import joined
    from longstride.trainer.evaluation.request import sampling_config
    from longstride.trainer.evaluation.stored_tokenizer import (
        other_stops,
        prompt_ids,
        stored_tokenizer,
        trained_tokenizer,
    )
    from longstride.trainer.parallel.setup import prepare_process

    stored = locate(checkpoint)
    config = sampling_config(stored, overrides or ())
    if (named and stored_tokenizer(stored)) or (tokenizer := trained_tokenizer(stored, named)) is None:
        problem = "its own tokenizer. Leave out --tokenizer" if named else "no tokenizer. Name one with --tokenizer"
        raise InputError(f"{stored.location} holds {problem}.")
    tokenizer.bos_id = tokenizer.bos_id if tokenizer.wants_bos else None
    stops = {tokenizer.eos_id, *other_stops(stored, tokenizer)}
    if not math.isfinite(temperature) or prompt.encode(errors="replace").decode() != prompt:
        raise InputError("--temperature must be a finite number, and --prompt must be UTF-8.")
    if max(known := prompt_ids(tokenizer, prompt)) >= config.model.vocab_size:
        raise InputError(f"The prompt has token {max(known):,}, but the model has only {config.model.vocab_size:,}.")
    prepare_process(config)
    with joined(config) as peers:
        from longstride.trainer.evaluation.checkpoint import open_mesh, restore_weights
        from longstride.trainer.evaluation.generation import generate, open_decoder

        mesh = open_mesh(stored, config, peers)
        decoder = open_decoder(config.model, mesh, restore_weights(stored, config, mesh, peers), len(known) + tokens)
        drawn = itertools.islice(generate(decoder, known, temperature, seed), tokens)
        new = list(itertools.takewhile(lambda token: token not in stops, drawn))
    # Decoded alone, the first new token could lose the space before it.
    completion = tokenizer.decode(known + new).removeprefix(tokenizer.decode(known))
    if peers.is_leader and as_json:
        print_json({"text": prompt + completion, "completion": completion, "prompt_ids": known, "ids": new})
    elif peers.is_leader:
        print("\t".join(map(printable, (prompt + completion).split("\t"))))
