from dataclasses import fields

import pytest

from modalign import ModalignError
from modalign.cli.parser import build_parser
from modalign.settings import Settings, resolve_settings


def from_flags(*arguments):
    options = vars(build_parser().parse_args(["compare", *arguments]))
    del options["run"]
    return resolve_settings(**options)


def test_flags_yaml_and_keywords_are_one_definition(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("tokens: [1, 4]\nlearning-rate: 1e-3\nskip_bad: true\nencoders: {sensor: mine}\n")
    flags = ["--tokens", "1,4", "--learning-rate", "1e-3", "--skip-bad", "--encoders", "{sensor: mine}"]
    expected = resolve_settings(
        tokens=(1, 4), learning_rate=0.001, skip_bad=True, encoders={"sensor": "mine"}
    )
    assert from_flags(*flags) == from_flags("--config", str(config)) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_flags_override_the_file_which_overrides_the_preset(tmp_path, encoding):
    config = tmp_path / "config.yaml"
    config.write_text("preset: accurate\r\nrerank: false\r\nseeds: 5\r\n", encoding=encoding)
    settings = from_flags("--config", str(config), "--seeds", "2")
    assert (settings.image_encoder, settings.rerank, settings.seeds) == ("facebook/dinov2-base", False, 2)


def test_own_data_gets_pretrained_encoders_and_the_scenes_need_no_download():
    assert resolve_settings(data="pairs.csv").image_encoder == "facebook/dinov2-small"
    assert resolve_settings().image_encoder == "scratch"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"epoch": 3}, "Did you mean epochs"),
        ({"epochs": "many"}, "epochs"),
        ({"epochs": "nan"}, "^epochs must be above 0"),
        ({"tokens": "4,0"}, "^tokens must be above 0"),
        ({"preset": "fastest"}, "'fast', 'accurate'"),
    ],
)
def test_a_bad_setting_is_named(given, cause):
    with pytest.raises(ModalignError, match=cause):
        resolve_settings(**given)


def test_every_setting_has_a_flag(capsys):
    for command in ("compare", "train"):
        with pytest.raises(SystemExit):
            build_parser().parse_args([command, "--help"])
    shown = capsys.readouterr().out
    assert all(f"--{setting.name.replace('_', '-')}" in shown for setting in fields(Settings))


def test_a_folder_named_scenes_is_the_users_own_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scenes").mkdir()
    assert resolve_settings(data="scenes").preset == "fast"
