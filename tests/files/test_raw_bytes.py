"""A centre would get the pixels or readings, and not the samples that were cut from them."""

import numpy as np
import pytest
from PIL import Image

from ddl_mpi.cli.main import main
from ddl_mpi.runtime.world import World
from ddl_mpi.storage.shards import open_shard
from ddl_mpi.tasks.images.inpainting import run_inpainting
from ddl_mpi.tasks.images.training import picture_config

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 40), np.uint8)


@pytest.mark.parametrize(
    ("arguments", "size"),
    [
        ("a.png b.png", 2 * 30 * 40),
        ("a.png b.png --nodes 3", 2 * 30 * 40),
        ("series.npy --window 20 --nodes 3", 500 * 2 * 4),
        ("series.npy --window 20 --each-column", 500 * 2 * 4),
        ("series.npy --window 20 --step 100", 5 * 20 * 2 * 4),
    ],
)
def test_shards_know_what_they_were_cut_from(tmp_path, monkeypatch, arguments, size):
    monkeypatch.chdir(tmp_path)
    for name in ("a.png", "b.png"):
        Image.fromarray(PIXELS).save(name)
    np.save("series.npy", np.random.default_rng(0).normal(size=(500, 2)))
    assert main(["shard", *arguments.split(), "--out", "shards"]) == 0
    total = sum(open_shard(path).bytes_to_pool for path in tmp_path.glob("shards/*.h5"))
    assert total == pytest.approx(size, abs=2)


def test_a_picture_task_counts_its_pictures():
    config = picture_config(atoms=32, iterations=1)
    outcome = run_inpainting(PIXELS, PIXELS < 20, [PIXELS, PIXELS], None, config, World())
    assert outcome.learned.summary["centre"]["bytes_sent"] == 30 * 40
