"""The checks of the model and its loss. Each takes the first rows of the run's first batch."""

import logging
import math

import numpy as np

from longstride.data.batch import Batch
from longstride.data.packing import Packing, Windows, pack
from longstride.tools.checks.subject import ROWS, Subject
from longstride.tools.checks.verdict import Verdict
from longstride.trainer.evaluation.split import padded_after

log = logging.getLogger(__name__)

SMALL_LENGTH = 128
FITTED_SHARE = 0.1
_WARMUP_STEPS = 10
_LOG_EVERY = 100
_DECODED_LENGTH = 16
# Another shape may mean another kernel, which rounds differently. For one shape, the bits must be equal.
_ROUNDING = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 3e-2}


def check_future(subject: Subject, batch: Batch) -> Verdict:
    """Change a row from some position on: no loss before that position, or in the other row, may move."""
    if not np.array_equal(batch.labels[:, :-1], batch.tokens[:, 1:]):
        return Verdict(False, "the labels are not the tokens that follow")
    before, length = subject.losses(batch), batch.tokens.shape[1]
    if not np.isfinite(before).all():
        return Verdict(False, "the loss is not finite before any training")
    cuts = sorted({1, length // 3, length // 2, length // 2 + 1, length - 1})
    for number, cut in enumerate(cuts):
        row, changed = number % ROWS, np.zeros(before.shape, bool)
        changed[row, cut:] = True
        moved = subject.losses(_with_other_tokens(subject, batch, changed)) != before
        if (moved & ~changed).any():
            return Verdict(False, f"changing row {row} from position {cut} on moved {_first(moved & ~changed)}")
        if not moved.any():
            return Verdict(
                False, f"changing row {row} from position {cut} on moved no loss: the model ignores its input"
            )
    return Verdict(True, f"changing all from each of {len(cuts)} positions on moved no earlier loss")


def check_documents(subject: Subject, batch: Batch) -> Verdict:
    """Pack each row as three documents and change one: no scored loss of the others may move."""
    packing = Packing.of(subject.config.data)
    if not packing.mask_attention:
        return Verdict(None, f"with {packing} packing, attention is meant to cross documents")
    tokens, length = np.hstack([batch.tokens, batch.labels[:, -1:]]), batch.tokens.shape[1]
    starts = np.zeros(tokens.shape, bool)
    starts[0, [length // 3, length // 2]] = starts[1, [1, length - 1]] = True
    documents, packed = starts[:, :-1].cumsum(axis=1), pack(Windows(tokens, starts), packing)
    before = subject.losses(packed)
    for document in (0, 1):
        changed = documents == document
        leaked = (subject.losses(_with_other_tokens(subject, packed, changed)) != before) & ~changed
        if leaked.any():
            return Verdict(False, f"changing document {document + 1} of 3 moved {_first(leaked)}, in another document")
    return Verdict(True, "changing one document of a row moved no loss in the others")


def check_padding(subject: Subject, batch: Batch) -> Verdict:
    """Add padding to a batch and change what it holds, in evaluation's loss and in the training step."""
    small = _first_positions(batch, SMALL_LENGTH)
    valid = small.tokens.shape[1] // 2
    bare, long, short = _first_positions(batch, valid), padded_after(batch, valid), padded_after(small, valid)
    expected, rounding = subject.losses(bare), _ROUNDING[subject.config.model.compute_dtype]

    with_padding = subject.losses(long)[:, :valid]
    if (moved := subject.losses(_with_other_padding(subject, long, valid))[:, :valid] != with_padding).any():
        return Verdict(False, f"changing the padding moved {_first(moved)}")
    if not (shift := np.abs(with_padding - expected).mean()) <= rounding:
        return Verdict(False, f"adding padding moved the valid tokens' losses by {shift:.2g} on average")

    step, other = subject.step(short, lr=0), subject.step(_with_other_padding(subject, short, valid), lr=0)
    mean = (expected * bare.loss_mask).sum() / max(bare.loss_mask.sum(), 1)
    fp8 = subject.config.model.fp8
    if not abs(step.loss - mean) <= (_ROUNDING["bfloat16"] if fp8 else rounding):
        return Verdict(False, f"a padded step has the loss {step.loss:.4f}, but its valid tokens have {mean:.4f}")
    # In fp8 the padding affects each tensor's scale, and so which values underflow.
    if not abs(step.loss - other.loss) <= (_ROUNDING["float32"] if fp8 else 0):
        return Verdict(False, f"changing the padding moved a step's loss from {step.loss:.7f} to {other.loss:.7f}")
    if not (step.skipped or other.skipped or math.isclose(step.grad_norm, other.grad_norm, rel_tol=0.01 * fp8)):
        return Verdict(
            False, f"changing the padding moved the gradient's norm from {step.grad_norm} to {other.grad_norm}"
        )
    return Verdict(True, f"changing the padding moved nothing; adding it moved the losses by {shift:.1g} on average")


def check_decoding(subject: Subject, batch: Batch) -> Verdict:
    """Read a text a token at a time, as `sample` does: the logits must be those of a full pass."""
    whole, decoded = subject.logits_both_ways(batch.tokens[0, :_DECODED_LENGTH])
    # The median, since rounding may send a single token to another expert.
    error = np.median(np.abs(decoded - whole).max(axis=1)) / whole.std()
    if not error <= _ROUNDING["float32"]:
        return Verdict(
            False,
            f"decoded logits are off by {error:.2g} of their spread. A part in which a token's result depends on "
            "earlier tokens, other than through block.attend, must say so: mixes_tokens = True",
        )
    return Verdict(
        True, f"{len(whole)} tokens read one at a time gave a full pass's logits, to {error:.1g} of their spread"
    )


def check_fit(subject: Subject, batch: Batch, most_steps: int) -> Verdict:
    """Overfit one small batch at the config's peak learning rate, until its loss has fallen to a tenth."""
    small, rate = _first_positions(batch, SMALL_LENGTH), subject.config.optimizer.lr
    first = loss = float(subject.step(small, lr=0).loss)
    for step in range(1, most_steps + 1):
        loss = float(subject.step(small, rate * min(step / _WARMUP_STEPS, 1)).loss)
        if not math.isfinite(loss):
            return Verdict(False, f"the loss was {loss} at step {step}. Is optimizer.lr ({rate:g}) too high?")
        if loss < FITTED_SHARE * first:
            return Verdict(
                True, f"the loss of {small.tokens.size} tokens fell from {first:.3f} to {loss:.3f} in {step} steps"
            )
        if step % _LOG_EVERY == 0:
            log.info(f"fit: loss {loss:.3f} after {step} steps")
    return Verdict(
        False,
        f"the loss of {small.tokens.size} tokens went from {first:.3f} to {loss:.3f} in {most_steps} steps, not below "
        f"{FITTED_SHARE * first:.3f}. Look at optimizer.lr ({rate:g}), or if it was still falling, raise --fit-steps",
    )


def _first_positions(batch: Batch, length: int) -> Batch:
    return Batch(*(array[:, :length] for array in batch))


def _with_other_tokens(subject: Subject, batch: Batch, where: np.ndarray) -> Batch:
    return batch._replace(tokens=(batch.tokens + where) % subject.config.model.vocab_size)


def _with_other_padding(subject: Subject, batch: Batch, valid: int) -> Batch:
    tokens, labels = batch.tokens.copy(), batch.labels.copy()
    noise = np.random.default_rng(0).integers(subject.config.model.vocab_size, size=(2, *tokens[:, valid:].shape))
    tokens[:, valid:], labels[:, valid:] = noise
    return batch._replace(tokens=tokens, labels=labels)


def _first(moved: np.ndarray) -> str:
    row, position = np.argwhere(moved)[0]
    return f"the loss at position {position} of row {row}"
