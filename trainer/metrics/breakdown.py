"""The fields of a line of metrics.jsonl that break a step down by source and by layer."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from longstride.trainer.metrics.events import Record


def by_source(sources: Sequence[str], losses: Sequence[float], targets: Sequence[int]) -> Record:
    """Sums the rows' losses and targets by source. A source with no target in the step is left out."""
    scored = [row for row, count in enumerate(targets) if count]
    sums: defaultdict[str, float] = defaultdict(float)
    counts: Counter[str] = Counter()
    for row in scored:
        sums[sources[row]] += losses[row]
        counts[sources[row]] += targets[row]
    # Rows are ranked by what they add to the step's loss, so that a row with one unlucky target does not win.
    mean = sum(sums.values()) / max(counts.total(), 1)
    worst = max(scored, key=lambda row: losses[row] - mean * targets[row], default=None)
    return {
        "source_loss": {name: sums[name] / counts[name] for name in sorted(counts)},
        "source_targets": dict(sorted(counts.items())),
        "worst_row": worst,
        "worst_row_loss": None if worst is None else losses[worst] / targets[worst],
    }


def by_layer(norms: Mapping[str, Mapping[str, Any]]) -> Record:
    """Turns the layers' norms, if this step measured any, from NumPy arrays into lists."""
    lists = {kind: {name: array.tolist() for name, array in arrays.items()} for kind, arrays in norms.items()}
    return {"layer_norms": lists} if lists else {}
