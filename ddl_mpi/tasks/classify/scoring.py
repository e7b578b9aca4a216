"""Labels, and how well predictions match them."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.readers.samples import Samples, aligned
from ddl_mpi.runs.folder import load_run
from ddl_mpi.storage.atomic import locked_folder, write_text
from ddl_mpi.storage.shards import natural_order
from ddl_mpi.tasks.classify.model import Model
from ddl_mpi.tasks.classify.settings import MAX_CLASSES

Tally = Counter[tuple[str, str]]
"""Samples by true and predicted class."""


def require_labels(samples: Samples) -> np.ndarray:
    if samples.labels is None and samples.count:
        raise InputError(
            f"{samples.source} has no labels; name their column or array with --label, or give the folder "
            "that holds a folder of pictures per class"
        )
    return np.empty(0, np.int64) if samples.labels is None else samples.labels


def places_in(classes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`classes` is sorted, and is text if any file's labels are."""
    return np.searchsorted(classes, labels.astype(classes.dtype))


def score_blocks(model: Model, samples: Samples) -> Iterator[np.ndarray]:
    samples = aligned(samples, model.features, "the model", allow_extra=True)
    return map(model.scores, filter(len, samples.blocks()))


def predict_samples(model: Model, samples: Samples) -> np.ndarray:
    chosen = (model.classes[scores.argmax(axis=1)] for scores in score_blocks(model, samples))
    return np.concatenate([model.classes[:0], *chosen])


def tally(model: Model, samples: Samples) -> Tally:
    truth = require_labels(samples)
    return Counter(
        zip(map(str, truth.tolist()), map(str, predict_samples(model, samples).tolist()), strict=True)
    )


def summarise(model: Model, counts: Tally) -> dict[str, Any]:
    """Classes that the model never saw follow its own."""
    known = [str(label) for label in model.classes.tolist()]
    found = {truth for truth, _ in counts}
    if not found:
        raise InputError("there are no samples to score")
    new = natural_order(found.difference(known))
    if len(new) == len(found) or len(new) > MAX_CLASSES:
        raise InputError(f"labels such as {new[0]!r} are not the model's classes, such as {known[0]!r}")
    place = {name: number for number, name in enumerate(known + new)}
    confusion = np.zeros((len(place), len(place)), int)
    for (truth, predicted), count in counts.items():
        confusion[place[truth], place[predicted]] = count
    accuracy = float(confusion.trace() / confusion.sum())
    return {"accuracy": accuracy, "classes": list(place), "confusion": confusion.tolist()}


def describe_scores(scores: Mapping[str, Any]) -> list[str]:
    confusion = np.array(scores["confusion"])
    names = [name if name.isprintable() else repr(name) for name in scores["classes"]]
    width = max(map(len, ["class", *names]))

    def share(part: int, whole: int) -> str:
        return f"{part / whole:.1%}" if whole else "-"

    lines = [f"{'class':{width}}  samples   recall  precision"]
    for name, right, true, chosen in zip(
        names, confusion.diagonal(), confusion.sum(1), confusion.sum(0), strict=True
    ):
        lines.append(f"{name:{width}}  {true:7}  {share(right, true):>7}  {share(right, chosen):>9}")
    return [*lines, f"Accuracy: {scores['accuracy']:.2%} ({confusion.trace():,} of {confusion.sum():,})"]


def store_scores(folder: Path, scores: Mapping[str, Any]) -> None:
    """Put the scores where the report finds them. Earlier, different scores are kept."""
    with locked_folder(folder):
        summary = load_run(folder).summary
        if summary.get("classification", scores) != scores:
            summary.setdefault("earlier_classifications", []).append(summary["classification"])
        write_text(folder / "summary.json", json.dumps(summary | {"classification": scores}, indent=2) + "\n")
