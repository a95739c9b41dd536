"""With this folder on PYTHONPATH, each rank that an agent starts runs the module $TEST_WORKER instead."""

import os
import sys

if "LONGSTRIDE_PULSE_FILE" in os.environ and "longstride.tools" in sys.orig_argv:
    arguments = sys.orig_argv[sys.orig_argv.index("longstride.tools") + 1 :]
    os.execv(sys.executable, [sys.executable, "-P", "-m", os.environ["TEST_WORKER"], *arguments])
