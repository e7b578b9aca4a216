"""The `[network]` section of a config."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_NODES = 20_000
NAMED_TOPOLOGIES = ("edges", "positions", "timetable")
"""Those in which the user names the nodes."""

_Positive = Annotated[float, Meta(gt=0, le=1e300)]


class NetworkSettings(Struct, frozen=True, kw_only=True):
    topology: Literal[
        "ring",
        "random",
        "erdos-renyi",
        "grid",
        "star",
        "complete",
        "edges",
        "positions",
        "mobile",
        "timetable",
    ] = "ring"
    directed: bool = False
    nodes: Annotated[int, Meta(ge=1, le=MAX_NODES)] | None = None
    radius: _Positive | None = None
    speed: Annotated[float, Meta(gt=0, le=1)] | None = None
    probability: Annotated[float, Meta(gt=0, le=1)] | None = None
    path: str | None = None
    edges: list[tuple[int | str, int | str]] | None = None
    link_metres: _Positive = 30.0
    broadcast: bool = False
