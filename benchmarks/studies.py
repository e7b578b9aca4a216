"""What a study costs beyond its learning, and how long reports take."""

import sys
import tempfile
from pathlib import Path

from benchmarks.common import arguments, measure_command, publish

PROGRAM = [sys.executable, "-m", "ddl_mpi"]
RUN = """iterations = 10
network = {{ topology = "random", nodes = {} }}
data = {{ source = "synthetic", samples = 100 }}
"""
SWEEP = '[sweep]\nmethod.name = ["block-admm", "diffusion"]\nfaults.link_loss = [0, 0.1, 0.2, 0.3, 0.4]\n'
SETTINGS = 10


def main() -> None:
    arguments(__doc__).parse_args()
    rows = []

    def measure(work: str, *words: object, trials: int = 0) -> None:
        seconds, megabytes = measure_command([*PROGRAM, *words])
        rows.append({"work": work, "seconds": seconds, "MB": megabytes})
        if trials:
            rows[-1]["seconds per trial"] = seconds / trials

    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "config.toml")
        for nodes in (6, 30, 1000):
            config.write_text(RUN.format(nodes))
            out = Path(scratch, f"run-{nodes}")
            measure(f"run, {nodes:,} nodes", "run", config, "--out", out, trials=1)
            measure("its report", "report", out)
        config.write_text(RUN.format(6) + SWEEP)
        for seeds in (5, 50):
            out, trials = Path(scratch, f"study-{seeds}"), SETTINGS * seeds
            words = ("study", config, "--out", out, "--set", f"study.seeds={seeds}")
            measure(f"study of {trials} trials, 6 nodes", *words, trials=trials)
            measure("the same, when finished", *words)
            measure("its report", "report", out)
    publish("studies", rows)


if __name__ == "__main__":
    main()
