import pytest

from modalign.errors import ModalignError
from modalign.evaluation import caption_scores
from modalign.evaluation.words import caption_words

CANDIDATES = [
    "A brown dog is running through the tall grass.",
    "Two kids play football on a muddy field",
    "a woman's red bike isn't moving",
    "A cat, a cat, a cat!",
    "The man in a blue t-shirt climbs 3.5 metres (slowly).",
]
REFERENCES = [
    [
        "A brown dog runs through the tall grass.",
        "The dog is running through a field.",
        "A puppy in the grass",
    ],
    ["Two children play football on a muddy field.", "Kids kick a ball in the mud."],
    ["A woman's red bike leans on a wall.", "The bike isn't moving.", "A red bicycle by a brick wall"],
    ["A cat sleeps on the sofa."],
    ["A man in a blue T-shirt climbs a rock.", "The climber (a man) cannot reach the top; he's tired."],
]


def test_scores_equal_the_reference_implementation():
    """The values are pycocoevalcap's, after its PTB tokenizer, times 100."""
    scores = caption_scores(CANDIDATES, REFERENCES)
    assert scores.cider == pytest.approx(273.8026049)
    assert scores.bleu4 == pytest.approx(59.1908060)


@pytest.mark.parametrize(
    ("caption", "words"),
    [
        ("The dog’s T-shirt isn't red...", "the dog 's t-shirt is n't red"),
        ('"Look!" -- he cannot; 1,000 U.S. fans at 10:30', "look he can not 1,000 u.s. fans at 10:30"),
        ("the dogs' #1 toy & ball", "the dogs # 1 toy & ball"),
        ("Un CAFE\u0301, très chaud.", "un café très chaud"),
        ("«Собака» бежит.", "собака бежит"),
        ("कुत्ता दौड़ रहा है।", "कुत्ता दौड़ रहा है"),
        ("两只dog在跑。", "两 只 dog 在 跑"),
    ],
)
def test_words(caption, words):
    assert caption_words(caption) == words.split()


def test_a_perfect_caption_gets_full_marks_in_any_script():
    captions = ["一只狗在雪地里跑", "две кошки спят на диване"]
    scores = caption_scores(captions, [[caption] for caption in captions])
    assert (scores.cider, scores.bleu4) == pytest.approx((1000, 100))


def test_empty_captions_score_zero():
    scores = caption_scores(["", "..."], REFERENCES[:2])
    assert (scores.cider, scores.bleu4) == (0, 0)


@pytest.mark.parametrize(
    ("candidates", "references"),
    [([], []), (["a"], []), (["a"], [[]]), (["a"], ["a dog"]), ("ab", [["a"], ["b"]])],
)
def test_mismatched_arguments_are_refused(candidates, references):
    with pytest.raises(ModalignError):
        caption_scores(candidates, references)
