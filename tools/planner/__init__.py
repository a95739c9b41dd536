"""The planner, which works out what a run will need and cost. Start reading at `plan.py`."""
