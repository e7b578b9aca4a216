"""Coding a batch with gaps, for a learner that works in a whitened space.

Whitening mixes features, so a row with gaps is coded from its known values with only the columns scaled.
Its code fills the gaps, and the filled row is then whitened like any other.
"""

import numpy as np

from ddl_mpi.methods.base import Fit
from ddl_mpi.sparse.batches import Batch
from ddl_mpi.sparse.codes import Codes
from ddl_mpi.sparse.coding import Coding
from ddl_mpi.sparse.statistics import normalise
from ddl_mpi.sparse.whitening import Whitening


def fit_with_gaps(
    whitening: Whitening, samples: np.ndarray, atoms: np.ndarray, batch: Batch, sparsity: int, coding: Coding
) -> tuple[np.ndarray, Fit]:
    """`samples` and `atoms` are whitened unit rows. Returns the samples with their gaps filled, too."""
    assert batch.gaps is not None
    rows = np.where(batch.gaps, np.nan, batch.rows * whitening.scales)
    if coding.is_lasso:  # nothing is whitened, and the penalty holds for the rows as they are
        fit = Fit.of(rows, atoms, sparsity, coding, batch.lengths)
        return fit.residuals + fit.codes.reconstruct(atoms), fit
    has_gaps = batch.gaps.any(axis=1)
    known = Fit.of(rows[has_gaps], whitening.backward(atoms) * whitening.scales, sparsity, coding)
    filled = whitening.forward(known.residuals / whitening.scales) + known.codes.reconstruct(atoms)
    lengths = normalise(filled)
    samples[has_gaps] = filled
    whole = coding._replace(sparsity=sparsity, allow_missing=False)(samples[~has_gaps], atoms)
    codes = Codes(*(np.empty((len(samples), sparsity), part.dtype) for part in whole))
    codes.indices[~has_gaps], codes.values[~has_gaps] = whole
    codes.indices[has_gaps] = known.codes.indices
    codes.values[has_gaps] = known.codes.values / np.where(lengths > 0, lengths, 1)[:, None]
    return samples, Fit.given(samples, atoms, codes)
