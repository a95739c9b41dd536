"""Reads what the trackers have written."""

import json
import struct


def wandb_records(path):
    """The file is a LevelDB log: blocks of 32 KiB, in which each piece of a record has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = path.read_bytes(), 7, b""
    while (at := at if -at % 32768 >= 7 else at + -at % 32768) + 7 <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, at)
        pieces, at = pieces + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4) and at <= len(content):
            yield Record.FromString(pieces)
            pieces = b""


def wandb_starts(run):
    """The records of each start's offline file, in order."""
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns)
    return [list(wandb_records(file)) for file in files]


def wandb_curve(run, name):
    """The newest value at each step."""
    records = [record for start in wandb_starts(run) for record in start]
    rows = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in r.history.item} for r in records]
    return {row[name.partition("/")[0] + "/step"]: row[name] for row in rows if name in row}


def mlflow_curve(store, name):
    [file] = store.glob(f"*/*/metrics/{name}")
    return {int(step): float(value) for _, value, step in map(str.split, file.read_text().splitlines())}


def tensorboard_curve(run, name):
    """As TensorBoard reads it: the start of a session drops all from its step on."""
    from tensorboardX.proto.event_pb2 import Event

    points = []
    for file in sorted(run.glob("tensorboard/events.*")):
        content, at = file.read_bytes(), 0
        while at < len(content):
            [size] = struct.unpack_from("<Q", content, at)
            event, at = Event.FromString(content[at + 12 : at + 12 + size]), at + 16 + size
            if event.HasField("session_log"):
                points = [point for point in points if point[0] < event.step]
            points += [(event.step, value.simple_value) for value in event.summary.value if value.tag == name]
    assert len(dict(points)) == len(points), points
    return dict(points)
