"""Records where each input of a plan came from: a measurement, the config, or a default."""

from dataclasses import dataclass, field
from typing import Literal, TypeVar

Unit = Literal["", "count", "tokens", "bytes", "bytes/s", "seconds", "flop/s", "share", "dollars"]
T = TypeVar("T", bound=float | str | None)


@dataclass(frozen=True)
class Input:
    name: str
    value: float | str | None
    unit: Unit
    basis: Literal["measured", "assumed"]
    origin: str


@dataclass
class Inputs:
    """Collects the inputs as they are chosen, and warnings about measurements that could not be used."""

    chosen: list[Input] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def choose(
        self,
        name: str,
        unit: Unit,
        *,
        default: tuple[T, str],
        stated: tuple[T | None, str] = (None, ""),
        measured: tuple[T, str] | None = None,
    ) -> T:
        """A measurement wins over the config, which wins over the default. Each comes with its origin or its key."""
        value, key = stated
        if measured is not None:
            origin = measured[1] if value is None else f"{measured[1]}, in place of {key}"
            return self.measured(name, unit, measured[0], origin)
        if value is not None:
            return self.assumed(name, unit, value, key)
        return self.assumed(name, unit, default[0], default[1] + (f"; set {key}" if key else ""))

    def measured(self, name: str, unit: Unit, value: T, origin: str) -> T:
        self.chosen.append(Input(name, value, unit, "measured", origin))
        return value

    def assumed(self, name: str, unit: Unit, value: T, origin: str) -> T:
        self.chosen.append(Input(name, value, unit, "assumed", origin))
        return value
