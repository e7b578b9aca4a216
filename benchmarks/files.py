"""Reading tables beside pandas' own call, and the time and memory of sharding large arrays."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from benchmarks.common import arguments, best_time, measure_command, publish
from ddl_mpi.readers.reader import read_samples
from ddl_mpi.readers.samples import Reading


def tables(folder: Path) -> list[dict]:
    rows = []
    for count, width, is_log in (
        (1_000, 20, False),
        (2_000, 1_024, False),
        (100_000, 20, False),
        (300_000, 4, True),
    ):
        path = folder / "table.csv"
        frame = pd.DataFrame(np.random.default_rng(0).normal(size=(count, width)).round(5)).add_prefix("f")
        if is_log:
            frame["time"] = pd.date_range("2024-01-01", periods=count, freq="s")
            frame["sensor"] = np.resize(["north", "south"], count)
        frame.to_csv(path, index=False)
        library, _ = best_time(partial(pd.read_csv, path), 5)
        ours, values = best_time(lambda path=path: read_samples([path], Reading()).whole(), 5)
        np.testing.assert_allclose(values, frame.iloc[:, :width])
        name = f"{count:,} x {width}" + (", with times and names" if is_log else "")
        rows.append({"table": name, "pandas s": library, "ddl-mpi s": ours, "ratio": ours / library})
    return rows


def sharding(folder: Path) -> list[dict]:
    rows = []
    block = np.random.default_rng(0).random((100_000, 64), np.float32)
    for count in (400_000, 4_000_000):
        with h5py.File(folder / "big.h5", "w") as file:
            dataset = file.create_dataset("X", (count, 64), np.float32)
            for start in range(0, count, len(block)):
                dataset[start : start + len(block)] = block
        words = ["shard", folder / "big.h5", "--out", folder / "shards", "--nodes", 30, "--overwrite"]
        seconds, peak = measure_command([sys.executable, "-m", "ddl_mpi", *words])
        rows.append(
            {"samples of 64": count, "file MB": count * 256 // 10**6, "seconds": seconds, "peak MB": peak}
        )
    return rows


if __name__ == "__main__":
    arguments(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        publish("files-tables", tables(Path(scratch)))
        publish("files-sharding", sharding(Path(scratch)))
