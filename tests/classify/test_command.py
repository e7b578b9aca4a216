import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix

from ddl_mpi import LocalityADLClassifier
from ddl_mpi.storage.shards import write_shard

NAMES = np.array(["=1+1", *"bcdefghij"])
SMALL = "--set method.n_components=120"


@pytest.fixture(autouse=True)
def files(command, digits):
    for name, samples, labels in (("train", *digits[:2]), ("test", *digits[2:])):
        pd.DataFrame(samples).add_prefix("p").assign(digit=NAMES[labels]).to_csv(f"{name}.csv", index=False)


def test_fit_predict_and_score_match_python(command, digits):
    command(f"classify fit train.csv --out run {SMALL}")
    expected = LocalityADLClassifier(120).fit(digits[0], NAMES[digits[1]])
    assert np.array_equal(LocalityADLClassifier.load("run").coef_, expected.coef_)
    predicted = expected.predict(digits[2])

    pd.read_csv("test.csv").iloc[:, ::-1].assign(extra=1).to_csv("shuffled.csv", index=False)
    command("classify predict shuffled.csv --model run --out labels.csv")
    assert pd.read_csv("labels.csv")["label"].tolist() == np.char.replace(predicted, "=", "'=").tolist()

    assert f"Accuracy: {np.mean(predicted == NAMES[digits[3]]):.2%}" in command(
        "classify score test.csv --model run"
    )
    command("classify score train.csv --model run/classifier.h5 --run-dir run")
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["classification"]["files"] == ["train.csv"]
    assert summary["earlier_classifications"][0]["classes"] == NAMES.tolist()
    assert (
        summary["earlier_classifications"][0]["confusion"]
        == confusion_matrix(NAMES[digits[3]], predicted).tolist()
    )


def test_ranks_give_the_same_bits_without_scikit_learn(command, ddl, tmp_path):
    command("shard train.csv --label digit --nodes 3 --out shards")
    command(f"classify fit shards --out alone {SMALL}")
    program = "import sys; sys.modules['sklearn'] = None; from ddl_mpi.cli.main import main; sys.exit(main())"
    options = {"ranks": 2, "cwd": tmp_path, "program": ("-c", program)}
    assert "Consensus: 3 nodes" in ddl(*f"classify fit shards --out ranks {SMALL}".split(), **options).stdout
    assert np.array_equal(*(LocalityADLClassifier.load(run).coef_ for run in ("alone", "ranks")))
    scores = ddl("classify", "score", "shards", "--model", "ranks", **options).stdout
    assert scores == command("classify score shards --model alone")


def test_nodes_may_differ_in_the_type_of_their_labels(command, digits):
    for node, labels in enumerate(
        (digits[1][:300], np.where(digits[1][300:] == 9, "nine", digits[1][300:].astype(str)))
    ):
        write_shard(Path(f"shards/{node}.h5"), [digits[0][300 * node :][:300]], 64, float, labels)
    command(f"classify fit shards --out run {SMALL}")
    assert LocalityADLClassifier.load("run").classes_.tolist() == [*"0123456789", "nine"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("fit bare.npy --out new", "no labels"),
        ("fit train.csv --label p0 --out new", "only one class"),
        ("fit train.csv --out run", "--overwrite"),
        ("fit train.csv test.csv --out new --set method.form=paper", "--pool"),
        ("fit train.csv --out new --set method.alpa=1", "method.alpha"),
        ("predict bare.npy --model run --out labels.csv", "5 features, but the model has 64"),
        ("predict test.csv --model run --out test.csv --overwrite", "input"),
        ("score test.csv --model run/details.h5", "not a classifier"),
        ("score test.csv --model run --run-dir absent", "absent"),
    ],
)
def test_bad_input(command, words, message):
    np.save("bare.npy", np.eye(5))
    command(f"classify fit train.csv --out run {SMALL}")
    assert message in command(f"classify {words}", 2)
