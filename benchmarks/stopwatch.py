"""Runs a command, and writes its wall time, CPU time and peak memory to a file. Arguments: file, command.

On Linux a child's peak memory starts from its parent's, so that parent has to be this small.
"""

import os
import sys
import time

began_s = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
wall_s = time.perf_counter() - began_s
peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
with open(sys.argv[1], "w") as figures:  # noqa: PTH123
    print(wall_s, usage.ru_utime + usage.ru_stime, peak_bytes, file=figures)
sys.exit(status != 0)
