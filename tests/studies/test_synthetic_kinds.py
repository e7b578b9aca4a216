import numpy as np
import pytest
from scipy.fft import dct

from ddl_mpi.config.parsing import parse_config
from ddl_mpi.errors import InputError
from ddl_mpi.runs.synthetic import Synthetic


def made(**keys):
    data = Synthetic.of(parse_config({"network.nodes": 10, "data": {"source": "synthetic"} | keys}))
    return data.truth, [np.concatenate(list(data.blocks(node))) for node in range(10)]


TRUTH, PLAIN = made()
LEVEL = np.std(PLAIN)


def changed_nodes(shards):
    return [node for node, rows in enumerate(shards) if not np.array_equal(rows, PLAIN[node])]


def test_kinds_of_atoms():
    assert np.min(made(positive_atoms=True, common_part=1, units_ratio=5)[0]) > 0
    assert (
        np.min(made(positive_atoms=True)[1]) < 0 < np.min(made(positive_atoms=True, positive_codes=True)[1])
    )
    scales = made(units_ratio=30)[0].std(axis=0)
    spectrum = dct(made(spectrum_ratio=22)[0], norm="ortho").std(axis=0)
    assert 15 < scales[-1] / scales[0] < 60 and 11 < spectrum[0] / spectrum[-1] < 44
    coherent = made(common_part=2)[0]
    assert np.mean(coherent @ coherent.T) == pytest.approx(4 / 5, abs=0.05)
    assert np.allclose(np.linalg.norm(coherent, axis=1), 1)


def test_cauchy_coefficients_have_their_quartile_at_one():
    lengths = np.linalg.norm(made(coefficients="cauchy", sparsity=1)[1], axis=2)
    assert np.median(lengths) == pytest.approx(1, abs=0.05) and lengths.max() > 500


def test_spoiling_one_node_leaves_the_rest():
    shards = made(loud_nodes=[1], noise_nodes=[2], spiky_nodes=[3])[1]
    assert changed_nodes(shards) == [1, 2, 3]
    assert np.allclose(shards[1], 10 * PLAIN[1])
    assert np.allclose(np.cov(shards[2].T / (10 * LEVEL)), np.eye(20), atol=0.2)
    spikes = shards[3] - PLAIN[3]
    assert np.mean(spikes > 0) == pytest.approx(0.01, rel=0.3)
    assert spikes[spikes > 0] == pytest.approx(30 * LEVEL, rel=0.03)


def test_outliers_replace_a_share_of_the_samples():
    shards = np.array(made(outliers=0.02)[1])
    hit = (shards != PLAIN).any(axis=2)
    assert hit.mean() == pytest.approx(0.02, rel=0.25)
    assert shards[hit].std() == pytest.approx(50 * LEVEL, rel=0.06)


def test_the_noise_level_holds_for_non_negative_data():
    keys = {"positive_atoms": True, "positive_codes": True}
    clean, noisy = np.array(made(**keys)[1]), np.array(made(snr_db=10, **keys)[1])
    assert np.mean(clean**2) / np.mean((noisy - clean) ** 2) == pytest.approx(10, rel=0.05)


def test_unequal_shards_and_own_atoms():
    assert list(map(len, made(imbalance=0.98)[1])) == [9820] + [20] * 9
    for node, rows in enumerate(made(groups=10, group_share=0.1)[1]):
        assert np.linalg.matrix_rank(np.vstack([rows, TRUTH[5 * node : 5 * node + 5]]), 1e-8) == 5


def test_a_node_that_does_not_exist_is_refused():
    with pytest.raises(InputError, match=r"data\.noise_nodes names node 10"):
        made(noise_nodes=[10])
