import numpy as np


def without_near_ties(samples, atoms, sparsity):
    """The samples for which no step of a pursuit is so close that single precision could turn it."""

    def is_decisive(sample):
        chosen, residual = [], sample
        for _ in range(sparsity):
            correlations = np.abs(exact @ residual)
            second, best = np.sort(correlations)[-2:]
            if best - second < 1e-4 * np.linalg.norm(sample):
                return False
            chosen.append(correlations.argmax())
            residual = sample - np.linalg.lstsq(exact[chosen].T, sample)[0] @ exact[chosen]
        return True

    exact = atoms.astype(np.float64)
    kept = samples[[is_decisive(sample) for sample in samples.astype(np.float64)]]
    assert len(kept) > len(samples) / 2
    return kept
