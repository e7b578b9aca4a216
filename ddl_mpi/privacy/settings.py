"""The keys of `[privacy]`."""

from typing import Annotated

from msgspec import Meta, Struct


class PrivacySettings(Struct, frozen=True, kw_only=True):
    secure_sums: bool = False
    """Whether sums travel under masks. With `epsilon`, they always do."""
    colluders: Annotated[int, Meta(ge=1, le=64)] = 2
    """How many nodes may pool all that they know."""
    epsilon: Annotated[float, Meta(ge=1e-3, le=1e3)] | None = None
    delta: Annotated[float, Meta(ge=1e-10, le=0.1)] = 1e-5

    @property
    def is_masked(self) -> bool:
        return self.secure_sums or self.epsilon is not None

    @property
    def cohort(self) -> int:
        """How many nodes speak together or not at all. Noise hides a node without that."""
        return self.colluders + 2 if self.epsilon is None else 1
