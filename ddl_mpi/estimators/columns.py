"""Arrays and data frames that are given to an estimator, checked and matched to its features."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_array, validate_data

from ddl_mpi.errors import InputError
from ddl_mpi.features import Features, column_order, convert_record_batch, get_column_names, unmasked


def takes_gaps(estimator: Any) -> bool:
    return bool(getattr(estimator, "allow_missing", False))


def checked_rows(estimator: Any, X: Any, dtype: Any = "numeric") -> tuple[np.ndarray, Features]:
    has_setting = hasattr(estimator, "allow_missing")  # then a later check refuses gaps, and names it
    rows = check_array(
        unmasked(X), dtype=dtype, ensure_all_finite=not has_setting, estimator=estimator, input_name="X"
    )
    return rows, Features.of_table(X) or Features(rows.shape[1])


def check_unstored_column_order(tables: Sequence[Any]) -> None:
    """Reject data frames that go by position although their numeric names show different column orders."""
    orders: dict[frozenset[str], tuple[str, ...]] = {}
    for table in tables:
        if (names := get_column_names(table)) and orders.setdefault(frozenset(names), names) != names:
            features = Features.of_table(table)
            if features and not features.names:
                raise InputError(
                    "two data frames order their columns differently, and names that are numbers go by "
                    "position; give them one order, or make the names words with add_prefix"
                )


def matched_rows(estimator: Any, X: Any, features: Features, dtype: Any = "numeric") -> np.ndarray:
    """For a fitted estimator. scikit-learn itself would refuse columns in another order."""
    X = convert_record_batch(X)
    own = Features.of_table(X)
    if own and not own.names and features.names:
        names = get_column_names(X) or ()
        if set(features.names) <= set(names):  # numbers that the model stores already are no sample of X
            own = Features(own.width, names)
    if not (own and features.names and not features.window):
        return validate_data(estimator, unmasked(X), reset=False, dtype=dtype)
    order = column_order(own, features, "X", "the model", allow_extra=True)
    return checked_rows(estimator, X if order is None else _safe_indexing(X, order, axis=1), dtype)[0]


def adopt_features(estimator: Any, features: Features) -> None:
    """Set the attributes that scikit-learn looks for."""
    estimator.n_features_in_ = features.width
    vars(estimator).pop("feature_names_in_", None)
    if not features.is_numbered and not features.window:
        estimator.feature_names_in_ = np.array(features.names, object)
