"""Starts the processes of a job and keeps it alive. Start reading at `supervisor.py`, `attempt.py` and `agent.py`."""
