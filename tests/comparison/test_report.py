import json
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from modalign.comparison.report import CaptionExample, QueryExample, write_report
from modalign.datasets import Item, as_media
from tests.comparison.made_up_results import made_up_results

MARKUP = '"><script>alert(1)</script> $\\frac{$ {{ 7 * 7 }} 狗'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


@pytest.fixture
def report(tmp_path):
    def write(results, examples=()):
        write_report(tmp_path / "report.html", json.loads(json.dumps(results)), examples)
        return Page(tmp_path / "report.html")

    return write


@pytest.fixture
def item(tmp_path):
    Image.new("RGB", (32, 32), "teal").save(tmp_path / "teal.png")
    media = {"image": tmp_path / "teal.png", "audio": (np.zeros(800, np.float32), 16_000), "depth": [1.0]}
    return Item({modality: as_media(raw) for modality, raw in media.items()}, ("a teal square", MARKUP))


def test_a_retrieval_report_has_every_section_in_one_file(report, item, tmp_path):
    hits = {"converter": [(item, False)], "perceiver": [(item, True)]}
    example = QueryExample("a teal square", item, hits, {"converter": 14, "perceiver": 1})
    page = report(made_up_results(modality_sets=("joint", "image", "audio"), budgets=(1, 4)), [example])
    for words in (
        *("The verdict.", "A caveat.", "68.7 to 72.5", "1,250,000", "−3.7 to −0.7", "audio alone"),
        *("Quality against cost", "Learning curves", "hubness", "matching head", "missed: 14", "rank 1"),
        *("<list in memory>", "modalign compare --data photos", "preset"),
    ):
        assert words in page.text
    kinds = {source.partition(";")[0] for source in page.sources}
    assert kinds == {"data:image/svg+xml", "data:image/jpeg", "data:audio/mpeg"}
    assert str(tmp_path) not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_caption_report_shows_the_control_and_the_nearest_words(report, item):
    example = CaptionExample(item, {"converter": "a green box", "perceiver": ""}, [["teal", "blue"]])
    page = report(made_up_results("caption"), [example])
    for words in ("CIDEr-D", "3.412", "a green box", "(nothing)", "teal · blue", "lower is better"):
        assert words in page.text
    assert "R@1" not in page.text and "worse" not in page.text.partition("(lower is better)")[2]


def test_users_text_stays_text(report, item):
    results = made_up_results(scores={MARKUP: 70.0})
    results["data"].update(name=MARKUP, notes=[MARKUP, "caf\udce9.jpg"])
    results.update(command=MARKUP, verdict=MARKUP, caveats=[MARKUP], settings={MARKUP: MARKUP})
    page = report(results, [QueryExample(MARKUP, item, {MARKUP: [(item, True)]}, {MARKUP: 1})])
    assert "script" not in page.tags
    assert page.text.count("alert(1)") == page.text.count(MARKUP) > 10


def test_sections_with_nothing_to_show_are_left_out(report):
    results = made_up_results(scores={"cca": 60.0})
    results["methods"]["cca"].update(tokens=None, inference_mflops=None, best_epoch=None)
    page = report(results)
    for heading in ("Differences", "Learning curves", "Quality against cost", "Examples", "Each modality"):
        assert heading not in page.text
