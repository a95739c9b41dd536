"""Runs one traced function on several chunks of rows, so that each chunk's collectives run beside another's matmuls.

The function is cut into stages that are by turns collectives and matmuls. Left alone, XLA's scheduler mixes the chunks'
matmuls and then waits for all their collectives together. So a barrier ties the end of one chunk's matmuls to the start
of the next one's, and the collectives have nowhere to go but between two barriers, beside the other chunk's matmuls.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import count, product
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from longstride.trainer.kernels.expert_tiles import GROUPED_CALLS, multiplications

T = TypeVar("T")
OnResult = Callable[[int, int, Array], Array]
"""Given a chunk's number and a result's as soon as that is made, returns the value that the function goes on with."""
_BY_MATMULS = 0.75
"""The share of a layer's time that matmuls are assumed to fill. Other kernels and waits are the rest."""
_COLLECTIVES = ("all_gather", "reduce_scatter", "all_to_all")


class _Step(NamedTuple):
    """An equation, or with none, the passing of values into or out of an inlined one."""

    inputs: Sequence[Any]
    outputs: Sequence[Any]
    equation: JaxprEqn | None = None

    @property
    def is_collective(self) -> bool:
        return self.equation is not None and self.equation.primitive.name in _COLLECTIVES


class _Turn(NamedTuple):
    """One chunk's matmuls, with the next chunk's last collectives `beside` them, and then its own collectives."""

    chunk: int
    matmuls: list[_Step]
    collectives: list[_Step]
    passed_on: list[Any]
    """What its later matmuls and collectives need of this turn."""
    beside: list[_Step]


def interleave(
    traced: ClosedJaxpr,
    chunks: Sequence[Sequence[Any]],
    on_result: OnResult | None = None,
    arriving: T | None = None,
    share: float = 0.0,
) -> tuple[list[list[Array]], T | None]:
    """`chunks` holds each one's flat arguments. Returns their flat results, and `arriving`.

    `arriving` is the result of a collective in flight, which a barrier waits for after `share` of the matmuls. Only
    matmuls that lead to the first result count, since XLA leaves the others for last.
    """
    jaxpr = traced.jaxpr
    values = [dict(zip((*jaxpr.constvars, *jaxpr.invars), (*traced.consts, *given), strict=True)) for given in chunks]

    stages, keys = _stages(jaxpr), count()
    steps = [step for stage in stages for step in stage]
    on_the_way = _needed(steps, jaxpr.outvars[0])
    work = {id(step): _work(step.equation) for step in steps if on_the_way.intersection(step.outputs)}
    due = _BY_MATMULS * len(chunks) * min(share * sum(_work(step.equation) for step in steps), sum(work.values()))

    def tie(arrays: Any, needed: bool) -> Any:
        """Once it is due, `arriving` goes through this barrier too."""
        nonlocal arriving, share
        if share and due <= 0:
            (arrays, arriving), share = lax.optimization_barrier((arrays, arriving)), 0
            return arrays
        return lax.optimization_barrier(arrays) if needed else arrays

    def run(chunk: int, steps: Sequence[_Step]) -> None:
        nonlocal due
        for step in steps:
            if len(chunks) == 1 and work.get(id(step)):  # On an operand, since a result may be fused into a sum.
                values[0][step.inputs[0]] = tie(values[0][step.inputs[0]], needed=False)
            due -= work.get(id(step), 0)
            # XLA would merge collectives, and the first matmul would then wait for the second one's operand too.
            with set_xla_metadata(combiner_key=str(next(keys))) if step.is_collective else nullcontext():
                values[chunk].update(zip(step.outputs, _evaluate(jaxpr, step, values[chunk]), strict=True))
            for number, result in enumerate(jaxpr.outvars if on_result else ()):
                if on_result and any(result is made for made in step.outputs):
                    values[chunk][result] = on_result(chunk, number, values[chunk][result])

    for chunk, (number, result) in product(range(len(chunks)), enumerate(jaxpr.outvars)):
        if on_result and isinstance(result, Literal):
            on_result(chunk, number, jnp.asarray(result.val))
    for turn in _turns(stages, len(chunks), on_the_way):
        own, other = values[turn.chunk], values[(turn.chunk + 1) % len(chunks)]
        run(turn.chunk, turn.matmuls)
        if other is not own:
            # The first argument is a loop's carry. XLA fails to double-buffer a loop that takes that into a barrier.
            made = [v for v in turn.passed_on if v in own and own[v] is not chunks[turn.chunk][0]]
            got = [v for step in turn.beside if step.is_collective for v in step.outputs]
            tied = tie(([own[v] for v in made], [other[v] for v in got]), needed=True)
            own.update(zip(made, tied[0], strict=True))
            other.update(zip(got, tied[1], strict=True))
        run(turn.chunk, turn.collectives)
    return [[_value(result, each) for result in jaxpr.outvars] for each in values], arriving


def _turns(stages: list[list[_Step]], chunks: int, on_the_way: set[Any]) -> list[_Turn]:
    turns: list[_Turn] = []
    for number in range(0, len(stages), 2):
        matmuls, collectives, *later = stages[number:]
        # A weight's gradient leads to no further matmul or collective, so XLA may use it to fill any gap.
        needed: set[Any] = set()
        for step in reversed([each for stage in (collectives, *later) for each in stage]):
            if step.is_collective or _has_matmul(step.equation) or needed.intersection(step.outputs):
                needed.update(v for v in step.inputs if not isinstance(v, Literal))
        passed_on = [v for step in matmuls if _has_matmul(step.equation) for v in step.outputs if v in needed]
        passed_on += [v for step in collectives if step.is_collective for v in step.inputs if v not in passed_on]
        if not collectives and not later:  # The last matmuls too must run beside the next chunk's collective.
            made = (v for step in matmuls if _has_matmul(step.equation) for v in step.outputs)
            passed_on = [v for v in made if v in on_the_way][-1:]
        for chunk in range(chunks):
            beside = turns[1 - chunks].collectives if len(turns) >= max(chunks - 1, 1) else []
            turns.append(_Turn(chunk, matmuls, collectives, passed_on, beside))
    return turns


def _stages(jaxpr: Jaxpr) -> list[list[_Step]]:
    """Matmuls, collectives, matmuls and so on. What prepares a matmul goes with it, behind the barrier."""
    given = [*jaxpr.constvars, *jaxpr.invars]
    stages = [[_Step(given, given)]]
    for step in _late(list(_steps(jaxpr))):
        if step.is_collective if len(stages) % 2 else _has_matmul(step.equation):
            stages.append([])
            while len(stages) % 2 and not stages[-2][-1].is_collective:
                stages[-1].insert(0, stages[-2].pop())
        stages[-1].append(step)
    return [*stages, []] if len(stages) % 2 else stages


def _late(steps: list[_Step]) -> list[_Step]:
    """Moves each gather, and all else that is cheap, down to the first matmul or scatter that needs it. Gathers go
    first, so that nothing cheap is left behind with the matmuls before them."""
    due: dict[Any, float] = {}
    order = []
    for position, step in reversed(list(enumerate(steps))):
        is_scatter = step.equation is not None and step.equation.primitive.name == "reduce_scatter"
        stays = is_scatter or _has_matmul(step.equation)
        when: float = position if stays else min((due.get(v, len(steps)) for v in step.outputs), default=position)
        when -= 0.5 * (step.is_collective and not stays)
        due |= {v: min(when, due.get(v, when)) for v in step.inputs if not isinstance(v, Literal)}
        order.append((when, position))
    return [steps[position] for _, position in sorted(order)]


def _steps(jaxpr: Jaxpr) -> Iterator[_Step]:
    """A rematerialized backward pass is one equation, whose inside is needed."""
    for equation in jaxpr.eqns:
        if equation.params.get("differentiated") and not equation.params["prevent_cse"]:
            (inner,) = jaxprs_in_params(equation.params)
            yield _Step(equation.invars, inner.invars)
            yield from _steps(inner)
            yield _Step(inner.outvars, equation.outvars)
        else:
            yield _Step(equation.invars, equation.outvars, equation)


def _needed(steps: list[_Step], result: Any) -> set[Any]:
    """The values from which this result is made."""
    needed = {result}
    for step in reversed(steps):
        if step.equation is None:
            inputs = [v for v, passed_as in zip(step.inputs, step.outputs, strict=True) if passed_as in needed]
        else:
            inputs = list(step.inputs) if needed.intersection(step.outputs) else []
        needed.update(v for v in inputs if not isinstance(v, Literal))
    return needed


def _work(equation: JaxprEqn | None) -> float:
    """Counts the multiplications in an equation's matmuls."""
    if equation is None:
        return 0.0
    if equation.primitive.name == "dot_general":
        left: Any = equation.invars[0].aval
        depth = math.prod(left.shape[axis] for axis in equation.params["dimension_numbers"][0][0])
        return float(depth * math.prod(equation.outvars[0].aval.shape))  # type: ignore[attr-defined]
    if (name := equation.params.get("name")) in GROUPED_CALLS:
        *operands, result = (each.aval.shape for each in (*equation.invars, *equation.outvars))  # type: ignore[attr-defined]
        return float(multiplications(name, operands, result))
    return sum(_work(each) for jaxpr in jaxprs_in_params(equation.params) for each in jaxpr.eqns)


def _has_matmul(equation: JaxprEqn | None) -> bool:
    if equation is None:
        return False
    inner = (each for jaxpr in jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return (
        equation.primitive.name.startswith("dot_")
        or equation.params.get("name") in GROUPED_CALLS
        or any(map(_has_matmul, inner))
    )


def _evaluate(jaxpr: Jaxpr, step: _Step, values: dict[Any, Any]) -> Sequence[Any]:
    if step.equation is None:
        return [_value(each, values) for each in step.inputs]
    inputs = list(dict.fromkeys(each for each in step.inputs if not isinstance(each, Literal)))
    alone = jaxpr.replace(constvars=[], invars=inputs, outvars=step.outputs, eqns=[step.equation])
    return jax.core.eval_jaxpr(alone, [], *(values[each] for each in inputs))


def _value(variable: Any, values: dict[Any, Any]) -> Any:
    return variable.val if isinstance(variable, Literal) else values[variable]
