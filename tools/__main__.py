"""`python -m longstride.tools` is the `longstride` command."""

from longstride.tools.cli import main

main()
