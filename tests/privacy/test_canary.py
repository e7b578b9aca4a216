"""One rank holds a record of unique values. Nothing that other ranks receive, print or store may show it."""

import pickle
import re
from pathlib import Path

import h5py
import msgspec
import numpy as np
import pandas as pd
import pytest
import tifffile

from ddl_mpi import DistributedKSVD, InputError
from ddl_mpi.cli.main import main
from ddl_mpi.network.recording import read_messages
from ddl_mpi.runtime import world as world_module
from tests.learning.helpers import mixtures, unit

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.filterwarnings("ignore::UserWarning")]

FEATURE_COUNT = 12
CANARY = np.round(np.random.default_rng(1).uniform(500, 999, FEATURE_COUNT), 4) * ([1, -1, -1] * 4)
# The values, and the statistics from which the record's norm would follow.
SECRETS = np.abs(
    [*CANARY, CANARY @ CANARY, np.linalg.norm(CANARY), np.mean(CANARY**2), np.mean(CANARY**2) ** 0.5]
)
CONFIG = 'iterations = 6\nrecord = "messages"\n[model]\natoms = 16\nsparsity = 2\n'


def make_samples(seed):
    atoms = unit(np.random.default_rng(0).standard_normal((16, FEATURE_COUNT)))
    return mixtures(atoms, 2, 200, np.random.default_rng(seed))


def repeat_canary(count):
    return CANARY * (1 + 1e-6 * np.random.default_rng(0).standard_normal((count, FEATURE_COUNT)))


VALID_SAMPLES = {
    "among-others": np.vstack([CANARY, make_samples(9)]),
    "alone": CANARY[None],
    "repeated-alone": repeat_canary(40),
    "repeated-among-others": np.vstack([repeat_canary(40), make_samples(9)]),
}
INVALID_SAMPLES = {
    "one-dimensional": (CANARY, "2D"),
    "series": (pd.Series(CANARY), "dimension"),
    "complex": (repeat_canary(3) + 1j, "[Cc]omplex"),
    "text": (np.char.add(repeat_canary(3).astype(str), " kPa"), "string"),
    "objects": (np.char.add(repeat_canary(3).astype(str), " kPa").astype(object), "string"),
    "ragged": ([list(CANARY), list(CANARY[1:])], "shape"),
    "nested": ([[[CANARY[0], [CANARY[1]]]]], "shape"),
    "scalar": (CANARY[0], "node"),
    "infinite": (np.vstack([CANARY, np.full(FEATURE_COUNT, np.inf)]), "infinity at row 1"),
    "transposed": (repeat_canary(30).T, "30 features"),
}


def find_canary(value):
    """The kinds of evidence in a nested value: a stored float, a printed number, or a parallel row."""
    if isinstance(value, bytes):
        patterns = [np.array(number, dtype).tobytes() for number in CANARY for dtype in ("f4", "f8")]
        return {"bytes"} if any(pattern in value for pattern in patterns) else set()
    if isinstance(value, str | Exception):
        return find_canary(np.array(re.findall(r"\d+\.\d+(?:e[-+]\d+)?", str(value)), float))
    if isinstance(value, dict):
        return find_canary(list(value.items()))
    if isinstance(value, msgspec.Struct):
        return find_canary(msgspec.structs.astuple(value))
    if isinstance(value, list | tuple | set):
        return set().union(*map(find_canary, value))
    if not (isinstance(value, float | np.ndarray | np.floating) and np.asarray(value).dtype.kind in "fc"):
        return set()
    numbers = np.nan_to_num(np.real(value), posinf=0, neginf=0).astype(float).ravel()
    evidence = {"value"} if np.isclose(np.abs(numbers[:, None]), SECRETS, rtol=5e-6).any() else set()
    rows = numbers[: len(numbers) // FEATURE_COUNT * FEATURE_COUNT].reshape(-1, FEATURE_COUNT)
    is_parallel = np.abs(rows @ unit(CANARY)) > 0.99 * np.linalg.norm(rows, axis=1)
    return evidence | ({"direction"} if is_parallel.any() else set())


def read_output(path):
    content = [path.read_bytes()]
    if path.suffix != ".h5":
        return [*content, content[0].decode(errors="replace")]

    def append_content(name, item):
        content.extend([dict(item.attrs), item[()] if isinstance(item, h5py.Dataset) else None])

    with h5py.File(path) as file:
        append_content("/", file)
        file.visititems(append_content)
        if "run" in file:
            content.append(msgspec.msgpack.decode(file["run"][()].tobytes()))
    return content + [message.values for message in read_messages(path)] if "rank" in path.name else content


class Audit:
    """Collects what the ranks without the canary receive and print, and the files that the job writes."""

    def __init__(self, comm, capsys):
        self.comm, self.capsys, self.received = comm, capsys, []
        self.owner_rank = comm.size - 1

    @property
    def is_owner(self):
        return self.comm.rank == self.owner_rank

    def select_samples(self, owner_samples):
        return owner_samples if self.is_owner else make_samples(self.comm.rank)

    def write_shard(self, samples, directory="inputs"):
        Path(directory).mkdir(exist_ok=True)
        with h5py.File(f"{directory}/node-{self.comm.rank}.h5", "w") as file:
            file["Y"] = samples

    def run_command(self, command_line):
        self.comm.Barrier()
        return main(command_line.split())

    def collect_evidence(self):
        self.comm.Barrier()
        outputs = [path for path in Path().rglob("*") if path.is_file() and "inputs" not in path.parts[0]]
        seen = [self.received, pickle.dumps(self.received), *self.capsys.readouterr()]
        own = set() if self.is_owner else find_canary([seen, [read_output(path) for path in outputs]])
        return set().union(*self.comm.allgather(own))


@pytest.fixture
def audit(tmp_path, monkeypatch, capsys):
    from mpi4py import MPI

    from ddl_mpi.runtime.mpi import MpiWorld

    audit = Audit(MPI.COMM_WORLD, capsys)
    monkeypatch.chdir(audit.comm.bcast(tmp_path))
    if not audit.comm.rank:
        Path("run.toml").write_text(CONFIG + '[data]\npath = "inputs"\n')

    def record_result(collective):
        def call(*args):
            audit.received.append(result := collective(*args))
            return result

        return call

    for name in ("allgather", "gather", "broadcast", "maximum", "pass_on"):
        monkeypatch.setattr(MpiWorld, name, record_result(getattr(MpiWorld, name)))
    audit.comm.Barrier()
    return audit


@pytest.mark.parametrize("kind", VALID_SAMPLES)
def test_python_fit_and_partial_fit_hide_canary(audit, kind):
    samples = audit.select_samples(VALID_SAMPLES[kind])
    model = DistributedKSVD(16, 2, settings={"record": "messages"})
    model.fit(samples, comm=audit.comm, out="run").partial_fit(samples, comm=audit.comm)
    if not audit.comm.rank:
        model.save("saved.h5")
    assert audit.collect_evidence() == set()


@pytest.mark.parametrize("kind", INVALID_SAMPLES)
def test_python_error_names_cause_without_canary(audit, kind):
    samples, cause = INVALID_SAMPLES[kind]
    with pytest.raises(InputError, match=cause) as raised:
        DistributedKSVD(16, 2).fit(audit.select_samples(samples), comm=audit.comm)
    assert f"node {audit.owner_rank}" in str(raised.value)
    audit.received.append(raised.value)
    assert audit.collect_evidence() == set()


def test_invalid_dict_init_hides_canary(audit):
    model = DistributedKSVD(dict_init=CANARY if audit.is_owner else np.eye(FEATURE_COUNT))
    with pytest.raises(InputError, match=r"dict_init.*2D"):
        model.fit(make_samples(0), comm=audit.comm)
    assert audit.collect_evidence() == set()


@pytest.mark.parametrize("kind", ["alone", "repeated-among-others"])
@pytest.mark.parametrize(
    "method", ["block-tree", "block-push", "walk", "atom-admm", "cloud-ksvd", "diffusion", "local"]
)
def test_run_hides_canary(audit, method, kind):
    audit.write_shard(audit.select_samples(VALID_SAMPLES[kind]))
    options = "--set method.rounds=3 --set iterations=2" * (method in ("atom-admm", "cloud-ksvd"))
    assert audit.run_command(f"run run.toml --out run --set method.name={method} {options}") in (0, 1)
    assert audit.collect_evidence() == set()


@pytest.mark.parametrize("key", ["secure_sums=true", "epsilon=1"])
def test_run_with_privacy_keys_hides_canary(audit, key):
    audit.write_shard(audit.select_samples(VALID_SAMPLES["repeated-among-others"]))
    for copy in range(2):  # a secure sum needs four nodes
        with h5py.File(f"inputs/node-{audit.comm.rank}-{copy}.h5", "w") as file:
            file["Y"] = make_samples(20 + 2 * audit.comm.rank + copy)
    assert audit.run_command(f"run run.toml --out run --set privacy.{key}") == 0
    assert audit.collect_evidence() == set()


@pytest.mark.parametrize("kind", ["alone", "among-others"])
def test_update_hides_canary(audit, kind):
    audit.write_shard(make_samples(audit.comm.rank))
    audit.write_shard(audit.select_samples(VALID_SAMPLES[kind]), "new-inputs")
    assert audit.run_command("run run.toml --out run") == 0
    assert audit.run_command("update run new-inputs --out updated") == 0
    assert audit.collect_evidence() == set()


def test_rejected_magnitude_hides_canary(audit, monkeypatch):
    monkeypatch.setitem(globals(), "SECRETS", 1e20 * SECRETS)
    audit.write_shard(audit.select_samples(1e20 * VALID_SAMPLES["among-others"]))
    assert audit.run_command("run run.toml --out run --set method.name=diffusion") == 2
    assert audit.collect_evidence() == set()


def write_table(audit, kind):
    table = pd.DataFrame(audit.select_samples(VALID_SAMPLES["among-others"])).add_prefix("x")
    table["label"] = np.arange(len(table)) % 2
    if audit.is_owner and kind == "unit-in-cell":
        table["x0"] = [f"{CANARY[0]} kPa", *table["x0"][1:]]
    elif audit.is_owner and kind == "measurements-as-labels":
        table["label"] = table["x0"]
    Path("inputs").mkdir(exist_ok=True)
    table.to_csv(f"inputs/site-{audit.comm.rank}.csv", index=False)


@pytest.mark.parametrize(
    ("kind", "status"), [("valid", 0), ("unit-in-cell", 2), ("measurements-as-labels", 2)]
)
def test_classify_hides_canary(audit, kind, status):
    write_table(audit, kind)
    options = "--set method.n_components=40 --set record=messages"
    assert audit.run_command(f"classify fit inputs --out model {options}") == status
    if not status:
        assert audit.run_command("classify score inputs --model model") == 0
    assert audit.collect_evidence() == set()


@pytest.mark.parametrize("command", ["shard", "encode --dictionary inputs/atoms.npy", "classify fit --pool"])
def test_error_on_root_hides_canary(audit, command):
    audit.owner_rank = 0
    write_table(audit, "unit-in-cell")
    if audit.is_owner:
        np.save("inputs/atoms.npy", np.eye(FEATURE_COUNT))
    assert audit.run_command(f"{command} inputs/site-0.csv --out result.npz") == 2
    assert audit.collect_evidence() == set()


@pytest.mark.parametrize(("last_pixel", "status"), [(0, 0), (np.inf, 2)])
def test_inpaint_hides_training_pixels(audit, last_pixel, status):
    image = np.random.default_rng(audit.comm.rank).random((32, 32), np.float32)
    if audit.is_owner:
        image[5, :FEATURE_COUNT], image[-1, -1] = CANARY, last_pixel
    Path("inputs").mkdir(exist_ok=True)
    tifffile.imwrite(f"inputs/site-{audit.comm.rank}.tif", image)
    if not audit.comm.rank:
        tifffile.imwrite("inputs/mask.tif", np.eye(32, dtype=np.uint8))
    sites = " ".join(f"inputs/site-{rank}.tif" for rank in range(audit.comm.size))
    options = "--atoms 16 --patch 4 --iterations 3 --run-dir run --out result.tif"
    assert (
        audit.run_command(f"inpaint inputs/site-0.tif --mask inputs/mask.tif --train {sites} {options}")
        == status
    )
    assert audit.collect_evidence() == set()


@pytest.mark.parametrize(
    ("key", "expected"),
    [("method.name=ksvd", {"bytes", "value", "direction"}), ("method.min_samples=1", {"value"})],
)
def test_audit_finds_canary_without_disclosure_control(audit, key, expected):
    audit.write_shard(audit.select_samples(VALID_SAMPLES["alone"]))
    assert audit.run_command(f"run run.toml --out run --set {key}") == 0
    assert audit.collect_evidence() >= expected


def test_audit_finds_canary_in_unredacted_error(audit, monkeypatch):
    monkeypatch.setattr(world_module, "redact_error", lambda error, rank: error)
    write_table(audit, "unit-in-cell")
    assert audit.run_command("classify fit inputs --out model") == 2
    assert audit.collect_evidence() == {"value"}
