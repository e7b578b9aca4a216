"""What a run folder keeps of a picture task: scores, and previews for the report."""

from dataclasses import replace

import numpy as np

from ddl_mpi import metrics
from ddl_mpi.readers.pictures import write_picture
from ddl_mpi.readers.pixels import Picture, to_values
from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.runtime.world import World
from ddl_mpi.tasks.images.inputs import Range, brightness, known_values
from ddl_mpi.tasks.images.pyramid import reduce
from ddl_mpi.tasks.images.training import Outcome

PREVIEWS = "previews"
_PREVIEW_SIDE = 1200


def score(outcome: Outcome, reference: Picture | None, as_fusion: bool) -> dict[str, float]:
    scores = outcome.compute_fusion_scores() if as_fusion else {}
    if reference is not None:
        result = outcome.to_image(outcome.values)
        is_valid = known_values(reference) & known_values(result) & np.isfinite(result.values)
        reference = replace(reference, masked=~is_valid)
        scores["PSNR"] = metrics.psnr(reference, result)
        if min(reference.values.shape[:2]) >= metrics.SSIM_WINDOW:
            scores["SSIM"] = metrics.ssim(reference, result)
    return scores


def store_run(folder: RunFolder, outcome: Outcome) -> None:
    """Call on the root alone."""
    if outcome.learned is None:
        return
    captions = [f"Source {number}" for number in range(1, len(outcome.before) + 1)]
    shown = dict(zip(captions if len(captions) > 1 else ["Before"], outcome.before, strict=True))
    names = {}
    for caption, values in (shown | {"After": outcome.values}).items():
        names[caption] = f"{PREVIEWS}/{caption.lower().replace(' ', '-')}.png"
        write_picture(
            folder.path / names[caption], _preview(*map(outcome.to_image, (values, outcome.values)))
        )
    outcome.learned.summary |= {"pictures": names, "picture_metrics": outcome.facts}
    folder.save(World(), outcome.learned)


def _preview(shown: Picture, final: Picture) -> Picture:
    """8-bit pictures are shown as they are, and deeper ones on the result's range. No-data is black."""
    is_deep = shown.values.dtype == final.values.dtype != np.uint8 and known_values(final).any()
    scale = Range.of(final.values, known_values(final)) if is_deep else None
    pixels = np.nan_to_num(scale.to_pixels(shown.values, known_values(shown)) if scale else shown.pixels)
    if pixels.shape[2] != 3:
        pixels = brightness(pixels)[..., None]
    while max(pixels.shape) > _PREVIEW_SIDE:
        pixels = reduce(pixels)
    return Picture(to_values(pixels, np.uint8))
