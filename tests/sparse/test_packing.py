import numpy as np
import pytest
from scipy import sparse

from ddl_mpi import InputError
from ddl_mpi.sparse.packing import pack_codes, unpack_codes

RNG = np.random.default_rng(0)
CODES = RNG.permuted(np.hstack([RNG.laplace(size=(2000, 8)), np.zeros((2000, 248))]), axis=1)
RAGGED = RNG.standard_cauchy((300, 40)) * (RNG.random((300, 40)) < RNG.random((300, 1)) ** 4)


@pytest.mark.parametrize("step", [1e-4, 0.25, 3.0, 1e9])
@pytest.mark.parametrize("codes", [CODES, abs(CODES), RAGGED, RAGGED[:, :1], CODES[:1], CODES[:0], 0 * CODES])
def test_what_comes_back_is_the_codes_rounded_to_the_step(codes, step):
    back = unpack_codes(pack_codes(sparse.csr_array(codes), step=step))
    assert np.array_equal(back.toarray(), np.rint(codes / step) * step)


@pytest.mark.parametrize("bits", [2, 8, 32])
@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_bits_set_the_step_from_the_largest_value(bits, scale):
    for codes, top in ((CODES * scale, 2 ** (bits - 1) - 1), (abs(CODES) * scale, 2**bits - 1)):
        error = abs(unpack_codes(pack_codes(codes, bits=bits)) - codes).max()
        assert 0.45 < error / (abs(codes).max() / top) < 0.501


def test_the_size_is_near_the_entropy():
    levels = np.rint(CODES[CODES != 0] / 0.01)
    shares = np.unique(levels, return_counts=True)[1] / len(levels)
    entropy = np.log2(np.arange(249, 257) / np.arange(1, 9)).sum() - 8 * shares @ np.log2(shares)
    assert entropy < 8 * len(pack_codes(CODES, step=0.01)) / len(CODES) < 1.1 * entropy


def test_the_format_stays():
    packed = pack_codes(np.float32([[0, 1.5, 0, -0.5], [0, 0, 0, 0], [4, 0, 0, 0]]), step=0.5)
    assert packed.hex() == "44444c4301030000000400000002000000000000000000e03f04010001017182b280e9ceb0e1"
    assert unpack_codes(packed).dtype == np.float32


def test_any_damage_is_noticed():
    packed = pack_codes(CODES[:3])
    for place in range(len(packed)):
        for spoilt in (packed[:place], packed[:place] + bytes([packed[place] ^ 4]) + packed[place + 1 :]):
            with pytest.raises(InputError, match="damaged"):
                unpack_codes(spoilt)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 1}, "2 to 32"),
        ({"step": 0}, "above 0"),
        ({"step": 1e-30}, "over 32 bits"),
        ({"bits": 8, "step": 1}, "not both"),
        ({"codes": CODES * np.nan}, "finite"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(InputError, match=message):
        pack_codes(**{"codes": CODES} | change)
