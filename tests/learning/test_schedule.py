"""The block learners' schedule and stop rule, on given sequences of measurements."""

from itertools import pairwise

import numpy as np
import pytest

from ddl_mpi.methods.schedule import Plan, compute_required_effort, drift, ramp_length, ramped_sparsity

SAMPLING_DRIFT = 0.05  # radians per period: atoms that move only with the batches' noise


def count_periods_until_stop(plan, gain, movement, has_replacements=False, limit=30):
    for period in range(1, limit):
        plan = plan.revised(gain, movement, has_replacements)
        if plan.is_at_rest(gain, movement):
            return period
    return None


@pytest.mark.parametrize(("sparsity", "expected_length"), [(1, 0), (2, 5), (3, 10), (10, 20), (1024, 20)])
def test_ramp_rises_from_one_to_full_sparsity(sparsity, expected_length):
    values = [ramped_sparsity(sparsity, iteration) for iteration in range(30)]
    assert ramp_length(sparsity) == values.index(sparsity) == expected_length
    assert values[0] == 1 and values == sorted(values) and values[-1] == sparsity


def test_each_level_shortens_step_without_shrinking_batch():
    for earlier, later in pairwise(Plan(level=level) for level in range(9)):
        assert later.step_length(3) < earlier.step_length(3)
        assert later.batch_factor >= earlier.batch_factor


def test_first_step_is_least_squares_step_at_sparsity_one():
    assert Plan().step_length(1) == 1


@pytest.mark.parametrize("gain", [0.02, 0.5])
def test_stop_rule_never_holds_while_loss_falls(gain):
    assert count_periods_until_stop(Plan(), gain, SAMPLING_DRIFT) is None


def test_stop_rule_never_holds_while_atoms_move():
    assert count_periods_until_stop(Plan(), 0.0, 0.3) is None


@pytest.mark.parametrize(
    ("is_warm", "movement", "has_replacements", "expected_periods"),
    [
        (False, SAMPLING_DRIFT, False, 5),  # two periods without gain, the second of which begins four levels
        (False, SAMPLING_DRIFT, True, 7),  # replacements double the periods without gain
        (True, SAMPLING_DRIFT, False, 1),
        (False, 0.001, False, 1),  # without noise, no level is needed
    ],
)
def test_stop_rule_holds_after_plateau(is_warm, movement, has_replacements, expected_periods):
    assert count_periods_until_stop(Plan.first(is_warm), 0.0, movement, has_replacements) == expected_periods


def test_large_gain_restarts_search_from_warm_start():
    plan = Plan.first(is_warm=True)
    assert not plan.is_renewing
    revised = plan.revised(0.5, SAMPLING_DRIFT, False)
    assert revised.is_renewing and revised.step_length(3) == Plan().step_length(3)


def test_objection_restarts_search_with_more_rounds():
    plan = Plan(level=4, strikes=4).reopened(needs_rounds=True)
    assert (plan.level, plan.effort) == (0, 1)
    assert not plan.is_at_rest(0.0, SAMPLING_DRIFT)


def test_mild_whitening_waits_until_loss_falls_slowly():
    assert not Plan().with_whitening_for(preference=0.5, gain=0.5).is_mild
    assert Plan().with_whitening_for(preference=0.5, gain=0.0).is_mild
    assert not Plan(is_mild=1).with_whitening_for(preference=-0.5, gain=0.5).is_mild


def test_effort_grows_with_uneven_usage():
    assert [compute_required_effort(unevenness) for unevenness in (0, 1, 2.6, 5.3, 10.5)] == [0, 0, 0, 3, 6]


def test_drift_is_rms_distance():
    assert drift(np.array([[0.3, 0], [0, 0.4]]), 0) == pytest.approx(np.sqrt(0.125))


def test_plan_fits_its_wire_format_after_any_measurements():
    rng, plan = np.random.default_rng(0), Plan()
    for _ in range(2000):
        gain, has_replacements = rng.normal(0, 0.05), rng.random() < 0.3
        plan = plan.revised(gain, 10 ** rng.uniform(-4, 0), has_replacements)
        plan = plan.with_effort_for(rng.lognormal(1, 2), has_replacements).with_whitening_for(
            rng.normal(), gain
        )
        plan = plan.reopened(rng.random() < 0.5) if rng.random() < 0.1 else plan
        assert Plan(*bytes(plan)) == plan
