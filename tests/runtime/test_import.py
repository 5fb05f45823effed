"""What `import jaxq` needs, and what it leaves alone."""

import os
import subprocess
import sys
from pathlib import Path

import jaxq


def run_python(source):
    """In a new process that sees the same jaxq as this one, and no GPU."""
    prelude = f"import sys; sys.path.insert(0, {str(Path(jaxq.__file__).parents[1])!r})\n"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-P", "-c", prelude + source]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


MULTIPLY = """
import numpy as np
qw = jaxq.from_codes(np.ones((64, 16), np.int8), np.ones(16, np.float32), "int4")
print(float((np.ones(64, np.float32) @ qw)[0]))
"""


def test_loads_no_flax_and_starts_no_back_end():
    result = run_python(f"""
import jax, jaxq
assert "flax" not in sys.modules
jax.config.update("jax_num_cpu_devices", 2)  # Refused once a back end has started.
{MULTIPLY}
assert "flax" not in sys.modules
""")
    assert result.stdout == "64.0\n", result.stderr
    assert "falls back" not in result.stderr


def test_works_without_its_compiled_modules():
    result = run_python(f"""
sys.modules["jaxq._cpu"] = sys.modules["jaxq._cuda"] = None
import jaxq
{MULTIPLY}
""")
    assert result.stdout == "64.0\n", result.stderr
    assert result.stderr.count("compiled module is missing") == 1


def test_sub1_is_read_but_not_packed_without_the_compiled_modules():
    result = run_python("""
sys.modules["jaxq._cpu"] = sys.modules["jaxq._cuda"] = None
import jaxq.io, numpy as np
qw = jaxq.io.from_qmoe(np.int16([7427, 85]), [0, 2], [-1.0, 3.0], 40)
print(float(jaxq.dequantize(qw).sum()))
jaxq.quantize(np.ones((4, 4), np.float32), "sub1")
""")
    assert result.stdout == "5.0\n", result.stderr
    assert "packing sub1 needs jaxq's compiled module" in result.stderr
