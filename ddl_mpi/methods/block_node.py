"""What one node of a block learner does with its own samples.

It whitens a batch, codes it, and forms for every atom, from its users' coefficients x and residuals r,

    g = sum of x r        w = sum of x^2

The atom then moves by a multiple of the network's g / w. Samples are weighted so that this lowers the sum
of the residuals' lengths, and not of their squares. Candidates for renewal are learned in the same way on
the residuals.

The lasso's atoms lower its own objective instead, so its samples are neither whitened nor reweighted.
Only for a few non-negative atoms do the purest samples count most in the end:
mixed ones draw such atoms together.
"""

import math
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from msgspec import Meta, structs

from ddl_mpi.methods.base import DictionaryMethod, Fit, SharingSettings
from ddl_mpi.methods.conditioning import Conditioning
from ddl_mpi.methods.gaps import fit_with_gaps
from ddl_mpi.methods.lasso import excess_objective, lasso_batch, penalised, penalties, purity
from ddl_mpi.methods.moves import candidate_count
from ddl_mpi.methods.schedule import PERIOD, Plan, ramp_length, ramped_sparsity
from ddl_mpi.privacy.guard import shareable_terms
from ddl_mpi.sparse.batches import Batch, weighted_batch
from ddl_mpi.sparse.codes import Codes
from ddl_mpi.sparse.coding import Coding
from ddl_mpi.sparse.starts import random_atoms
from ddl_mpi.sparse.statistics import atom_sums, normalise
from ddl_mpi.sparse.whitening import Whitening

# Batches are sized by how often they use an average atom: in the whole network, and on one node.
_NETWORK_USES, _NODE_USES = 130, 12
_COARSE_SHARE = 0.4  # of a node's uses, which it keeps while codes are coarse
_FREE_WORK = 8e5  # multiplications that take no longer than the rest of a step, so no batch is smaller
_FEWEST_EXAMINED = 16  # a node that holds out fewer samples adds some that it learns from
_OVERSAMPLING = 3  # so many samples are looked at for each one that is coded
# Shares of a sample's energy. Smaller residuals all count alike: for a sample's weight, and for the loss.
_EXACT_FIT, _LEAST_LOSS = 0.02, 0.003
_NATURAL_FIT = 0.2  # in place of the first, where no sample fits exactly
# Of coefficients, for samples of unit length. At full sparsity, it vanishes with the residual's length.
_THRESHOLD, _THRESHOLD_PER_RESIDUAL = 0.1, 0.8
_INERTIA = 0.1  # of the median energy, added to each atom's; it steadies the rare ones
_TELLING_USES = 4  # of an average atom in a piece of a stream: its energy there is then half believed
_FEATURES_PER_MATERIAL = 4  # with more atoms than this allows, they are parts and no sample is pure
_PURITY = 16  # the power of a sample's purity that is its weight in unmixing
_POLISHING_ALPHA = 0.03  # in place of the default penalty, which finds atoms better but biases them
_SWINGING = -0.8  # the cosine of two successive moves; noise alone gives about -0.6
_DAMPING, _RECOVERY, _LEAST_DAMPING = 0.8, 1.02, 0.1

STATISTICS = RESIDUAL, COUNT, UNEVENNESS, GAIN, PREFERENCE, VOTERS = range(6)
"""What is summed beside the atoms: residual energy, samples, and two findings on held-out samples, each
times their number: the loss's relative fall, and by how much mild whitening fits them better."""


class BlockSettings(SharingSettings, frozen=True, kw_only=True):
    batch: Annotated[int, Meta(ge=1)] | None = None
    """Samples per node and iteration. By default they follow the model and the shard's share of the data."""
    renewal: bool = True
    conditioning: bool = True
    bits: Annotated[int, Meta(ge=2, le=24)] | None = None


class Sums(NamedTuple):
    """One node's, in the whitened space. Rows are the atoms, and then the candidates."""

    gradients: np.ndarray
    energies: np.ndarray
    statistics: np.ndarray


class View(NamedTuple):
    """A node's atoms and candidates in its whitened space: unit rows, and their lengths."""

    whitening: Whitening
    rows: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, whitening: Whitening, rows: np.ndarray) -> View:
        white = whitening.forward(rows)
        return cls(whitening, white, normalise(white))

    def unwhitened(self, steps: np.ndarray) -> np.ndarray:
        return self.whitening.backward(steps * self.lengths[:, None])

    def samples(self, batch: Batch) -> np.ndarray:
        samples = self.whitening.forward(batch.rows)
        normalise(samples)
        return samples


def _shrunk(fit: Fit, samples: np.ndarray, atoms: np.ndarray, least: float) -> Fit:
    """With soft-thresholded codes, which like the lasso's push apart the atoms that share samples."""
    thresholds = (_THRESHOLD_PER_RESIDUAL * np.sqrt(fit.errors, dtype=np.float32)).clip(least, _THRESHOLD)[
        :, None
    ]
    codes = fit.codes._replace(values=fit.codes.values - fit.codes.values.clip(-thresholds, thresholds))
    return Fit.given(samples, atoms, codes)


def steadied(energies: np.ndarray, n_atoms: int) -> np.ndarray:
    """Divisors for the gradients. They are never zero."""
    divisors = np.maximum(energies, 0)
    for part in (divisors[:n_atoms], divisors[n_atoms:]):
        ranked = np.sort(part)
        part += _INERTIA * ranked[len(part) // 2] + 1e-4 * ranked[-1] + 1e-30 if len(part) else 0
    return divisors


class BlockNode(DictionaryMethod):
    """`age` is the number of iterations that the dictionary has had."""

    precision = np.float32
    streams = True
    takes_any_coding = True
    per_node: ClassVar[tuple[str, ...]] = (
        "candidates",
        "_plans",
        "_earlier",
        "_findings",
        "_trail",
        "_damping",
        "started",
    )

    def prepare(self) -> None:
        if self.problem.coding.is_lasso:
            self.settings = structs.replace(self.settings, conditioning=False)
        nodes, count = len(self.nodes), candidate_count(self.n_atoms) * self.settings.renewal
        self.rows = np.concatenate([self.atoms, np.zeros((nodes, count, self.features), np.float32)], axis=1)
        self.atoms, self.candidates = self.rows[:, : self.n_atoms], self.rows[:, self.n_atoms :]
        self.conditioning = Conditioning(self)
        self.started = np.zeros(nodes, bool)
        coding, is_few = self.problem.coding, _FEATURES_PER_MATERIAL * self.n_atoms <= self.features
        self.unmixes = coding.is_lasso and coding.positive and is_few
        """Atoms are then alike, and the loss is too flat to tell when they are accurate."""
        plan = Plan.first(self.problem.is_warm)
        plan = plan.streaming() if self.problem.new_samples else plan
        self._plans = np.tile(np.array(plan.exacting() if self.unmixes else plan, np.uint8), (nodes, 1))
        self._earlier = self.atoms.copy()  # at the last decision
        self._trail = np.zeros((nodes, 2, self.n_atoms, self.features), np.float32)
        self._damping = np.ones(nodes)
        self._findings = np.zeros((nodes, 5))  # the least loss under each whitening, then three statistics
        self._last_ramped, self._free_samples = math.inf, int(_FREE_WORK / self.atoms[0].size)

    def project(self, rows: np.ndarray) -> None:
        """In place: the nearest allowed atoms to these rows. Every change of a node's rows ends with this."""
        if self.problem.coding.positive:
            rows[rows.max(axis=1) <= 0] *= -1  # or nothing would be left of them
            np.maximum(rows, 0, out=rows)
        normalise(rows)

    def plan_for(self, iterations: int) -> int:
        """A run that would end on the ramp has full sparsity for its last third."""
        if iterations <= ramp_length(self.problem.sparsity) and not self.problem.is_warm:
            self._last_ramped = 2 * iterations // 3
        return int(min(iterations, self._last_ramped))

    def go_on_from_atoms(self) -> None:
        self._plans[:], self._earlier[:] = Plan.first(is_warm=True), self.atoms

    def plan(self, node: int) -> Plan:
        return Plan(*self._plans[node].tolist())

    def sparsity(self, node: int, age: int) -> int:
        if self.plan(node).skips_ramp or age >= self._last_ramped:
            return self.problem.sparsity
        return ramped_sparsity(self.problem.sparsity, age, bool(self.plan(node).is_natural))

    def whitening(self, node: int) -> Whitening:
        return self.conditioning.of(node)[self.plan(node).is_mild]

    def view(self, node: int) -> View:
        return View.of(self.whitening(node), self.rows[node])

    def extra_bits(self, node: int) -> int:
        """For rows that travel in the user's units, since whitening magnifies their rounding."""
        return round(math.log2(self.whitening(node).distortion))

    def start(self, node: int, age: int) -> None:
        """The first atoms are spread evenly over the whitened space, unless they have been learned."""
        if not self.plan(node).skips_ramp:
            self.atoms[node] = self._earlier[node] = self._unwhitened(node, self.atoms[node])
            if self.conditioning.is_natural(node):
                self._plans[node] = self.plan(node).natural()
        self.restart_candidates(node, age)
        self.started[node] = True

    def restart_candidates(self, node: int, age: int) -> None:
        fresh = random_atoms(self.candidates.shape[1], self.features, self.problem.seed, 6, age)
        self.candidates[node] = self._unwhitened(node, fresh.astype(np.float32))

    def _unwhitened(self, node: int, directions: np.ndarray) -> np.ndarray:
        rows = self.whitening(node).backward(directions)
        self.project(rows)
        return rows

    def batch_size(self, node: int, age: int, share: float) -> int:
        """For a node that holds this share of the samples. A longer atom needs more for the same accuracy."""
        uses = max(_NETWORK_USES, 1.5 * self.features) * min(1.0, share) * self.plan(node).batch_factor
        fewest = max(_NODE_USES, 4 * self.min_samples(node))
        coarse = fewest * _COARSE_SHARE * self.problem.sparsity / self.sparsity(node, age)
        return self.settings.batch or max(self.samples_for(max(uses, fewest, coarse)), self._free_samples)

    def batch(self, samples: np.ndarray, size: int | None = None) -> Batch:
        coding = self.problem.coding
        return lasso_batch(samples, coding) if coding.is_lasso else weighted_batch(samples, size)

    def code(
        self, view: View, batch: Batch, sparsity: int, is_polishing: bool = False
    ) -> tuple[np.ndarray, Fit]:
        """The whitened samples, with their gaps filled, and their fit. Coarse codes are always OMP's."""
        coding, samples, atoms = self.problem.coding, view.samples(batch), view.rows[: self.n_atoms]
        if sparsity < self.problem.sparsity:
            coding = coding._replace(algorithm="omp")
        elif is_polishing and coding.alpha is None:
            coding, batch = (
                coding._replace(alpha=_POLISHING_ALPHA),
                batch._replace(lengths=np.ones(len(samples))),
            )
        if batch.gaps is not None:
            return fit_with_gaps(view.whitening, samples, atoms, batch, sparsity, coding)
        return samples, Fit.of(samples, atoms, sparsity, coding._replace(allow_missing=False), batch.lengths)

    def sums(self, node: int, view: View, age: int, size: int) -> Sums:
        """From a node's next batch, scaled up to its shard. Everything has passed the guard."""
        sparsity, n_atoms = self.sparsity(node, age), self.n_atoms
        self.note("sparsity", node, sparsity, 1)
        coding, is_coarse = self.problem.coding, sparsity < self.problem.sparsity
        drawn = size if coding.is_lasso else size * _OVERSAMPLING
        batch = self.draw_batch(node, drawn, lambda rows: self.batch(rows, size))
        is_polishing = self.unmixes and self.plan(node).level > 0  # the atoms have been found
        (samples, fit), atoms = self.code(view, batch, sparsity, is_polishing), view.rows[:n_atoms]
        is_lasso = coding.is_lasso and not is_coarse
        floor = _NATURAL_FIT if self.plan(node).is_natural else _EXACT_FIT
        robust = np.ones(len(samples)) if coding.is_lasso else (fit.errors + floor) ** -0.5
        if is_lasso and is_polishing:
            robust = purity(fit) ** _PURITY
        weights = (self.counts[node] * batch.weights).astype(np.float32)
        gradients, energies = np.zeros_like(view.rows), np.zeros(len(view.rows), np.float32)
        statistics = np.array([0, self.counts[node], 0, *self._findings[node, 2:]], np.float32)

        def add(rows: slice, part: Fit, weights: np.ndarray, counted: bool) -> bool:
            codes = Codes(part.codes.indices, part.codes.values * np.sqrt(weights)[:, None])
            shared = self.shareable(
                node, part._replace(codes=codes, errors=part.errors * weights), True, counted
            )
            shared *= weights[:, None]
            gradients[rows], energies[rows] = atom_sums(part.residuals, *part.codes, shared, part.n_atoms)
            return bool(shared.any())

        is_shrunk = is_coarse or (self.plan(node)[:2] == (0, 0) and sparsity > 1 and not is_lasso)
        learned = _shrunk(fit, samples, atoms, _THRESHOLD * is_coarse) if is_shrunk else fit
        if not add(slice(n_atoms), learned, weights * robust.astype(np.float32), True):
            statistics[GAIN:] = 0
        elif len(view.rows) > n_atoms and self.plan(node).is_renewing:
            # Candidates are for the samples that fit badly, so those keep their full weight.
            weights *= batch.weights @ robust / (batch.weights.sum() if coding.is_lasso else 1)
            trial = Fit.of(fit.residuals, view.rows[n_atoms:], 1, Coding(positive=coding.positive))
            if is_lasso:
                trial = penalised(trial, fit.residuals, view.rows[n_atoms:], penalties(batch, coding))
            if add(slice(n_atoms, None), trial, weights, False):
                statistics[RESIDUAL] = self.total(node, fit.errors * weights)
        if is_shrunk or is_lasso:  # only then do residuals have a part along the atoms that they use
            along = np.einsum("ij,ij->i", gradients, view.rows)
            gradients -= along[:, None] * view.rows
            if is_lasso:  # the penalty adds to the curvature on the sphere
                energies += along.clip(0)
        if batch.gaps is not None:  # a gap holds no atom back
            energies *= 1 - batch.gaps.mean()
        return Sums(gradients, energies, statistics)

    def total(self, node: int, terms: np.ndarray) -> float:
        """A sum of one number per sample, as it may leave the node."""
        return float(shareable_terms(terms, self.min_samples(node)).sum())

    def worth(self, node: int, energies: np.ndarray) -> np.ndarray:
        """Energies for renewal. An atom that a short piece of a stream does not use may still be needed."""
        if not self.problem.new_samples:
            return energies
        shared, coded = self.coefficients[node]
        uses = self.problem.new_samples / self.samples_for(1) * (shared / max(1, coded)) ** 2
        own = energies[: self.n_atoms]
        trust = uses / (uses + _TELLING_USES)
        return np.r_[trust * own + (1 - trust) * own.mean(), energies[self.n_atoms :]]

    def step_length(self, node: int, view: View, age: int) -> float:
        """Once per iteration. It shortens while atoms swing to and fro, as with non-negative codes."""
        before, last_move = self._trail[node]
        move = view.rows[: self.n_atoms] - before
        normalise(move)
        cosines = np.sort(np.einsum("ij,ij->i", move, last_move))
        factor = _DAMPING if cosines[len(cosines) // 2] < _SWINGING else _RECOVERY
        self._damping[node] = min(1, max(_LEAST_DAMPING, self._damping[node] * factor))
        before[:], last_move[:] = view.rows[: self.n_atoms], move
        return self._damping[node] * self.plan(node).step_length(self.sparsity(node, age))

    def examine(self, node: int, age: int, periods: float = 1.0) -> None:
        """Code the held-out samples, which were last coded so many `periods` ago."""
        plan, findings = self.plan(node), self._findings[node]
        if self.sparsity(node, age + PERIOD + 1) < self.problem.sparsity:
            return
        size = int(max(self.held_out[node], min(self.counts[node], _FEWEST_EXAMINED)))
        batch = self.batch(self.different_at(node, (0, size)))
        if len(batch.rows) < 2 * self.min_samples(node):
            return
        each, advantages = self._losses(node, batch)
        losses = np.array([self.total(node, batch.weights * loss) for loss in each])
        preference = self.total(node, batch.weights * advantages)
        last = findings[plan.is_mild]
        gain = math.log(last / losses[plan.is_mild]) / periods if last else 1.0
        findings[:] = (
            *(np.minimum(losses, findings[:2]) if last else losses),
            *(self.counts[node] * np.array([gain, preference, 1])),
        )

    def _losses(self, node: int, batch: Batch) -> tuple[list[np.ndarray], np.ndarray]:
        """Each sample's, under full and under mild whitening; and by how much the mild one fits better."""
        (full, mild), coding = self.conditioning.of(node), self.problem.coding

        def fit(whitening: Whitening) -> Fit:
            return self.code(View.of(whitening, self.atoms[node]), batch, self.problem.sparsity)[1]

        mild_fit, alike = fit(mild), np.zeros(len(batch.rows))
        if coding.is_lasso:  # nothing is whitened
            return 2 * [excess_objective(mild_fit, penalties(batch, coding)) + _LEAST_LOSS**2], alike
        # Mildly whitened samples may differ by far less than their length, as on a large offset.
        mild_losses = np.sqrt(mild_fit.errors + _LEAST_LOSS**3)
        if self.plan(node).is_natural:
            return 2 * [mild_losses], alike
        # Both codes are judged in the mild space, which is near the user's own.
        full_fit, white = fit(full), full.forward(batch.rows)
        residuals = mild.forward(full.backward(full_fit.residuals * normalise(white)[:, None]))
        errors = np.square(normalise(residuals) / normalise(mild.forward(batch.rows)))
        advantages = np.log((errors + _LEAST_LOSS) / (mild_fit.errors + _LEAST_LOSS))
        return [np.sqrt(full_fit.errors + _LEAST_LOSS), mild_losses], advantages
