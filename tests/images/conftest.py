"""Small pictures, cut from the samples that ship with scikit-image."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from skimage import data


@pytest.fixture(scope="session")
def grey():
    return data.camera()[100:196, 180:290].copy()


@pytest.fixture(scope="session")
def colour():
    return data.astronaut()[70:150, 170:260].copy()


@pytest.fixture(scope="session")
def sites():
    return [data.coffee()[::3, ::3], data.chelsea()[::2, ::2], data.rocket()[100:400:2, 200:500:2]]


@pytest.fixture(scope="session")
def focus_stack():
    """Makes pictures that are each sharp in one vertical strip."""

    def make(sharp, count=2):
        soft = gaussian_filter(sharp, 2, axes=(0, 1))
        strip = np.arange(sharp.shape[1]) * count // sharp.shape[1]
        strip = strip[:, None] if sharp.ndim == 3 else strip
        return [np.where(strip == number, sharp, soft) for number in range(count)]

    return make
