"""The ways to start agents on hosts. `base.py` has what each must provide."""
