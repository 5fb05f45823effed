"""Runs Python in new processes that see the same jaxq and test modules as this one."""

import os
import subprocess
import sys
from pathlib import Path

import jaxq

_TIME_LIMIT = 300  # Seconds, so that a hang fails.


def run_processes(source, argument_lists, **environment):
    """Runs `source` once for each list of arguments, all at once, and gives what each printed."""
    folders = [Path(jaxq.__file__).parents[1], Path(__file__).parent, os.getenv("PYTHONPATH", "")]
    environment = os.environ | environment | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen(
            [sys.executable, "-P", "-c", source, *map(str, args)], env=environment, **pipes
        )
        for args in argument_lists
    ]
    try:
        outputs = [process.communicate(timeout=_TIME_LIMIT) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    for process, (_, errors) in zip(processes, outputs, strict=True):
        assert process.returncode == 0, errors
    return [printed for printed, _ in outputs]
