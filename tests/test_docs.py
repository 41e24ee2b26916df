"""Every Python block and every `modalign` command in the README and the docs runs, on tiny stand-ins."""

import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import soundfile
from PIL import Image

from modalign import settings
from modalign.cli import main
from modalign.datasets import load_pairs
from modalign.encoders import hub
from modalign.encoders.base import ENCODERS
from modalign.fusion.base import FUSIONS
from modalign.models import folder as model_folder
from modalign.training import recipe
from tests.tiny_checkpoints import tiny_checkpoint

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(python|sh|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The export tests run that page's samples, and use what they make.
WITH_SAMPLES = [page for page in PAGES if BLOCK.search(page.read_text()) and page.name != "export.md"]
STAND_INS = {
    "dinov2": "dinov2",
    "sentence-transformers/": "bert",
    "whisper": "whisper",
    "siglip": "siglip",
    "SmolLM2": "llama",
}


def stand_in(name, revision=None):
    (kind,) = [kind for part, kind in STAND_INS.items() if part in name]
    return tiny_checkpoint(kind)


@pytest.fixture
def workspace(tmp_path, monkeypatch, scenes, retrieval_model):
    items = load_pairs(scenes).items[:20]
    (tmp_path / "photos").mkdir()
    for row, item in enumerate(items):
        Image.open(item.media["image"].open()).save(tmp_path / "photos" / f"{row}.jpg")
    lines = [f"photos/{row}.jpg,{item.captions[0]}\n" for row, item in enumerate(items)]
    (tmp_path / "pairs.csv").write_text("".join(["image,caption\n", *lines]))
    for row, name in enumerate(["a.jpg", "b.jpg"]):
        shutil.copy(tmp_path / "photos" / f"{row}.jpg", tmp_path / name)
    soundfile.write(tmp_path / "bark.ogg", *soundfile.read(items[0].media["audio"].open()))
    shutil.copy(tmp_path / "bark.ogg", tmp_path / "photos")
    shutil.copytree(retrieval_model, tmp_path / "runs" / "model")
    for name in ("scenes", "scenes-joint"):
        (tmp_path / name).symlink_to(scenes)

    monkeypatch.chdir(tmp_path)
    for module in (hub, model_folder):
        monkeypatch.setattr(module, "download", stand_in)
    for registry in (ENCODERS, FUSIONS):
        monkeypatch.setattr(registry, "classes", dict(registry.classes))
    for kind, default in recipe.RECIPES.items():
        monkeypatch.setitem(
            recipe.RECIPES, kind, replace(default, epochs=1, step_range=(1, 1), validations=1)
        )
    monkeypatch.setitem(settings.PRESETS, "fast", {"seeds": 1})


def commands(block):
    """The arguments of each `modalign` line; under torchrun, those of each worker."""
    for line in block.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] in (["modalign"], ["torchrun"]):
            yield words[words.index("modalign") + 1 :]


@pytest.mark.parametrize("page", WITH_SAMPLES, ids=lambda page: page.name)
def test_the_samples_run(workspace, page):
    names = {}
    for language, block in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
        elif language == "yaml":  # Its first line is a comment that names the file.
            Path(block.splitlines()[0].removeprefix("# ")).write_text(block)
        else:
            for arguments in commands(block):
                assert main(arguments) == 0, arguments


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
