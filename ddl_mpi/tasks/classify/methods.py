"""The classifier as methods of the training loop."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from ddl_mpi.consensus.admm import AdmmAverage
from ddl_mpi.methods.base import Method
from ddl_mpi.network.codec import Quantiser, Section
from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.runtime.threads import parallel_map
from ddl_mpi.tasks.classify.banks import Moments, Plan, make_banks
from ddl_mpi.tasks.classify.calibration import GRID_POINTS, banks_memorise, calibrate_model
from ddl_mpi.tasks.classify.class_weights import ClassBalance, compute_class_balance
from ddl_mpi.tasks.classify.contribution import Contribution
from ddl_mpi.tasks.classify.messages import Layout, Messages
from ddl_mpi.tasks.classify.model import Model
from ddl_mpi.tasks.classify.settings import Settings
from ddl_mpi.tasks.classify.units import Scaling, scaling_from

# Models that are this close, before they are averaged, were solved from the same sums.
SOLVED_WITHIN = 1e-3
_ROUNDS_PER_MIXING_TIME = 6
_CENSUS_EFFORT = 3


def _counting_average(network: Neighbourhood, length: int, dtype: type) -> AdmmAverage:
    """Its last value is a total that dwarfs the others, and so is never rounded with them."""
    codec = Quantiser(Section(1, length - 1, network.bits or 0), Section(1, 1), dtype=dtype)
    return AdmmAverage(network, 1, length, dtype, codec)


def moments_layout(width: int) -> Layout:
    return Layout((width,), (width, 0), (width, 0), (1,))


class BanksAcrossNodes(Method):
    """Each iteration averages a census, the moments, the ridge sums of the banks' codes, and held-out losses.

    On a sound network one iteration is enough. Multipliers stay warm, so further ones refine it.
    """

    max_iterations = 20
    has_stop_rule = True
    per_node = ("values", "solved")

    def __init__(
        self,
        network: Neighbourhood,
        shares: Sequence[Contribution],
        classes: np.ndarray,
        plans: Sequence[Plan],
        settings: Settings,
        tolerance: float,
    ) -> None:
        super().__init__(network, tolerance)
        self._shares, self._classes, self._plans, self._settings = shares, classes, plans, settings
        self._messages = messages = Messages(plans, classes)
        self._width, self._moments = messages.width, moments_layout(messages.width)
        self.moments = _counting_average(network, self._moments.size, messages.precision)
        self.ridge = _counting_average(network, messages.ridge.size, np.float32)
        self.census, self.losses = (
            AdmmAverage(network, 1, length, np.float64, Quantiser(Section(1, length), dtype=np.float64))
            for length in (3 * (self._width - 1) + len(classes) + 1, GRID_POINTS + 1)
        )
        self.census.targets[:, 0], self.losses.targets[:, 0, -1] = [share.census() for share in shares], 1
        self.values = np.zeros((len(shares), 1, messages.model.size), np.float32)
        self.closing = AdmmAverage(network, 1, self.values.shape[2], np.float32)
        self.solved = np.zeros(len(shares), bool)

    def _rounds(self) -> np.ndarray:
        return self.network.paced(_ROUNDS_PER_MIXING_TIME * (self.network.survey.mixing_rounds + 1))

    @property
    def model(self) -> np.ndarray:
        return self.values

    def step(self, iteration: int) -> None:
        network = self.network
        self.finished &= ~network.survey.has_news  # a node has come or gone
        if not network.longest(network.present & ~self.finished):
            return
        self.finished[:] = False
        solved = np.ones(len(self.nodes), bool)

        def attempt(work: Callable[[int], None], node: int) -> None:
            # Far from the mean, a node's estimate can be indefinite or empty. It then keeps its last model.
            try:
                work(node)
            except np.linalg.LinAlgError:
                solved[node] = False

        def each_node(work: Callable[[int], None]) -> None:
            parallel_map(partial(attempt, work), np.flatnonzero(solved).tolist())

        # The small messages get more rounds: variances are differences of their values.
        self.census.run(_CENSUS_EFFORT * self._rounds())
        each_node(self._offer_moments)
        self.moments.run(self._rounds())
        each_node(self._update_banks)
        self.ridge.run(self._rounds())
        each_node(self._update_weights)
        self.losses.run(self._rounds())
        self.solved[:] = self.spread.measure(self.values, ~solved) <= SOLVED_WITHIN

    def _totals(self, average: AdmmAverage, node: int) -> np.ndarray:
        totals = average.mean[node, 0].astype(float) * self.network.survey.size[node]
        if not totals[-1] > 0:
            raise np.linalg.LinAlgError("no sum has arrived")
        return totals

    def _census(self, node: int) -> tuple[Scaling | None, ClassBalance, float]:
        """The features' scaling, the class balance and the number of samples, as a node estimates them."""
        sums, counts, (count,) = np.split(self._totals(self.census, node), [3 * (self._width - 1), -1])
        counts = counts * (
            np.rint(counts) >= self._settings.min_samples
        )  # the model would store a rarer class
        balance = compute_class_balance(self._settings.class_weight, self._classes, counts + 1e-30)
        return scaling_from(sums.reshape(3, -1), count), balance, count

    def _offer_moments(self, node: int) -> None:
        scaling, _, count = self._census(node)
        with_held = not banks_memorise(count, self._width)
        sums = self._shares[node].moments(scaling, self._settings.n_neighbors, with_held)
        self.moments.targets[node, 0] = self._moments.join(
            sums.total, sums.products, sums.local, sums.samples
        )

    def _update_banks(self, node: int) -> None:
        total, products, local, (count,) = self._moments.split(self._totals(self.moments, node))
        banks = make_banks(Moments(count, total, products, local), self._plans, self._settings.alpha)
        self.values[node, 0, : self._messages.banks.size] = self._messages.of_banks(banks)
        self.ridge.targets[node, 0] = self._own_ridge_sums(node)

    def _own_ridge_sums(self, node: int, is_excluded: np.ndarray | bool = False) -> np.ndarray:
        scaling, balance, _ = self._census(node)
        banks = self._messages.as_banks(self.values[node])
        return self._messages.of_ridge_sums(
            self._shares[node].ridge_sums(scaling, banks, balance, is_excluded)
        )

    def _update_weights(self, node: int) -> None:
        """A node also scores its folds, each with the weights that the network would have without it."""
        totals, (scaling, balance, count) = self._totals(self.ridge, node), self._census(node)
        self.values[node, 0, self._messages.banks.size :] = self._messages.solve(totals).ravel()
        model = replace(self.as_model(self.values[node]), scaling=scaling)
        share, others = self._shares[node], totals - self.ridge.targets[node, 0]
        if share.is_replicated(scaling, model.banks[0], self._messages.unpack_ridge_sums(others)[0], balance):
            others[:] = 0  # they contain the held-out records
        trials = [
            (mask, replace(model, weights=self._messages.solve(others + self._own_ridge_sums(node, mask))))
            for mask in share.list_validation_masks(not banks_memorise(count, self._width))
        ]
        self.losses.targets[node, 0, :-1] = share.compute_losses(trials, balance)

    def finish(self, model: Model, node: int) -> Model:
        """With the scaling and the calibration that a hosted node has found."""
        try:
            scaling, balance, _ = self._census(node)
            return calibrate_model(
                replace(model, scaling=scaling), self._totals(self.losses, node)[:-1], balance
            )
        except np.linalg.LinAlgError:
            return model

    def proposes_to_stop(self) -> bool:
        return bool((self.solved & ~self.finished & self.network.present).any())

    def close(self, iteration: int, is_final: bool) -> None:
        """Average the models themselves: the solves magnify the last bits of the sums."""
        self.closing.targets[:] = self.values
        self.closing.uncouple()
        super().close(iteration, is_final)
        self.finished[:] = self.solved

    def settle(self) -> bool:
        self.values[:] = self.closing.run(self._rounds() // 2)
        return True

    def as_model(self, values: np.ndarray) -> Model:
        return self._messages.as_model(values)


class OneMachine(Method):
    """A network of one node, so that a plain fit leaves the same kind of run folder."""

    max_iterations = 1
    decentralised = False

    def __init__(self, network: Neighbourhood, fit: Callable[[], Model]) -> None:
        super().__init__(network, 0)
        self._fit = cache(fit)

    @property
    def model(self) -> np.ndarray:
        return np.zeros((1, 1, 1))

    def step(self, iteration: int) -> None:
        self._fit()

    def as_model(self, values: np.ndarray) -> Model:
        return self._fit()
