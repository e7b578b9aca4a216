"""The map from scores to probabilities: softmax(sharpness * scores + log odds of the classes).

It has two parameters: the sharpness, and the power with which the class frequencies are divided out of the
odds, since the scores already reflect them in part. Both are chosen by the log loss of held-out samples on
a fixed grid. Such losses add up, over folds as over nodes.
"""

import math
from dataclasses import replace

import numpy as np
from scipy.interpolate import RectBivariateSpline
from scipy.special import softmax

from ddl_mpi.tasks.classify.class_weights import ClassBalance
from ddl_mpi.tasks.classify.model import Model

# Checkpoints hold the losses at these points. Octaves count from the default sharpness.
_OCTAVES, _POWERS = np.arange(-7, 5.1, 0.25), np.arange(-0.5, 1.6, 0.25)
GRID_POINTS = len(_POWERS) * len(_OCTAVES)
_REFINEMENT = 8  # one step of the grid's power can triple the odds of a rare class
# A normal prior on both parameters, for when the held-out samples are few.
_OCTAVE_DEVIATION, _POWER_MEAN, _POWER_DEVIATION = 1.5, 0.5, 0.5
_MIN_SPREAD = 1e-6  # of log frequencies; below it, a difference is rounding
_NEWTON_STEPS = 20


def _get_default_sharpness(class_count: int) -> float:
    """The more classes, the smaller are ridge scores."""
    return 3.5 * math.sqrt(class_count)


def banks_memorise(samples: float, features: int) -> bool:
    """Whether the samples are so few that those which are held out must not shape the atoms either."""
    return samples < 8 * features - 0.5


def _compute_log_odds(balance: ClassBalance, power: np.ndarray | float) -> np.ndarray:
    """At power 0 these are the weighted class frequencies, which is right for uninformative scores."""
    log_counts = np.log(balance.counts.clip(0.5))
    log_masses = log_counts + np.log(balance.weights)
    if np.ptp(log_counts) > np.ptp(log_masses) + _MIN_SPREAD:
        reflected = log_counts  # scores that fit their samples closely ignore the weights that offset these
    else:
        # The spread of a class's ridge scores grows with the square root of its frequency.
        roots = np.exp((log_masses - log_masses.max()) / 2)
        reflected = roots * np.ptp(log_masses) / max(np.ptp(roots), _MIN_SPREAD)
    log_odds = log_masses - power * reflected
    return log_odds - log_odds.mean(axis=-1, keepdims=True)


def compute_grid_losses(
    scores: np.ndarray, labels: np.ndarray, sample_weights: np.ndarray, balance: ClassBalance
) -> np.ndarray:
    """Return the weighted sum of the samples' log losses at each grid point."""
    losses, odds = (
        np.empty((len(_POWERS), len(_OCTAVES))),
        np.exp(_compute_log_odds(balance, _POWERS[:, None])),
    )
    margins = scores.astype(np.float64) - scores.max(axis=1, keepdims=True)
    label_margins = margins[np.arange(len(labels)), labels]
    for index, sharpness in enumerate(_get_default_sharpness(scores.shape[1]) * 2**_OCTAVES):
        totals = odds @ np.exp((sharpness * margins).clip(-60)).T
        sample_losses = np.log(totals / odds[:, labels]) - sharpness * label_margins
        losses[:, index] = sample_losses @ (sample_weights * balance.weights[labels])
    return losses.ravel()


def calibrate_model(model: Model, losses: np.ndarray, balance: ClassBalance) -> Model:
    """Use the parameters' posterior mean, which few or separable samples cannot drive to the grid's edge."""
    losses = losses.reshape(len(_POWERS), len(_OCTAVES))
    powers, octaves = (
        np.linspace(axis[0], axis[-1], _REFINEMENT * len(axis)) for axis in (_POWERS, _OCTAVES)
    )
    energies = RectBivariateSpline(_POWERS, _OCTAVES, losses)(powers, octaves)
    energies += ((powers[:, None] - _POWER_MEAN) / _POWER_DEVIATION) ** 2 / 2
    energies += (octaves / _OCTAVE_DEVIATION) ** 2 / 2
    posterior = np.exp(energies.min() - energies)
    octave = np.average(octaves, weights=posterior.sum(axis=0))
    sharpness = float(_get_default_sharpness(len(model.classes)) * 2**octave)
    if np.allclose(losses, losses[0], rtol=1e-9, atol=0):  # no evidence on the class frequencies
        log_odds = _POWER_MEAN * np.log(balance.weights)
    else:
        log_odds = _compute_log_odds(balance, np.average(powers, weights=posterior.sum(axis=1)))
    return replace(model, sharpness=sharpness, intercepts=(log_odds / sharpness).astype(np.float32))


def refine_intercepts(
    model: Model, scores: np.ndarray, labels: np.ndarray, sample_weights: np.ndarray
) -> Model:
    """Shift each class's log odds until its mean probability on held-out `scores` is near its frequency.

    The shifts have a standard normal prior. This needs the scores themselves, so it is for one machine.
    """
    assert model.sharpness is not None
    logits = model.sharpness * (scores + model.intercepts).astype(np.float64)
    masses, shifts = np.bincount(labels, sample_weights, len(model.classes)), np.zeros(len(model.classes))
    for _ in range(_NEWTON_STEPS):
        probabilities = softmax(logits + shifts, axis=1)
        gradient = masses - sample_weights @ probabilities - shifts
        # Twice the Hessian's diagonal bounds the Hessian.
        shifts += (gradient / (1 + 2 * sample_weights @ (probabilities * (1 - probabilities)))).clip(-1, 1)
    return replace(model, intercepts=(model.intercepts + shifts / model.sharpness).astype(np.float32))
