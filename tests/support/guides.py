"""Follows a page of the docs as a reader would, in the current folder."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from support.commands import Result, call

DOCS = Path(__file__).parents[2] / "docs"
_PRELUDE = (
    f'set -e; python() {{ {shlex.quote(sys.executable)} "$@"; }}; longstride() {{ python -m longstride.tools "$@"; }}\n'
)


def follow(page, run_elsewhere=None):
    """Write each YAML or Python block to the file that it names, run each shell block, and return all the output.

    A command must exit 0 unless its comment says `exits N`. `longstride` runs in this process, or in `run_elsewhere`.
    """
    output = ""
    for language, block in re.findall(
        r"^```(yaml|python|sh)\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE
    ):
        if language != "sh":
            if named := re.match(r"# (\S+\.(yaml|py))\s", block):
                Path(named[1]).write_text(block)
            continue
        for command in re.findall(r"^(?:[^'\n]|'[^']*')+", block, re.MULTILINE):
            words = shlex.split(command, comments=True)
            if words[0] == "longstride" and not run_elsewhere:
                result = call(*words[1:])
            else:
                done = (run_elsewhere or _run_here)("bash", "-c", _PRELUDE + command)
                result = Result(done.returncode, done.stdout, done.stderr)
            result.expect(int(code[1]) if (code := re.search(r"# exits (\d+)", command)) else 0)
            output += f"$ {command}\n{result.err}{result.out}"
    print(output)
    return output


def _run_here(*command):
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=300)
