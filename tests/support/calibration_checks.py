"""What calibration's tests compare."""

import numpy as np

import oracle


def assert_close(actual, expected, tolerance=3e-3):
    """The default allows for a GPU's TF32 in the model's own matmuls."""
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def assert_saw(hessian, *inputs):
    rows = oracle.float64(np.concatenate(inputs))
    assert_close(hessian, rows.T @ rows)
