"""`DistributedKSVD` inside a user's MPI script. Run by `make test-mpi`."""

import signal

import numpy as np
import pandas as pd
import pytest

import ddl_mpi

pytestmark = pytest.mark.mpi(min_size=2)


@pytest.fixture
def comm():
    from mpi4py import MPI

    backwards = MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank)
    yield backwards
    backwards.Free()


def samples(node):
    return np.random.default_rng(node).standard_normal((100 + node, 6))


def learner(**params):
    return ddl_mpi.DistributedKSVD(**{"n_components": 8, "n_nonzero_coefs": 2, "max_iter": 4} | params)


def test_gives_the_serial_bits_and_leaves_the_script_as_it_was(comm):
    handlers = [signal.getsignal(number) for number in signal.Signals]
    # A receive that matches anything would steal the library's messages, if they shared a communicator.
    waiting = comm.irecv()
    model = learner().fit(samples(comm.rank), comm=comm)
    assert not waiting.Test()
    comm.Barrier()
    comm.send("mine", (comm.rank + 1) % comm.size)
    assert waiting.wait() == "mine"
    assert [signal.getsignal(number) for number in signal.Signals] == handlers
    alone = learner().fit([samples(node) for node in range(comm.size)])
    assert np.array_equal(model.components_, alone.components_)


@pytest.mark.parametrize("params", [{}, {"coder": "lasso", "positive": True, "allow_missing": True}])
def test_a_stream_gives_the_serial_bits(comm, params):
    together, alone = learner(**params), learner(**params)
    for call, length in enumerate((100, 100, 20, 20)):
        pieces = [samples(10 * call + node)[:length] for node in range(comm.size)]
        pieces[0][0, 0] = np.nan if params else 1
        together.partial_fit(pieces[comm.rank], comm=comm)
        assert np.array_equal(together.components_, alone.partial_fit(pieces).components_)


@pytest.mark.parametrize("params", [{}, {"method": "block-tree", "settings": {"privacy.secure_sums": True}}])
def test_idle_ranks_give_the_serial_statistics(comm, params):
    together, alone = learner(**params), learner(**params)
    for call, idle_count in enumerate((0, 2, 2 * comm.size, 0)):
        shards = [samples(10 * call + node)[:150] * (node >= idle_count) for node in range(2 * comm.size)]
        together.partial_fit(shards[2 * comm.rank : 2 * comm.rank + 2], comm=comm)
        assert np.array_equal(together.components_, alone.partial_fit(shards).components_)
    assert np.array_equal(together._statistics.weights, alone._statistics.weights)


def test_a_rank_may_bring_several_shards_or_an_empty_one(comm):
    shards = [samples(node)[: 1000 * (node != 1)] for node in range(2 * comm.size)]
    model = learner().fit(shards[2 * comm.rank : 2 * comm.rank + 2], comm=comm)
    assert np.array_equal(model.components_, learner().fit(shards).components_)


def test_ranks_match_their_columns_by_name(comm):
    table = pd.DataFrame(samples(comm.rank), columns=list("abcdef"))
    model = learner().fit(table.iloc[:, :: -1 if comm.rank % 2 else 1], comm=comm)
    alone = learner().fit([samples(node) for node in range(comm.size)])
    assert np.array_equal(model.components_, alone.components_)
    assert model.feature_names_in_.tolist() == list("abcdef")


def test_ranks_outside_the_communicator_take_no_part(comm):
    half = comm.Split(comm.rank % 2)
    if comm.rank % 2 == 0:
        assert learner().fit(samples(half.rank), comm=half).summary_["nodes"] == half.size
    half.Free()


def test_ranks_without_a_seed_agree_on_one(comm):
    model = learner(random_state=None, topology="random").fit(samples(comm.rank), comm=comm)
    assert len(set(comm.allgather(model.components_.tobytes()))) == 1


@pytest.mark.parametrize(
    ("spoil", "params", "message"),
    [
        (lambda rows: rows * np.nan, {}, "node 1.*NaN"),
        (lambda rows: None, {}, "node 1"),
        (lambda rows: rows.rename(columns={"a": "z"}), {}, "different columns"),
        (lambda rows: rows.to_numpy()[:, 1:], {}, "5 features|has 5"),
        (lambda rows: [rows, rows], {}, "same number of shards"),
        (lambda rows: rows, {"n_components": 9}, "n_components = 8 on rank 0, but 9 on rank 1"),
    ],
)
def test_one_ranks_bad_input_is_raised_on_all(comm, spoil, params, message):
    rows = pd.DataFrame(samples(comm.rank), columns=list("abcdef"))
    model, rows = (learner(**params), spoil(rows)) if comm.rank == 1 else (learner(), rows)
    with pytest.raises(ddl_mpi.InputError, match=message):
        model.fit(rows, comm=comm)
    assert comm.allreduce(1) == comm.size
