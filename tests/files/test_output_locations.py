"""No output is written where it would later be read as an input."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ddl_mpi import DistributedKSVD, InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROWS = np.random.default_rng(0).laplace(size=(200, 6))
ENCODE = "encode tables --dictionary atoms.npy --sparsity 2"
MESSAGE = "would later be read as a shard"


@pytest.fixture(autouse=True)
def write_inputs(command):
    Path("tables").mkdir()
    Path("images").mkdir()
    for index, rows in enumerate(np.split(ROWS, 2)):
        pd.DataFrame(rows).add_prefix("x").assign(label=rows[:, 0] > 0).to_csv(f"tables/{index}.csv")
        Image.fromarray((rows[:96].reshape(24, 24) * 9 % 256).astype(np.uint8)).save(f"images/{index}.png")
    np.save("atoms.npy", ROWS[:8])
    Path("run.toml").write_text("iterations = 2\n")
    command("shard tables --out shards")
    Path("shards").copy("unindexed")
    Path("unindexed/shards.json").unlink()
    Path("link").symlink_to("shards")


def list_visible_files():
    return {path for path in Path().rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    "command_line",
    [
        "run run.toml --out run --set record=shards",
        "run run.toml --out run --set record=link",
        "run run.toml --out run --set record=unindexed --set data.path=unindexed",
        "run run.toml --out shards --set data.source=synthetic",
        "study run.toml --out study --set record=unindexed --set data.path=unindexed",
        "classify fit unindexed --out model --set record=unindexed",
        "classify fit unindexed --out unindexed",
        "classify fit tables --out tables",
        "shard tables --out tables",
        f"{ENCODE} --out shards/codes.h5",
        f"{ENCODE} --out tables/codes.npz",
        f"{ENCODE} --out codes.npz --scores tables/scores.csv",
        "fuse images --out images/fused.png",
    ],
)
def test_output_among_inputs_is_rejected_before_any_file_is_written(command, command_line):
    before = list_visible_files()
    assert MESSAGE in command(command_line, 2)
    assert list_visible_files() == before


def test_recording_is_accepted_in_subdirectory_but_not_among_results(command):
    command("run run.toml --out run --set record=shards/messages")
    assert MESSAGE in command("update run shards --out updated --set record=shards", 2)
    assert "reserved" in command("run run.toml --out other --set record=other/nodes", 2)
    command("run run.toml --out other")


def test_estimator_rejects_output_among_shards():
    with pytest.raises(InputError, match=MESSAGE):
        DistributedKSVD(max_iter=2, settings={"record": "unindexed"}).fit("unindexed")
    with pytest.raises(InputError, match=MESSAGE):
        DistributedKSVD(max_iter=2).fit("unindexed", out="unindexed")
    with pytest.raises(InputError, match=MESSAGE):
        DistributedKSVD(max_iter=2).fit("shards").save("shards/model.h5")
