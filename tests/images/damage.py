"""Ways to spoil a picture."""

import numpy as np


def noisy(picture, sigma=20):
    return picture + sigma * np.random.default_rng(0).standard_normal(picture.shape)
