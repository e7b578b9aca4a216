"""Run by `make test` under mpirun."""

import numpy as np
import pytest

from tests.learning.helpers import SMALL, run

pytestmark = pytest.mark.mpi(min_size=2)

FAULTS = "network.nodes=9 faults.link_loss=0.2 faults.delay=1 faults.leave=[0] faults.leave_at=3 iterations=9"


def test_placement_changes_no_bit_of_secure_sums(world):
    keys = f"{SMALL} {FAULTS} privacy.secure_sums=true"
    spread, alone = run(keys, world=world), run(keys)
    assert np.array_equal(spread.model, alone.model)
    for key in ("rounds", "bytes_sent", "secure_sums"):
        assert spread.summary[key] == alone.summary[key], key


def test_ranks_share_the_noise_and_end_with_one_dictionary(world):
    summary = run(f"{SMALL} {FAULTS} privacy.epsilon=1", world=world).summary
    assert summary["disagreement"] < 1e-12 and summary["epsilon"] == pytest.approx(1)
