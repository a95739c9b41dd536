"""What the trainers here share. Each is run as `PYTHON trainer.py FOLDER`, in its own environment.

It finds a resolved Longstride config in FOLDER/job.json, and appends a line to FOLDER/metrics.jsonl as each step ends.
"""

import json
import sys
import time
from pathlib import Path

FOLDER = Path(sys.argv[1])
_config = json.loads((FOLDER / "job.json").read_text())
MODEL, OPTIMIZER = _config["model"], _config["optimizer"]
SEQ_LEN, BATCH_SIZE = _config["data"]["seq_len"], _config["train"]["batch_size"]
MICROBATCHES, STEPS = _config["train"]["microbatches"], int(_config["train"]["length"].split()[0])


def step_done(loss: float) -> None:
    with open(FOLDER / "metrics.jsonl", "a") as file:
        print(json.dumps({"loss": loss, "time": time.time()}), file=file)
