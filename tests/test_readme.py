import pathlib
import re

import numpy as np

README = pathlib.Path(__file__).parents[1] / "README.md"


def test_the_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec(example, names)
    expected = np.asarray(names["model"](names["x"]))
    assert np.linalg.norm(np.asarray(names["y"]) - expected) < 0.15 * np.linalg.norm(expected)
