import numpy as np
import pytest
from scipy import stats

from modalign.errors import ModalignError
from modalign.evaluation import Statistic, difference, estimate, ratio_statistic
from modalign.evaluation.statistics import mean_of_ratios
from scripts.calibrate_verdict import Scenario, calibrate


def mean(values):
    return ratio_statistic(values, np.ones(len(values)))


def constant(*values):
    return [mean(np.full(10, value)) for value in values]


def test_a_ratio_weighs_items_by_their_denominators():
    assert ratio_statistic([2.0, 18.0], [1, 3]).value == 5


def test_with_one_run_the_interval_is_the_items_t_interval():
    values = np.random.default_rng(0).normal(10, 2, 200)
    result, expected = estimate([mean(values)]), stats.ttest_1samp(values, 0).confidence_interval()
    assert (result.low, result.high) == pytest.approx(tuple(expected), abs=0.02)
    assert result == estimate([mean(values)])


def test_without_item_noise_the_interval_is_welchs():
    first, second = [5.0, 5.5, 6.3], [4.0, 4.1, 4.4, 4.2]
    result = difference(constant(*first), constant(*second))
    expected = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert (result.low, result.high) == pytest.approx(tuple(expected))


def test_a_deterministic_method_needs_only_one_run():
    result = difference(constant(5.0, 5.5, 6.3), constant(4.0))
    expected = stats.ttest_1samp([1.0, 1.5, 2.3], 0).confidence_interval()
    assert (result.low, result.high) == pytest.approx(tuple(expected))


def test_pairing_finds_a_gap_that_separate_intervals_hide():
    random = np.random.default_rng(0)
    values = random.normal(50, 10, 100)
    better, worse = [mean(values + random.normal(0.5, 0.1, 100))], [mean(values)]
    assert estimate(better).low < estimate(worse).value
    forward, backward = difference(better, worse), difference(worse, better)
    assert forward.measurable and backward.measurable
    assert (backward.low, backward.high) == pytest.approx((-forward.high, -forward.low))
    assert not difference(worse, worse).measurable


def test_a_perfect_score_is_still_uncertain():
    result = estimate([Statistic(np.tile([100.0, 1.0], (60, 1)), mean_of_ratios, ceiling=100)])
    assert (result.low, result.high) == (95, 100)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: estimate([]), "at least one run"),
        (lambda: estimate([mean([1.0])]), "at least 2 test items"),
        (lambda: difference(constant(1.0), [mean([1.0, 2.0])]), "same test items"),
        (lambda: mean([1.0, np.nan]), "NaN"),
        (lambda: ratio_statistic([1.0], [1, 2]), "for each test item"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ModalignError, match=message):
        call()


def test_equal_methods_are_seldom_called_different():
    assert calibrate(Scenario("equal", items=200, seed_spread=2.0), trials=100)[0] <= 5


def test_a_three_point_gap_is_mostly_found():
    assert calibrate(Scenario("gap", gap=3.0), trials=30)[0] >= 80
