import numpy as np
import pandas as pd
import pytest

from ddl_mpi import DistributedKSVD, InputError
from tests.learning.helpers import mixtures, unit

RANDOM = np.random.default_rng(0)
TRUTH = unit(RANDOM.normal(size=(16, 12)))
SITES = [mixtures(TRUTH, 2, 400, RANDOM) for _ in range(3)]
NEAR = 5 * (TRUTH + 0.05 * RANDOM.normal(size=TRUTH.shape))


def test_given_atoms_improve_in_their_places():
    atoms = DistributedKSVD(n_nonzero_coefs=2, dict_init=NEAR).fit(SITES).components_
    assert (atoms * TRUTH).sum(axis=1).min() > 0.995


def test_columns_of_given_atoms_are_matched_by_name():
    names = list("abcdefghijkl")
    model = DistributedKSVD(n_nonzero_coefs=2, dict_init=pd.DataFrame(NEAR, columns=names)[names[::-1]])
    model.fit([pd.DataFrame(site, columns=names) for site in SITES])
    assert (model.components_ * TRUTH).sum(axis=1).min() > 0.995


@pytest.mark.parametrize("atoms", [NEAR.T, NEAR[:5], NEAR * np.nan, NEAR * 0, "dct", NEAR[0]])
def test_unusable_atoms_are_refused_by_name(atoms):
    with pytest.raises(InputError, match="dict_init"):
        DistributedKSVD(16, 2, dict_init=atoms).fit(SITES)
