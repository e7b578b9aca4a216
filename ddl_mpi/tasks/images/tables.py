"""The paper's Table I (inpainting) and Table II (fusion), on any pictures."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from ddl_mpi import metrics
from ddl_mpi.config.schema import Config
from ddl_mpi.readers.pixels import to_pixels, to_values
from ddl_mpi.runtime.world import World
from ddl_mpi.tasks.images.fusion import run_fusion
from ddl_mpi.tasks.images.inpainting import Site, load_damaged, run_inpainting
from ddl_mpi.tasks.images.inputs import PictureLike
from ddl_mpi.tasks.images.training import Outcome, picture_config

# Label, rule, learner. The last two rows tell the rule's part in a lead from the dictionary's.
_FUSIONS = (
    ("Network", "auto", None),
    ("K-SVD, pooled", "codes", "ksvd"),
    ("MOD, pooled", "codes", "mod"),
    ("Wavelet", "wavelet", None),
    ("HOSVD", "hosvd", None),
    ("Laplacian pyramid", "pyramid", None),
    ("Network's dictionary, K-SVD's rule", "codes", None),
    ("K-SVD's dictionary, network's rule", "auto", "ksvd"),
)


@dataclass
class Table:
    rows: list[dict[str, Any]] = field(default_factory=list)
    """Each has "method", its scores, and "seconds"."""
    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    pictures: dict[str, np.ndarray] = field(default_factory=dict)
    """By method. All pictures are H x W x C, in the number type of the inputs."""
    dictionaries: dict[str, np.ndarray] = field(default_factory=dict)

    def add(self, method: str, outcome: Outcome, began: float, **scores: float) -> None:
        self.rows.append({"method": method, **scores, "seconds": time.perf_counter() - began})
        self.pictures[method] = outcome.values
        if outcome.learned:
            self.dictionaries[method] = outcome.learned.model


def biharmonic(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """scikit-image's inpainting, which needs no dictionary."""
    from skimage.restoration import inpaint_biharmonic

    pixels = to_pixels(values) * known[..., None]
    return to_values(inpaint_biharmonic(pixels, ~known, channel_axis=2), values.dtype)


def _with_method(config: Config, name: str) -> Config:
    return msgspec.structs.replace(config, method=picture_config(method=name).method)


def inpainting_table(
    original: PictureLike, mask: PictureLike, sites: Sequence[Site], **options: Any
) -> Table:
    """Table I: PSNR and SSIM with all sites, pooled K-SVD and MOD, each site alone, and biharmonic.

    `options` are those of `inpaint`.
    """
    config = picture_config(**options)
    picture, missing = load_damaged(original, mask, 1)
    known = ~missing.max(axis=2)
    table = Table(inputs={"Original": picture.values, "Damaged": picture.values * known[..., None]})

    def score(method: str, outcome: Outcome, began: float) -> None:
        pair = picture, replace(picture, values=outcome.values)
        table.add(method, outcome, began, PSNR=metrics.psnr(*pair), SSIM=metrics.ssim(*pair))

    runs = [("Network, all sites", sites, config)]
    runs.append(("K-SVD, pooled", sites, _with_method(config, "ksvd")))
    runs.append(("MOD, pooled", sites, _with_method(config, "mod")))
    runs += [(f"Site {number} alone", [site], config) for number, site in enumerate(sites, 1)]
    for method, nodes, how in runs:
        began = time.perf_counter()
        score(method, run_inpainting(table.inputs["Damaged"], ~known, nodes, None, how, World()), began)
    began = time.perf_counter()
    score("Biharmonic", Outcome(replace(picture, values=biharmonic(picture.values, known))), began)
    return table


def fusion_table(sources: Sequence[PictureLike], **options: Any) -> Table:
    """Table II: QABF, EN and OCE of the paper's six methods, then of two crosses between them.

    `sources` are the pictures, or one with several bands. `options` are those of `fuse`.
    """
    config, table = picture_config(**options), Table()
    for method, rule, learner in _FUSIONS:
        began = time.perf_counter()
        outcome = run_fusion(sources, rule, _with_method(config, learner) if learner else config, World())
        table.add(method, outcome, began, **outcome.compute_fusion_scores())
        table.inputs = {f"Source {number}": values for number, values in enumerate(outcome.before, 1)}
    return table
