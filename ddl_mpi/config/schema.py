"""The keys of a config, their defaults and their limits."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from ddl_mpi.network.faults import FaultSettings
from ddl_mpi.network.settings import NetworkSettings
from ddl_mpi.privacy.settings import PrivacySettings

MAX_FEATURES = 16_384
MAX_ATOMS = 16_384

_Count = Annotated[int, Meta(ge=1)]
_Atoms = Annotated[int, Meta(ge=1, le=MAX_ATOMS)]
_Size = Annotated[int, Meta(ge=0, le=10**9)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Gain = Annotated[float, Meta(ge=0, le=1e100)]
_Ratio = Annotated[float, Meta(ge=1, le=1e100)]
_Nodes = tuple[Annotated[int, Meta(ge=0)], ...]


class DataSettings(Struct, frozen=True, kw_only=True):
    source: Literal["shards", "synthetic", "images"] = "shards"
    path: str | list[str] | None = None
    truth: str | None = None
    allow_missing: bool = False
    # For "synthetic".
    features: Annotated[int, Meta(ge=1, le=MAX_FEATURES)] = 20
    samples: _Size | list[_Size] = 1000
    atoms: _Atoms | None = None
    sparsity: _Count | None = None
    groups: _Count = 1
    snr_db: Annotated[float, Meta(ge=-100, le=400)] | None = None
    # Harder kinds of synthetic data: their atoms, their codes, and what spoils the samples.
    positive_atoms: bool = False
    spectrum_ratio: _Ratio = 1.0
    units_ratio: _Ratio = 1.0
    common_part: _Gain = 0.0
    coefficients: Literal["uniform", "cauchy"] = "uniform"
    positive_codes: bool = False
    group_share: _Share = 0.8
    imbalance: _Share = 0.0
    outliers: _Share = 0.0
    outlier_gain: _Gain = 50.0
    loud_nodes: _Nodes = ()
    loud_gain: _Gain = 10.0
    noise_nodes: _Nodes = ()
    noise_gain: _Gain = 10.0
    spiky_nodes: _Nodes = ()
    spikes: _Share = 0.01
    spike_gain: _Gain = 30.0
    # For "images".
    patch: Annotated[int, Meta(ge=2, le=64)] = 8
    step: _Count = 2
    grey: bool = False


class ModelSettings(Struct, frozen=True, kw_only=True):
    atoms: _Atoms | None = None
    sparsity: Annotated[int, Meta(ge=1, le=1024)] | None = None
    start: str = "dct"
    remembered: Annotated[float, Meta(ge=0, le=1e300)] | None = None
    coder: Literal["omp", "lasso"] = "omp"
    alpha: Annotated[float, Meta(gt=0, le=1e300)] | None = None
    positive: bool = False


class CheckpointSettings(Struct, frozen=True, kw_only=True):
    enabled: bool = True
    seconds: Annotated[float, Meta(ge=0)] | None = None


class BudgetSettings(Struct, frozen=True, kw_only=True):
    bytes: Annotated[float, Meta(gt=0, le=1e300)] | None = None
    joules: Annotated[float, Meta(gt=0, le=1e300)] | None = None


class Config(Struct, frozen=True, kw_only=True):
    """Make one with `parse_config` or `load_config`, which check it."""

    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    iterations: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    tolerance: Annotated[float, Meta(gt=0, le=1)] = 1e-5
    observe: bool = True
    observed_nodes: _Count = 64
    observed_samples: _Count | None = None
    record: str | None = None
    """A folder for files of all messages."""
    network: NetworkSettings = NetworkSettings()
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    method: dict[str, Any] = field(default_factory=dict)
    """`name`, and the keys of that method's own `Settings`."""
    faults: FaultSettings = FaultSettings()
    privacy: PrivacySettings = PrivacySettings()
    budget: BudgetSettings = BudgetSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
