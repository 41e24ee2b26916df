import runpy
import sys
from pathlib import Path

import yaml

import modalign

SCRIPTS = Path(__file__).parents[1] / "scripts"


def test_the_three_scripts(quick, scenes, tmp_path, monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, "--data", str(scenes), *map(str, arguments)])
        runpy.run_path(str(SCRIPTS / script), run_name="__main__")
        return capsys.readouterr().out

    config = tmp_path / "config.yaml"
    config.write_text(yaml.safe_dump({**quick, "epochs": 0.5, "methods": ["converter", "perceiver"]}))
    assert "Mean recall on validation" in run(
        "train_alignment.py", "--config", config, "--out", tmp_path / "one"
    )
    recall = modalign.evaluate(tmp_path / "one", scenes)["image_to_text"]["R@1"]
    assert f"image_to_text, cosine:  R@1 {recall:.1f}" in run("evaluate_retrieval.py", tmp_path / "one")
    printed = run("compare_fusion.py", "--config", config, "--seeds", 1, "--out", tmp_path / "both")
    assert "perceiver" in printed and (tmp_path / "both" / "report.html").exists()
