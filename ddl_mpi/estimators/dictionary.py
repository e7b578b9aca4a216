"""`DistributedKSVD`: the learners as a scikit-learn transformer."""

import json
import os
from collections.abc import Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from msgspec.structs import replace as replace_fields
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted

from ddl_mpi.config.parsing import read_toml
from ddl_mpi.config.schema import Config
from ddl_mpi.errors import InputError
from ddl_mpi.estimators.coding import Compression, KeptAtoms
from ddl_mpi.estimators.columns import adopt_features
from ddl_mpi.estimators.node_samples import all_rows, source_alone, source_of_ranks
from ddl_mpi.estimators.parameters import (
    agreed_config,
    agreed_start,
    in_parameters_words,
    parameters_of_run,
    plain,
    plain_parameters,
)
from ddl_mpi.estimators.recent import RecentSamples
from ddl_mpi.features import unmasked
from ddl_mpi.methods import DEFAULT_METHOD
from ddl_mpi.runs.folder import RunFolder, load_run
from ddl_mpi.runs.learning import learn
from ddl_mpi.runs.results import Result
from ddl_mpi.runs.streams import DEFAULT_FORGET, estimate_statistics, going_on
from ddl_mpi.runs.verdict import warn_of_findings
from ddl_mpi.runtime import input_files
from ddl_mpi.runtime.world import World
from ddl_mpi.sparse.encode import Encoder, with_nan
from ddl_mpi.sparse.misfit import Misfit
from ddl_mpi.sparse.packing import pack_codes, unpack_codes
from ddl_mpi.sparse.starts import STARTS
from ddl_mpi.storage.atom_statistics import AtomStatistics
from ddl_mpi.storage.codes import coding_attributes, learned_coding
from ddl_mpi.storage.dictionaries import dictionary_features, load_dictionary, save_dictionary


class DistributedKSVD(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """One dictionary, learned by nodes that keep their samples to themselves.

    It runs the code of `ddl-mpi run`, and gives the same bits. Samples and atoms are rows.

    Args:
        n_components: The number of atoms. By default it follows from the number of features.
        n_nonzero_coefs: The most atoms in a sample's code. The same holds for its default.
        coder: "omp", or "lasso", whose codes `n_nonzero_coefs` does not limit.
        alpha: The lasso's penalty. By default a tenth of each sample's norm, and all samples count alike.
        positive: Whether atoms and codes are non-negative.
        allow_missing: Whether NaN and masked entries are gaps. Atoms and codes then fit the known values.
        dict_init: Atoms to go on from, one per row. They keep their places unless they are renewed.
        forget: The share of their weight that earlier samples lose at each call of `partial_fit`.
        topology: A name such as "ring" or "random", or pairs of node numbers, or a networkx graph. The links
            of a `DiGraph` are one-way.
        method: A method's name, or `module:Class`.
        n_nodes: Into how many shards one array is split: by default 4, or fewer if the shards would
            have under 500 samples, or under two per feature.
        max_iter: The number of iterations. By default the method's own rule stops the run.
        tol: The largest disagreement between nodes that counts as consensus.
        settings: Any other keys of a config, such as `{"faults.link_loss": 0.3}`.
        sparse_output: Whether `transform` returns a SciPy CSR array.
        random_state: The config's `seed`.

    Attributes:
        components_: Atoms x features; each atom has unit norm.
        n_nonzero_coefs_: The sparsity that was used.
        converged_: Whether the nodes reached consensus.
        n_iter_: The number of iterations that ran.
        history_: The columns of a run's `history.csv`.
        summary_: The keys of a run's `summary.json`.
    """

    def __init__(
        self,
        n_components: int | None = None,
        n_nonzero_coefs: int | None = None,
        *,
        coder: str = "omp",
        alpha: float | None = None,
        positive: bool = False,
        allow_missing: bool = False,
        dict_init: Any = None,
        forget: float = DEFAULT_FORGET,
        topology: Any = "ring",
        method: str = DEFAULT_METHOD,
        n_nodes: int | None = None,
        max_iter: int | None = None,
        tol: float = Config().tolerance,
        settings: Mapping[str, Any] | None = None,
        sparse_output: bool = False,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.n_nonzero_coefs = n_nonzero_coefs
        self.coder = coder
        self.alpha = alpha
        self.positive = positive
        self.allow_missing = allow_missing
        self.dict_init = dict_init
        self.forget = forget
        self.topology = topology
        self.method = method
        self.n_nodes = n_nodes
        self.max_iter = max_iter
        self.tol = tol
        self.settings = settings
        self.sparse_output = sparse_output
        self.random_state = random_state

    @property
    def components_(self) -> np.ndarray:
        check_is_fitted(self)
        return self._atoms.lend()

    @components_.setter
    def components_(self, atoms: Any) -> None:
        self._atoms = KeptAtoms(atoms)

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        comm: Any = None,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        overwrite: bool = False,
    ) -> Self:
        """Learn the dictionary.

        Args:
            X: A list with an array or a file for each node, a folder of shards, or one array to split.
            y: Ignored.
            comm: An mpi4py communicator. Every rank then calls `fit`, with its own samples as `X`.
            out: A run folder for checkpoints and results.
            resume: As `--resume`, for `out`.
            overwrite: As `--overwrite`, for `out`.
        """
        for name in ("_atoms", "n_features_in_", "feature_names_in_"):
            self.__dict__.pop(name, None)
        if resume and out is None:
            raise InputError("resume=True needs the run folder as `out`")
        folder = None if out is None else RunFolder(Path(out), resume, overwrite)
        return self._fit(X, comm, folder)

    def partial_fit(self, X: Any, y: Any = None, *, comm: Any = None) -> Self:
        """Update the atoms with new samples only. Without `dict_init`, the first call is `fit`.

        Each atom keeps its index and moves by the weight of the new samples that use it. A new pattern
        replaces the least useful atom. Noise, and samples that no node may send, change nothing.
        `X` and `comm` are as for `fit`. After an error, the model is as it was.
        """
        return self._fit(X, comm, None, is_partial=True)

    def _fit(self, X: Any, comm: Any, folder: RunFolder | None, is_partial: bool = False) -> Self:
        with nullcontext(World()) if comm is None else closing(_world_of(comm)) as world:
            result = self._learn(X, world, folder, is_alone=comm is None, is_partial=is_partial)
            self._adopt(result.model, result.attributes, dict(result.summary), result.history)
        warn_of_findings(result.summary, stacklevel=3)
        return self

    def _learn(
        self, X: Any, world: World, folder: RunFolder | None, is_alone: bool, is_partial: bool
    ) -> Result:
        with in_parameters_words(self.topology), input_files.protected():
            config = agreed_config(self.get_params(), world)
            X = with_nan(X) if config.data.allow_missing else X
            if is_alone:
                source = source_alone(self, X, self.n_nodes, config.seed, folder)
            else:
                source = source_of_ranks(self, X, self.n_nodes, world)
            start = agreed_start(getattr(self, "components_", self.dict_init), world)
            recent = RecentSamples(getattr(self, "_recent", None) if self.__sklearn_is_fitted__() else None)
            if start and self.__sklearn_is_fitted__():
                start = start[0], self._features
                source = recent.topping_up(source, self._features, len(start[0]) / self.n_nonzero_coefs_)
                source = replace(source, statistics=self._align_statistics())
                config = going_on(config, *world.broadcast((self.summary_, self.forget)))
            elif is_partial and (start or config.model.start not in STARTS) and not config.privacy.epsilon:
                config = replace_fields(config, model=replace_fields(config.model, remembered=0.0))
            source = replace(source, start=start)
            result = learn(config, source, world, folder=folder)
            self._recent = recent
            return result

    def _adopt(
        self,
        atoms: np.ndarray,
        attributes: Mapping[str, Any],
        summary: dict[str, Any],
        history: Mapping[str, Any],
    ) -> None:
        self.components_ = atoms
        self._statistics = AtomStatistics.from_attributes(atoms, attributes)
        self._n_features_out = len(atoms)
        self._features = dictionary_features(attributes, atoms.shape[1], "the dictionary")
        adopt_features(self, self._features)
        self._coding = learned_coding({**attributes, "sparsity": summary["sparsity"]}, "the dictionary")
        self.summary_ = summary
        self.history_ = {name: np.asarray(values) for name, values in history.items()}
        self.n_nonzero_coefs_ = summary["sparsity"]
        self.converged_, self.n_iter_ = summary["converged"], summary["iterations"]

    def _align_statistics(self) -> AtomStatistics:
        """Return the statistics of `components_`, which the user may have edited."""
        atoms = self._atoms.array.astype(np.float64)
        statistics = getattr(self, "_statistics", None)  # older pickles lack it
        return statistics.align_with(atoms) if statistics else estimate_statistics(atoms, self.summary_)

    def _rows_and_encoder(self, X: Any) -> tuple[np.ndarray, Encoder]:
        # scikit-learn's checks would take longer than coding a few samples.
        is_plain = type(X) is np.ndarray and X.dtype.kind == "f" and X.size and hasattr(self, "_atoms")
        if is_plain and X.shape[1:] == (self.n_features_in_,) and not hasattr(self, "feature_names_in_"):
            rows = X
        else:
            check_is_fitted(self)
            with config_context(assume_finite=True):  # the encoder checks, and names the place
                rows = all_rows(self, with_nan(X) if self.allow_missing else X, self._features)
        return rows, self._atoms.encoder(self._coding, self.allow_missing, rows)

    def _encode(self, X: Any) -> tuple[np.ndarray, Any]:
        rows, encoder = self._rows_and_encoder(X)
        return rows, encoder(rows)

    def transform(self, X: Any) -> Any:
        """Each sample's code, by the coder of the learning. Shards give their rows one after the other."""
        rows, encoder = self._rows_and_encoder(X)
        return encoder(rows) if self.sparse_output else encoder.dense(rows)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The samples that these codes, dense or sparse, stand for."""
        check_is_fitted(self)
        codes = check_array(unmasked(X), accept_sparse=True, dtype=[np.float64, np.float32])
        if codes.shape[1] != len(self._atoms.array):
            raise InputError(
                f"X has codes for {codes.shape[1]} atoms, but there are {len(self._atoms.array)}"
            )
        return codes @ self._atoms.array.astype(codes.dtype)

    def score(self, X: Any, y: Any = None) -> float:
        """The share of the samples' energy that their codes explain: 1 is perfect."""
        return 1 - Misfit.of(*self._encode(X), self._atoms.array).relative_error() ** 2

    def score_samples(self, X: Any) -> np.ndarray:
        """Minus each sample's root mean square error over its known values: the lower, the more abnormal."""
        return -Misfit.of(*self._encode(X), self._atoms.array).errors

    def compress(
        self, X: Any, *, bits: int | None = None, step: float | None = None, raw_bits: float | None = None
    ) -> Compression:
        """The samples' codes, rounded and packed into bytes, with their size and the error that is left.

        Args:
            X: As for `transform`.
            bits: The precision of the largest value; by default 8.
            step: Round values to multiples of this instead.
            raw_bits: What a raw value takes, for comparison. By default, as in the array's dtype.
        """
        rows, codes = self._encode(X)
        packed = pack_codes(codes, bits=bits, step=step)
        misfit = Misfit.of(rows, unpack_codes(packed), self._atoms.array)
        raw = (raw_bits or 8 * rows.itemsize) * float(misfit.n_known.mean())
        return Compression(packed, 8 * len(packed) / len(rows), raw, misfit.relative_error())

    def decompress(self, packed: bytes) -> np.ndarray:
        """The samples that the bytes of `compress`, or of a `.bits` file, stand for."""
        return self.inverse_transform(unpack_codes(packed))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a dictionary file, which `load` and `ddl-mpi encode` read. Under MPI, call it on one rank."""
        check_is_fitted(self)
        if Path(path).exists() and not overwrite:
            raise InputError(f"{path} exists already; choose another name, or pass overwrite=True")
        about = {
            "params": plain_parameters(self.get_params()),
            "summary": self.summary_,
            "history": self.history_,
        }
        facts = {key: self.summary_[key] for key in ("sparsity", "converged", "pooled")}
        facts |= self._features.attributes() | coding_attributes(self._coding)
        if "samples" in self.summary_:  # privacy.epsilon hides all statistics
            facts |= self._align_statistics().to_attributes()
        save_dictionary(Path(path), self._atoms.array, estimator=json.dumps(plain(about)), **facts)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """A fitted estimator from a file of `save`, or from a run folder. Nothing is unpickled."""
        atoms, attributes = load_dictionary(Path(path))
        if Path(path).is_dir():
            return cls._of_run(Path(path), atoms, attributes)
        if "estimator" not in attributes:
            raise InputError(f"{path} holds only a dictionary; load its run folder, or use sparse_encode")
        try:
            about = json.loads(attributes["estimator"])
            model = cls(**about["params"])
            model._adopt(atoms, attributes, about["summary"], about["history"])
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged, or not from DistributedKSVD.save ({error})") from error
        return model

    @classmethod
    def _of_run(cls, folder: Path, atoms: np.ndarray, attributes: Mapping[str, Any]) -> Self:
        run, model = load_run(folder), cls(**parameters_of_run(read_toml(folder / "config.toml")))
        model._adopt(atoms, attributes, run.summary, run.history)
        return model

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_atoms")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.allow_missing
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _world_of(comm: Any) -> World:
    from ddl_mpi.runtime.mpi import MpiWorld

    return MpiWorld(comm)
