"""One module for each command or group. Each has `register(commands)` and imports JAX only when it runs."""
