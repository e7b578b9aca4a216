"""The weights of the classes, from the `class_weight` of Python or of the command line."""

from collections.abc import Iterable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

import numpy as np

from ddl_mpi.errors import InputError


class ClassBalance(NamedTuple):
    """Each class's number of samples, and its weight. The mean weight over the samples is 1."""

    counts: np.ndarray
    weights: np.ndarray


def compute_class_balance(
    class_weight: str | Mapping[str, float] | None, classes: np.ndarray, counts: np.ndarray
) -> ClassBalance:
    """`class_weight` is None, "balanced", or a result of `resolve_class_weight`."""
    if not class_weight:
        return ClassBalance(counts, np.ones(len(classes)))
    if isinstance(class_weight, Mapping):
        weights = np.array([class_weight.get(str(label), 1.0) for label in classes.tolist()])
    else:
        weights = 1 / np.where(counts > 0.5, counts, counts.max())  # a class without samples is not favoured
    return ClassBalance(counts, weights * counts.sum() / (weights @ counts))


def resolve_class_weight[Weight](
    class_weight: Mapping[Any, Weight], classes: np.ndarray, are_config_keys: bool = False
) -> dict[str, Weight]:
    """Key the weights by `str(label)`. A key selects the label that it equals, or that it spells.

    Config keys have lost their case and hyphens, so they cannot select between labels that differ only there.
    """
    labels, resolved = classes.tolist(), {}
    normalized_labels = [_normalize_label(label) for label in labels]
    for key, weight in class_weight.items():
        matches = [] if are_config_keys else [label for label in labels if label == key]
        matches = matches or _select_equal(labels, normalized_labels, _normalize_label(key))
        if not matches:
            raise InputError(
                f"class_weight names {str(key)!r}, which is not a class, as {str(labels[0])!r} is"
            )
        if len(matches) > 1:
            raise InputError(
                f"class_weight names {key!r}, which matches both {matches[0]!r} and {matches[1]!r}"
            )
        if str(matches[0]) in resolved:
            raise InputError(f"class_weight names the class {matches[0]!r} twice")
        resolved[str(matches[0])] = weight
    return resolved


def _select_equal(
    labels: list[Any], normalized_labels: Iterable[str | Decimal], key: str | Decimal
) -> list[Any]:
    return [label for label, normalized in zip(labels, normalized_labels, strict=True) if normalized == key]


def _normalize_label(label: Any) -> str | Decimal:
    """Return the number that `label` spells, with Booleans as 0 and 1, or else its lower-case text."""
    text = str(label).strip().lower().replace("_", "-")
    try:
        number = Decimal({"false": "0", "true": "1"}.get(text, text))
    except InvalidOperation:
        return text
    return number if number.is_finite() else text
