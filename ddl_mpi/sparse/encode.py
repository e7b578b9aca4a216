"""Sparse coding for users: any array in, a SciPy matrix out."""

from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, issparse

from ddl_mpi.errors import InputError, unknown
from ddl_mpi.features import Features, column_order, unmasked
from ddl_mpi.runtime.threads import default_threads, parallel_map
from ddl_mpi.sparse.codes import Codes, CompactCodes, stack_csr
from ddl_mpi.sparse.coding import ALGORITHMS, Coding
from ddl_mpi.sparse.prepared import MAX_ATOMS, PreparedCoder

MAX_SLOTS = 2**14  # the active-set kernel sets aside their square


def sparse_encode(
    X: ArrayLike,
    D: ArrayLike,
    n_nonzero_coefs: int | None = None,
    tol: float | None = None,
    *,
    algorithm: str = "omp",
    alpha: float | None = None,
    positive: bool = False,
    allow_missing: bool = False,
    order_recursive: bool = False,
) -> csr_array:
    """Sparse codes such that `codes @ D` approximates `X`.

    Args:
        X: Samples x features, of any scale, layout and real dtype.
        D: Atoms x features. Atoms may have any norm, zero included, and may repeat. If both are
            data frames, their columns are matched by name.
        n_nonzero_coefs: The most atoms in a code. For OMP without it and `tol`, a tenth of the features.
            The lasso has no such limit by default; a code that reaches one is not the minimum.
        tol: OMP ends a code once its squared residual norm is at most this. With `n_nonzero_coefs` too, it
            ends at whichever comes first.
        algorithm: "omp" for orthogonal matching pursuit, or "lasso" to minimise |x - cD|^2 / 2 + alpha |c|_1.
        alpha: The lasso's penalty. By default a tenth of each sample's norm, as if atoms had unit norm.
        positive: Whether codes must be non-negative.
        allow_missing: Whether NaN and masked entries of `X` are gaps. Codes then fit the known values.
        order_recursive: OMP takes the atom that lowers the residual most, not the most correlated one.

    Returns:
        A samples x atoms CSR array: float32 if that holds both inputs' dtypes exactly, else float64.

    Raises:
        InputError: An argument has the wrong type, shape or range, or a value is not finite.
    """
    samples, atoms = _matrix(with_nan(X) if allow_missing else X, "X", "sample"), _matrix(D, "D", "atom")
    _check_shapes(samples, atoms)
    own, wanted = Features.of_table(D), Features.of_table(X)
    if own and wanted and (order := column_order(own, wanted, "D", "X")) is not None:
        atoms = atoms.take(order, axis=1)
    coding = checked_coding(
        atoms, algorithm, n_nonzero_coefs, alpha, positive, allow_missing, tol, order_recursive
    )
    common = np.promote_types(samples.dtype, atoms.dtype)
    dtype = np.dtype(np.float32 if common.kind == "f" and common.itemsize <= 4 else np.float64)
    return Encoder(coding, atoms, dtype, len(samples))(samples)


class Encoder:
    """Atoms prepared for about `n_samples` samples in all. It refuses what is not finite."""

    def __init__(self, coding: Coding, atoms: np.ndarray, dtype: np.dtype, n_samples: int) -> None:
        self._allow_missing, self._n_atoms, self._dtype = coding.allow_missing, len(atoms), dtype
        with default_threads():
            self._coder: PreparedCoder = coding.prepare(atoms, dtype, n_samples)
        if not self._coder.has_finite_atoms:
            _refuse_any(~np.isfinite(atoms), atoms, "D", 0)
            raise InputError(f"an atom's norm is beyond the range of {dtype}; rescale D")

    def __call__(self, samples: np.ndarray) -> csr_array:
        def compact(rows: slice) -> CompactCodes:
            codes = self._code(samples[rows]).compact()
            if not np.isfinite(codes.values).all():
                self._refuse(samples[rows], rows.start)
            return codes

        return stack_csr(self._by_chunks(compact, len(samples)), self._n_atoms)

    def dense(self, samples: np.ndarray) -> np.ndarray:
        matrix = np.zeros((len(samples), self._n_atoms), self._dtype)

        def scatter(rows: slice) -> None:
            if not self._code(samples[rows]).scatter(matrix[rows]):
                self._refuse(samples[rows], rows.start)

        self._by_chunks(scatter, len(samples))
        return matrix

    def _by_chunks(self, work: Callable[[slice], Any], n_samples: int) -> list[Any]:
        if n_samples <= self._coder.chunk:
            return [work(slice(0, None))]
        with default_threads():
            return parallel_map(work, self._coder.chunks(n_samples))

    def _code(self, samples: np.ndarray) -> Codes:
        codes = self._coder.blank(len(samples))
        self._coder.fill(samples, *codes)
        return codes

    def _refuse(self, samples: np.ndarray, first_row: int) -> NoReturn:
        """Checking the codes is far cheaper than checking the samples, and NaN carries over."""
        is_bad = np.isinf(samples) if self._allow_missing else ~np.isfinite(samples)
        _refuse_any(is_bad, samples, "X", first_row)
        raise InputError(f"the codes are beyond the range of {self._dtype}; rescale X or D")


def checked_coding(
    atoms: np.ndarray,
    algorithm: Any,
    count: Any,
    alpha: Any,
    positive: Any,
    allow_missing: Any,
    tol: Any = None,
    order_recursive: Any = False,
) -> Coding:
    """From the arguments of `sparse_encode`. One that would have no effect is refused."""
    if algorithm not in ALGORITHMS:
        raise unknown("algorithm", str(algorithm), ALGORITHMS)
    for name, flag in (("positive", positive), ("allow_missing", allow_missing)):
        if not isinstance(flag, bool | np.bool_):
            raise InputError(f"{name} must be True or False, not {flag!r}")
    for name, number in (("tol", tol), ("alpha", alpha)):
        if number is not None and (
            isinstance(number, bool) or not isinstance(number, Real) or not float(number) >= 0
        ):
            raise InputError(f"{name} must be a number of at least 0, not {number!r}")
    is_lasso = algorithm == "lasso"
    if alpha is not None and not is_lasso:
        raise InputError('alpha is the penalty of the lasso; pass algorithm="lasso" with it')
    if tol is not None and is_lasso:
        raise InputError("tol is for OMP; the lasso's error follows from alpha")
    if order_recursive and (is_lasso or positive or allow_missing):
        raise InputError("order_recursive does not go with the lasso, positive or allow_missing")
    sparsity = _sparsity(count, is_lasso or tol is not None, *atoms.shape)
    if (is_lasso or positive or allow_missing) and sparsity > MAX_SLOTS:
        raise InputError(f"codes could have {sparsity:,} atoms; set n_nonzero_coefs to at most {MAX_SLOTS:,}")
    return Coding(algorithm, sparsity, alpha, positive, allow_missing, tol or 0.0, order_recursive)


def with_nan(values: Any) -> Any:
    """Masked entries as NaN, in an array or in a list of arrays."""
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), np.nan, values.data)
    if isinstance(values, list | tuple):
        return [with_nan(part) if isinstance(part, np.ndarray) else part for part in values]
    return values


def _matrix(value: Any, name: str, row: str) -> np.ndarray:
    if type(value) is np.ndarray and value.ndim == 2 and value.dtype.kind == "f":
        return value
    if issparse(value):
        raise InputError(f"{name} is a sparse matrix; pass {name}.toarray()")
    try:
        value = unmasked(value, name)
    except InputError as error:
        raise InputError(f"{error}{', or pass allow_missing=True' * (name == 'X')}") from None
    try:
        array = np.asarray(value)
        if array.dtype == object:  # such as a table with nullable columns
            array = np.where(value.isna(), np.nan, array) if hasattr(value, "isna") else array
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not a rectangular array of real numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    if array.ndim != 2:
        hint = f"; for a single {row}, pass {name}.reshape(1, -1)" if array.ndim == 1 else ""
        raise InputError(f"{name} must have one {row} per row, but its shape is {array.shape}{hint}")
    return array


def _check_shapes(samples: np.ndarray, atoms: np.ndarray) -> None:
    if not atoms.size:
        raise InputError(f"D is empty: its shape is {atoms.shape}")
    if samples.shape[1] != atoms.shape[1]:
        hint = "; atoms must be rows, so try D.T" if len(atoms) == samples.shape[1] else ""
        raise InputError(f"X has {samples.shape[1]} features but D has {atoms.shape[1]}{hint}")
    if len(atoms) > MAX_ATOMS:
        raise InputError(f"D has {len(atoms):,} atoms; the limit is {MAX_ATOMS:,}")


def _sparsity(count: Any, ends_by_itself: bool, n_atoms: int, n_features: int) -> int:
    most = min(n_atoms, n_features)
    if count is None:
        return most if ends_by_itself else min(most, max(1, n_features // 10))
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or int(count) < 1:
        raise InputError(f"n_nonzero_coefs must be a whole number of at least 1, not {count!r}")
    if int(count) > most:
        limit = "atoms" if n_atoms <= n_features else "features"
        raise InputError(f"n_nonzero_coefs is {count}, but D has only {most} {limit}")
    return int(count)


def _refuse_any(is_bad: np.ndarray, array: np.ndarray, name: str, first_row: int) -> None:
    for row, column in np.argwhere(is_bad)[:1]:
        is_gap = name == "X" and np.isnan(array[row, column])
        rule = "if NaN marks a gap, pass allow_missing=True" if is_gap else "it must be finite"
        raise InputError(f"{name}[{first_row + row}, {column}] is {array[row, column]}; {rule}")
