"""Running under Slurm. Start reading at `backend.py`."""
