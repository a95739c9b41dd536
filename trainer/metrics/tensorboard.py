"""Writes the metrics as scalars for TensorBoard, in `RUN/tensorboard`."""

import time

from longstride.data.base import durable
from longstride.trainer.metrics.follower import Follower, Point, Sent
from longstride.trainer.metrics.sinks import SinkContext, TrackerStatus


class TensorBoard(Follower):
    name = "tensorboard"
    poll_seconds, close_seconds = 10.0, 30.0

    def __init__(self, context: SinkContext) -> None:
        self._folder, self._sent_file = context.run_dir / "tensorboard", context.run_dir / "tensorboard.json"
        super().__init__(context)
        self.wait_seconds = self.close_seconds  # `log.tracker_wait` is for servers.

    def connect(self) -> Sent:
        self._folder.mkdir(exist_ok=True)
        return Sent.read(self._sent_file) if any(self._folder.glob("events.*")) else Sent()

    def go_on_after(self, step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self._writer = EventsWriter(str(self._folder / "events"), f".{time.time_ns()}")
        # Makes TensorBoard forget what an earlier start logged from this step on.
        self._writer.write_event(Event(wall_time=time.time(), step=step + 1, session_log={"status": SessionLog.START}))

    def send(self, points: list[Point], sent: Sent) -> None:
        from tensorboardX.proto.event_pb2 import Event

        for record, values in points:
            shown = [(tag, value) for tag, value in values.items() if tag not in ("train/step", "eval/step")]
            summary = {"value": [{"tag": tag, "simple_value": value} for tag, value in shown]}
            when = record.get("time") or time.time()
            self._writer.write_event(Event(wall_time=when, step=record["step"], summary=summary))
        self._writer.flush()
        durable.write_bytes(self._sent_file, sent.encode().encode())

    def disconnect(self, ending: TrackerStatus, sent: Sent) -> None:
        self.send([], sent)
        self._writer.close()
