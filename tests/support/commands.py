"""Call the real `npuflow` command."""

import subprocess
import sys
from pathlib import Path

NPUFLOW = str(Path(sys.executable).with_name("npuflow"))


def npuflow(*args, timeout=200, **options):
    return subprocess.run(
        [NPUFLOW, *map(str, args)], capture_output=True, text=True, timeout=timeout, **options
    )
