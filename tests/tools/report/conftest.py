from support.evaluated import evaluated_run  # noqa: F401
