"""The keys of `summary.json`. docs/files.md gives their meanings."""

from typing import Any, TypedDict


class Traffic(TypedDict):
    bytes_sent: int
    joules: float
    busiest_node_joules: float


class Part(TypedDict):
    nodes: list[int]
    disagreement: float


class ClassifierFacts(TypedDict):
    samples: int
    features: int
    classes: int
    atoms: int
    solved: bool
    blended: int
    withheld: int


class Diagnosis(TypedDict):
    held_out: bool
    explained: float
    dct_explained: float
    noise_explained: float
    gained: bool | None
    misfit_nodes: list[int]
    node_error: list[float | None]
    node_energy: list[float | None]
    node_explained: list[float | None]


class SecureSums(TypedDict):
    colluders: int
    silenced_nodes: list[int]


class Summary(Traffic, total=False):
    # Of every run.
    method: str
    converged: bool
    settled: bool | None
    disagreement: float
    tolerance: float
    pooled: bool
    nodes: int
    ranks: int
    topology: str
    iterations: int
    rounds: int
    learn_seconds: float
    parts: list[Part]
    absent_nodes: list[int]
    lost_nodes: list[int]
    centre: Traffic
    before_closing: dict[str, float]
    # Of a dictionary.
    atoms: int
    features: int
    sparsity: int
    coder: str
    samples: int
    remembered: float
    withheld: float
    attainable_gain: float
    error: float
    recovery: float
    true_distance: float
    global_stop_test: bool
    diagnosis: Diagnosis
    # With [privacy].
    secure_sums: SecureSums
    epsilon: float
    delta: float
    # Of tasks.
    classifier: ClassifierFacts
    pictures: dict[str, str]
    picture_metrics: dict[str, Any]
