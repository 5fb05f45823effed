import pytest

import oracle
from jaxq._src.calibrate import fitting


@pytest.fixture
def hessians(monkeypatch):
    """Those of the matrices that have been solved, by name."""
    seen, solve = {}, fitting.Fitter._solve

    def record(self, matrix, *args):
        seen[matrix.name] = oracle.float64(matrix.moments.hessian)
        solve(self, matrix, *args)

    monkeypatch.setattr(fitting.Fitter, "_solve", record)
    return seen
