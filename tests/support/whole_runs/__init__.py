"""Seeded histories of whole runs, played in this process. Start reading at `history.py`."""
