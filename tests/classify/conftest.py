import numpy as np
import pytest
from sklearn.datasets import load_digits

from tests.files.conftest import command  # noqa: F401


@pytest.fixture(scope="session")
def digits():
    """Training samples and labels, then test samples and labels."""
    samples, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    return samples[order[:600]], labels[order[:600]], samples[order[600:]], labels[order[600:]]
