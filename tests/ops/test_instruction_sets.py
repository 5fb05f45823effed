"""A process chooses its instruction set once, so the CPU kernels' tests run again in others."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from cpu_cases import active_isa
from jaxq._src.runtime import native

AVAILABLE = native.module("cpu").available_isas()
DOTS = ["matmul/test_cpu_dots.py"]
# The float kernels differ only by the width of their vectors.
FLOATS = [
    "matmul/test_cpu_kernels.py",
    "fused/test_fused_on_cpu.py",
    "cached/test_cached_on_cpu.py",
]
WIDTHS = ["baseline", "avx2", "avx512"]


def run_python(isa, *arguments):
    env = os.environ | {"JAXQ_CPU_ISA": isa, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-P", *arguments]  # -P: import the same jaxq as an install would.
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("isa", AVAILABLE)
def test_other_instruction_sets(isa):
    if isa == active_isa():
        pytest.skip("this process runs it")
    narrower = [width for width in WIDTHS if width in AVAILABLE][:-1]
    files = [str(Path(__file__).parent / name) for name in DOTS + FLOATS * (isa in narrower)]
    chosen = "bfloat16 or plan" if isa == "avx512_bf16" else "not (codec or explain or plain_jax)"
    child = run_python(isa, "-m", "pytest", "-q", *files, "-k", chosen)
    assert child.returncode == 0, child.stdout + child.stderr


def test_an_unknown_instruction_set_is_refused():
    child = run_python("sse9", "-c", "import jaxq._cpu as cpu; cpu.plan_cpu(1)")
    assert "ValueError: JAXQ_CPU_ISA must be one of baseline, " in child.stderr
