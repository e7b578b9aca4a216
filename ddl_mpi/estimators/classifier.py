"""The locality-constrained classifier as a scikit-learn estimator."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from ddl_mpi.config.parsing import convert
from ddl_mpi.estimators.columns import adopt_features, matched_rows
from ddl_mpi.features import Features, unmasked
from ddl_mpi.runtime.threads import coding_threads, own_cores
from ddl_mpi.storage.atomic import refuse_overwrite
from ddl_mpi.tasks.classify.class_weights import resolve_class_weight
from ddl_mpi.tasks.classify.fitting import fit_model
from ddl_mpi.tasks.classify.model import Model
from ddl_mpi.tasks.classify.model_file import load_model, save_model
from ddl_mpi.tasks.classify.settings import Settings

_FLOATS = (np.float64, np.float32)


class LocalityADLClassifier(
    ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, BaseEstimator
):
    """An analysis dictionary that codes neighbours of one class alike, and a ridge classifier of the codes.

    Parameters
    ----------
    n_components : int, optional
        The number of atoms. By default it grows with the number of classes. Each bank, or in the paper's
        form each class, gets at least one.
    form : {"banks", "paper"}
        "paper" is SK-LADL as published, with K-SVD and a hard threshold. "banks" is more accurate on most
        data, and also runs across nodes.
    n_neighbors : int
        Of each sample in the graph of its class.
    alpha : float
        The weight of the locality term.
    beta : float, optional
        The penalty on the atoms: by default 6e-5, or 0.03 in the paper's form.
    ridge : float, optional
        The penalty on the classifier: by default 0.03.
    class_weight : "balanced" or dict, optional
        How much each class's samples count, in the fit and in the probabilities. A key of the dict selects
        the label that it equals, so 1, 1.0 and True are the same key.
    n_nonzero_coefs : int, optional
        The paper's T0: by default a tenth of the atoms. Only for `form="paper"`, as are the next two.
    max_iter : int
        Alternations of the codes and the atoms.
    update_r : bool
        Whether K-SVD updates the paper's matrix R.
    random_state : int, RandomState or None
        An integer gives the same model as `ddl-mpi classify fit --set seed=N`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    components_ : ndarray of shape (n_components, n_features) or (n_components, n_features + 1)
        Unit atoms. The banks act on a sample's direction and, in the last column, its log length.
        Features in unlike units are standardised first, by `model_.scaling`.
    coef_ : ndarray of shape (n_classes, n_components)
        Class scores are `transform(X) @ coef_.T + intercept_`.
    intercept_ : ndarray of shape (n_classes,)
        The calibrated effect of the class frequencies and of `class_weight`.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        form: str = "banks",
        n_neighbors: int = 3,
        alpha: float = 1.0,
        beta: float | None = None,
        ridge: float | None = None,
        class_weight: Any = None,
        n_nonzero_coefs: int | None = None,
        max_iter: int = 3,
        update_r: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.form = form
        self.n_neighbors = n_neighbors
        self.alpha = alpha
        self.beta = beta
        self.ridge = ridge
        self.class_weight = class_weight
        self.n_nonzero_coefs = n_nonzero_coefs
        self.max_iter = max_iter
        self.update_r = update_r
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        given = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in self.get_params().items()
        }
        seed = given.pop("random_state")
        if not isinstance(seed, int):
            seed = check_random_state(seed).randint(2**31 - 1)
        features = Features.of_table(X)
        X, y = validate_data(self, unmasked(X), unmasked(y, "y"), dtype=_FLOATS)
        check_classification_targets(y)
        if isinstance(self.class_weight, Mapping):
            class_weight = resolve_class_weight(self.class_weight, np.unique(y))
            given["class_weight"] = {name: np.asarray(weight).item() for name, weight in class_weight.items()}
        settings = convert(given, Settings)
        self.n_iter_ = settings.max_iter if settings.form == "paper" else 1
        with coding_threads(own_cores()):  # as the command does: threaded BLAS rounds differently
            return self._adopt(replace(fit_model(X, y, settings, seed), fitted_on=features))

    def _adopt(self, model: Model) -> Self:
        self.model_, self.classes_, self.coef_ = model, model.classes, model.weights.T
        self.intercept_ = model.intercepts + np.zeros(len(model.classes))
        self._n_features_out = len(model.weights)
        adopt_features(self, model.features)
        return self

    @property
    def components_(self) -> np.ndarray:
        return np.vstack([bank.atoms for bank in self.model_.banks])

    def _checked(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return matched_rows(self, X, self.model_.features, _FLOATS)

    def transform(self, X: Any) -> np.ndarray:
        """The thresholded codes, samples by atoms."""
        X = self._checked(X)
        return self.model_.codes(X).astype(X.dtype, copy=False)

    def decision_function(self, X: Any) -> np.ndarray:
        """A score per class; with two classes, the second's lead over the first."""
        X = self._checked(X)
        scores = self.model_.scores(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        X = self._checked(X)
        return self.model_.predict(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities of the classes, calibrated on training samples that were held out in turn.

        With `class_weight`, they are those of a population in which each class is that much more frequent.
        """
        X = self._checked(X)
        return self.model_.probabilities(self.model_.scores(X))

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write the fitted model as HDF5, for `load` or `ddl-mpi classify`."""
        check_is_fitted(self)
        refuse_overwrite(Path(path), overwrite)
        save_model(Path(path), self.model_)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """A fitted classifier from a file, or from the run folder of `ddl-mpi classify fit`.

        The file holds the model alone: parameters, which matter only to a new fit, are the defaults.
        """
        model, converged = load_model(Path(path))
        if not converged:
            warnings.warn(
                f"the nodes that fitted {path} did not agree on it", ConvergenceWarning, stacklevel=2
            )
        return cls()._adopt(model)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
