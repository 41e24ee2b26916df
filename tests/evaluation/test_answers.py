import pytest

from modalign.evaluation import answer_accuracy, word_error_rate
from modalign.evaluation.answers import normalise_answer


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("The Table.", "table"),
        ("two", "2"),
        ("garbage_bin", "Garbage bin"),
        ("1,000", "1000"),
        ("don’t", "dont"),
    ],
)
def test_forms_of_one_answer_are_equal(first, second):
    assert normalise_answer(first) == normalise_answer(second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("1.5", "15"),
        ("-3", "3"),
        ("table, chair", "table"),
        ("A", ""),
        ("+", "-"),
        ("猫", "犬"),
        ("1, 2", "12"),
    ],
)
def test_other_answers_stay_apart(first, second):
    assert normalise_answer(first) != normalise_answer(second)


def test_accuracy_is_over_questions_and_resampled_by_item():
    accuracy = answer_accuracy(
        [["red", "Two", "cup"], ["sofa"]], [[["red"], ["2"], ["cup, pen"]], [["couch", "sofa"]]]
    )
    assert accuracy.value == 75 and len(accuracy.per_item) == 2


def test_the_word_error_rate_counts_each_kind_of_error_over_all_words():
    transcripts = ["One two four.", "go", "", "a b c"]
    references = [["one two three"], ["GO", "go on"], ["stop it"], ["a b"]]
    assert word_error_rate(transcripts, references).value == pytest.approx(100 * (1 + 0 + 2 + 1) / 8)
