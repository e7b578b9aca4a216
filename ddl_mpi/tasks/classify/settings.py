"""The classifier's parameters, under the names of the estimator and of `--set method.KEY`."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_FEATURES = 8192
MAX_CLASSES = 1024
MAX_ATOMS = 8192

_Weight = Annotated[float, Meta(gt=0, le=1e12)]


class Settings(Struct, frozen=True, kw_only=True):
    """None stands for a default that depends on the form or on the number of classes."""

    form: Literal["banks", "paper"] = "banks"
    n_components: Annotated[int, Meta(ge=1, le=MAX_ATOMS)] | None = None
    n_neighbors: Annotated[int, Meta(ge=1, le=256)] = 3
    alpha: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    beta: _Weight | None = None
    ridge: _Weight | None = None
    class_weight: Literal["balanced"] | dict[str, _Weight] | None = None
    # For the paper's form.
    n_nonzero_coefs: Annotated[int, Meta(ge=1)] | None = None
    max_iter: Annotated[int, Meta(ge=1, le=10_000)] = 3
    update_r: bool = True
    # Across nodes.
    min_samples: Annotated[int, Meta(ge=1, le=64)] = 3
