"""What a dictionary remembers of the samples behind it. It is stored in the attributes of its file."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ddl_mpi.errors import InputError

_WEIGHTS_KEY, _FREQUENCIES_KEY, _TOTALS_KEY = "atom_weights", "atom_frequencies", "sample_statistics"
_MIN_MATCH_COSINE = 0.9  # an atom that was edited by more has no history


def match_atoms(atoms: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair unit rows one to one. Return the indices into `atoms`, in rising order, and into `others`."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    return linear_sum_assignment((atoms @ others.T) ** 8, maximize=True)  # only high cosines count


class AtomStatistics(NamedTuple):
    """Totals over all nodes. Each sample divides its weight among its atoms by their squared coefficients."""

    atoms: np.ndarray
    """The atoms that the arrays describe."""
    weights: np.ndarray
    """The number of samples behind each atom, after forgetting."""
    frequencies: np.ndarray
    """Each atom's weight per sample, in the batches that used it."""
    sample_count: float
    """The summary's `remembered`, to which `weights` belong."""
    residual_fraction: float = math.nan
    """The mean fraction of a sample's energy that its code leaves. NaN if unknown."""
    log_norm: float = math.nan
    """The base-2 logarithm of a typical sample's norm. NaN if unknown."""

    @classmethod
    def from_atoms(cls, atoms: np.ndarray, sample_count: float = 1.0) -> AtomStatistics:
        """For a dictionary without statistics, whose atoms all count alike."""
        frequencies = np.full(len(atoms), 1 / len(atoms))
        return cls(atoms, sample_count * frequencies, frequencies, sample_count)

    @classmethod
    def from_attributes(cls, atoms: np.ndarray, attributes: Mapping[str, Any]) -> AtomStatistics | None:
        """Read what `to_attributes` wrote. None if it is absent, or describes another number of atoms."""
        if np.shape(attributes.get(_WEIGHTS_KEY, ())) != (len(atoms),):
            return None
        try:
            arrays = np.array([attributes[_WEIGHTS_KEY], attributes[_FREQUENCIES_KEY]], float)
            sample_count, residual_fraction, log_norm = map(float, attributes[_TOTALS_KEY])
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"the dictionary's atom statistics are damaged ({error})") from error
        if not (np.isfinite(arrays).all() and arrays.min() >= 0 and 0 < sample_count < math.inf):
            raise InputError("the dictionary's atom statistics are damaged (a negative or non-finite weight)")
        return cls(atoms, arrays[0], arrays[1], sample_count, residual_fraction, log_norm)

    def to_attributes(self) -> dict[str, np.ndarray]:
        """Return the HDF5 attributes, which leave out `atoms`."""
        totals = np.array([self.sample_count, self.residual_fraction, self.log_norm])
        return {_WEIGHTS_KEY: self.weights, _FREQUENCIES_KEY: self.frequencies, _TOTALS_KEY: totals}

    def align_with(self, atoms: np.ndarray) -> AtomStatistics:
        """Return the statistics of `atoms`, which may be reordered, scaled, replaced, added or removed.

        An atom without a match gets the mean weight.
        """
        if np.array_equal(atoms, self.atoms):
            return self
        if atoms.shape[1:] != self.atoms.shape[1:]:
            return self.from_atoms(atoms, self.sample_count)
        edited, original = (
            np.nan_to_num(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30))
            for rows in (atoms, self.atoms)
        )
        indices, matches = match_atoms(edited, original)
        is_match = np.abs(np.einsum("ij,ij->i", edited[indices], original[matches])) >= _MIN_MATCH_COSINE

        def reorder_values(values: np.ndarray) -> np.ndarray:
            reordered = np.full(len(atoms), values.mean())
            reordered[indices[is_match]] = values[matches[is_match]]
            return reordered

        weights, frequencies = reorder_values(self.weights), reorder_values(self.frequencies)
        return self._replace(atoms=atoms, weights=weights, frequencies=frequencies)
