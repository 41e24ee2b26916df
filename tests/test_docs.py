"""Every sample in the README and the docs runs, on tiny stand-ins: today's, and those of release 7644ce5.

`released_docs/` has that release's Python, sh and yaml blocks, by page. Never change them. The export
page's command stands apart, since it writes to the same folder as that page's Python.
"""

import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import numpy as np
import pytest
import soundfile
from PIL import Image

from modalign.cli import main
from modalign.settings import PRESETS
from modalign.training.recipe import RECIPES
from tests.tiny_checkpoints import tiny_checkpoint

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(python|sh|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STAND_INS = {
    "dinov2": "dinov2",
    "sentence-transformers/": "bert",
    "whisper": "whisper",
    "siglip": "siglip",
    "SmolLM2": "llama",
}


class Sample(NamedTuple):
    """A Python block, a yaml block, or one command of an sh block."""

    language: str
    text: str


def samples_in(markdown):
    samples = []
    for language, block in BLOCK.findall(markdown):
        if language == "sh":
            lines = [shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()]
            samples += [Sample("sh", shlex.join(words)) for words in lines if words]
        else:
            samples.append(Sample(language, block))
    return samples


def still_to_run(samples, covered):
    """The samples that are not `covered`, and the earlier ones whose names or files they may need."""
    needed = []
    for sample in reversed(samples):
        if sample.language == "sh":
            outs = re.findall(r"--out (\S+)", sample.text)
            builds_for_later = any(out in later.text for out in outs for later in needed)
        else:
            builds_for_later = bool(needed)
        if builds_for_later or sample not in covered:
            needed.insert(0, sample)
    return needed


def pages_to_run():
    today = {page.name: samples_in(page.read_text()) for page in PAGES}
    covered = {sample for samples in today.values() for sample in samples}
    # The export tests run that page's Python blocks, and use what they make.
    covered -= {sample for sample in today.pop("export.md") if sample.language != "python"}
    released = {
        f"released-{page.name}": still_to_run(samples_in(page.read_text()), covered)
        for page in sorted((ROOT / "tests/released_docs").glob("*.md"))
    }
    return [pytest.param(samples, id=name) for name, samples in (today | released).items() if samples]


def stand_in(repo_id, **_):
    (kind,) = [kind for part, kind in STAND_INS.items() if part in repo_id]
    return str(tiny_checkpoint(kind))


@pytest.fixture
def workspace(tmp_path, monkeypatch, scenes, retrieval_model):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    Path("photos").mkdir()
    for row in range(20):
        Image.fromarray(random.integers(256, size=(3, 4, 3), dtype=np.uint8)).resize((48, 36)).save(
            f"photos/{row}.jpg"
        )
    lines = [f"photos/{row}.jpg,a {('dog', 'cat')[row % 2]} in picture {row}\n" for row in range(20)]
    Path("pairs.csv").write_text("".join(["image,caption\n", *lines]))
    questions = [f"photos/{row}.jpg,What is it?,a {('dog', 'cat')[row % 2]}\n" for row in range(20)]
    Path("questions.csv").write_text("".join(["image,question,answer\n", *questions]))
    shutil.copytree(tiny_checkpoint("llama"), "HuggingFaceTB/SmolLM2-135M")  # For transformers' own loaders.
    for row, name in enumerate(["a.jpg", "b.jpg"]):
        shutil.copy(f"photos/{row}.jpg", name)
    soundfile.write("bark.ogg", random.uniform(-0.5, 0.5, 8_000), 16_000)
    shutil.copy("bark.ogg", "photos")
    shutil.copytree(retrieval_model, "runs/model")
    for name in ("scenes", "scenes-binding", "scenes-joint"):
        Path(name).symlink_to(scenes)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", stand_in)
    for kind, default in RECIPES.items():
        monkeypatch.setitem(RECIPES, kind, replace(default, epochs=1, step_range=(1, 1), validations=1))
    monkeypatch.setitem(PRESETS, "fast", {**PRESETS["fast"], "seeds": 1})


def run_command(words):
    """Under torchrun, one worker runs. Scripts and make targets take too long, and only have to exist."""
    if words[0] in ("modalign", "torchrun"):
        assert main(words[words.index("modalign") + 1 :]) == 0, words
    elif words[0] == "make":
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
    elif words[0] == "python" and words[1].startswith("scripts/"):
        assert (ROOT / words[1]).is_file()


@pytest.mark.parametrize("samples", pages_to_run())
def test_the_samples_run(workspace, samples):
    names = {}
    for language, text in samples:
        if language == "python":
            exec(text, names)
        elif language == "yaml":  # Its first line is a comment that names the file.
            Path(text.splitlines()[0].removeprefix("# ")).write_text(text)
        else:
            run_command(shlex.split(text))


def test_a_released_sample_that_today_lacks_runs_after_what_it_needs():
    page = samples_in(
        "```python\nimport modalign\n```\n"
        "```sh\nmodalign train --out one\nmodalign train --out two\nmodalign evaluate two\n```\n"
        "```python\nprint(modalign)\n```\n"
    )
    assert still_to_run(page, covered=set(page)) == []
    assert still_to_run(page, covered=set(page) - {page[3]}) == [page[0], page[2], page[3]]
    assert still_to_run(page, covered=set()) == page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
