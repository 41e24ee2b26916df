import pytest

from modalign.comparison.verdict import caveats, recommend, verdict
from tests.comparison.made_up_results import SCORES, gap, made_up_results


def test_the_winner_is_named_with_gap_interval_and_cost():
    assert verdict(made_up_results()) == (
        "The perceiver beats the converter by 2.2 points of mean recall (70.6 against 68.4; "
        "95% interval 0.7 to 3.7), and takes 2.0× the training time and 2.0× the inference time."
    )


def test_the_converter_can_win_on_captions():
    sentence = verdict(made_up_results("caption", scores={"converter": 60.0, "perceiver": 55.0}))
    assert sentence.startswith("The converter beats the perceiver by 5.0 points of CIDEr-D")
    assert "0.50× the training time" in sentence


def test_an_interval_that_spans_zero_names_no_winner():
    sentence = verdict(made_up_results(scores={"converter": 70.0, "perceiver": 70.4}))
    assert "no measurable difference" in sentence and "−1.1 to 1.9" in sentence and "beats" not in sentence


def test_a_bound_near_zero_is_not_rounded_onto_it():
    assert "0.02 to 3.02" in verdict(made_up_results(scores={"converter": 71.52, "perceiver": 70.0}))


def test_without_both_strategies_there_is_no_contest():
    assert "70.0, from mine" in verdict(made_up_results(scores={"converter": 60.0, "mine": 70.0}))


def test_a_sound_run_has_only_the_caveat_of_its_objective():
    [caveat] = caveats(made_up_results())
    assert "language model's token space" in caveat
    assert caveats(made_up_results("caption")) == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda results: results.update(seeds=[0]), "one seed"),
        (lambda results: results.update(chance=67.0), "above chance (67.0): converter."),
        (lambda results: results.update(tested=40), "Only 40 items"),
        (lambda results: results["data"].update(synthetic=True), "synthetic"),
        (lambda results: results["data"].update(skipped=3), "count in no score: 3"),
        (lambda results: results["methods"]["perceiver"].update(best_epoch=0), "as it was at step 0"),
        (lambda results: results.update(start="cca"), "what their tokens add"),
        (
            lambda results: results.update(folds=5, seeds=[0]),
            "gallery of about 1,000 items, where chance is 0.5",
        ),
        (lambda results: results["methods"]["perceiver"].update(parameters=10), "not equal"),
    ],
)
def test_each_weakness_adds_one_caveat(change, words):
    results = made_up_results()
    change(results)
    first, _ = caveats(results)
    assert words in first


@pytest.mark.parametrize(
    ("scores", "words"),
    [
        ({"pool": 68.0}, "The converter does not measurably beat the pool control"),
        ({"cca": 69.0}, "The converter does not measurably beat the cca control"),
        ({"zero-shot": 90.0}, "The converter and perceiver do not measurably beat the zero-shot model"),
    ],
)
def test_a_strategy_that_does_not_beat_a_baseline_is_named(scores, words):
    assert caveats(made_up_results(scores=SCORES | scores))[0].startswith(words)


def test_captions_that_ignore_the_input_are_named():
    results = made_up_results("caption")
    results["differences"]["converter-wrong_media"] = gap("converter", "wrong_media", "cider", 0.4)
    [caveat] = caveats(results)
    assert "wrong input" in caveat


def test_unequal_budgets_are_named_at_any_point_of_a_sweep():
    results, smallest = made_up_results(), made_up_results()
    smallest["methods"]["converter"]["tokens"], smallest["methods"]["perceiver"]["tokens"] = 2, 1
    results["sweep"] = [smallest, made_up_results()]
    assert "the converter has 2 tokens and the perceiver 1" in caveats(results)[0]


@pytest.mark.parametrize(
    ("scores", "chosen", "words"),
    [
        (
            {},
            "perceiver",
            "70.6 is measurably better than converter's 68.4, the next best; it takes 2 min to train",
        ),
        (
            {"converter": 70.0},
            "converter",
            "70.0 is not measurably worse than perceiver's 70.6, and it is the cheapest",
        ),
        ({"converter": 71.0}, "converter", "71.0 is the best"),
        ({"cca": 70.0}, "cca", "Use cca, a control that neither strategy measurably beats"),
        ({"cca": 80.0}, "cca", "Use cca, a control that neither strategy measurably beats"),
        ({"perceiver+cca": 75.0}, "perceiver+cca", "measurably better than perceiver's 70.6"),
    ],
)
def test_the_cheapest_method_that_is_as_good_as_the_best_is_recommended(scores, chosen, words):
    results = made_up_results(scores=SCORES | scores)
    results["methods"]["cca"]["train_seconds"] = 2.0
    method, advice = recommend(results)
    assert method == chosen and words in advice and advice.count(". ") == 0


def test_a_lone_method_is_said_to_be_alone():
    assert "the only method in this run" in recommend(made_up_results(scores={"cca": 60.0}))[1]


@pytest.mark.parametrize("scores", [{"pool": 45.0}, {"pool": 68.5, "converter": 60.0}])
def test_a_poor_method_is_not_recommended_for_its_wide_interval(scores):
    results = made_up_results(scores=SCORES | scores)
    results["differences"]["perceiver-pool"] |= {"interval": [-10.0, 60.0], "measurable": False}
    method, advice = recommend(results)
    assert method == "perceiver" and "no other method's lies within its interval" in advice
