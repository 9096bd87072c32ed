"""`python -m tests.support.emulated_gpu CAPABILITY:MiB[,...] COMMAND...` runs a command on emulated cards."""

import os
import subprocess
import sys

from tests.support.emulated_gpu import machine

if len(sys.argv) < 3:
    sys.exit(__doc__)
try:
    with machine(sys.argv[1]) as variables:
        sys.exit(subprocess.call(sys.argv[2:], env=os.environ | variables))
except (ValueError, RuntimeError, OSError) as error:
    sys.exit(str(error))
