"""Windows of a time series as samples, flattened by time step and then by channel."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.features import Features
from ddl_mpi.readers.samples import Samples, spans


def cut_windows(series: Samples, length: int, step: int, each_column: bool) -> Samples:
    """`series` has one time step per row. No window spans two groups or two labels.

    With `each_column`, every column is a series of its own, and its name is the group of its windows.
    """
    values, labels, groups = series.whole(), series.labels, series.groups
    names = None if series.features.cut else series.features.names
    if each_column:
        values, groups = (
            values.T.reshape(-1, 1),
            np.array(names or range(1, series.width + 1)).repeat(series.count),
        )
        labels = None if labels is None else np.tile(labels, series.width)
    elif groups is not None:
        order = np.argsort(groups, kind="stable")
        values, groups, labels = values[order], groups[order], None if labels is None else labels[order]
    changes = [np.flatnonzero(keys[1:] != keys[:-1]) + 1 for keys in (groups, labels) if keys is not None]
    bounds = np.unique(np.concatenate([[0, len(values)], *changes]))
    runs = [np.arange(start, stop - length + 1, step) for start, stop in pairwise(bounds)]
    starts = np.concatenate([np.empty(0, np.int64), *runs])
    if not len(starts):
        longest = np.diff(bounds).max(initial=0)
        raise InputError(
            f"--window {length} is longer than the longest series in {series.source} ({longest})"
        )
    width = length * values.shape[1]

    def blocks() -> Iterator[np.ndarray]:
        windows = np.lib.stride_tricks.sliding_window_view(values.reshape(-1), width)
        return (windows[starts[span] * values.shape[1]] for span in spans(len(starts), width))

    # A lone channel is often named after its sensor, and has no order to get wrong.
    features = Features(width, names if values.shape[1] > 1 else None, length)
    notes = [f"{features.cut}, every {step} steps", *series.notes[1:]]
    if short := sum(not len(run) for run in runs):
        notes.append(f"{short} series shorter than a window left out")
    raw = values.size * min(4, values.itemsize) / len(starts)
    kept_labels, kept_groups = (None if keys is None else keys[starts] for keys in (labels, groups))
    return Samples(
        series.source,
        len(starts),
        features,
        series.dtype,
        blocks,
        tuple(notes),
        kept_labels,
        kept_groups,
        raw,
    )
