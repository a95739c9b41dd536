"""The back ends, which are the ways to start agents on hosts. `base.py` says what each must provide."""
