import pytest

from modalign import ModalignError
from modalign.registry import Registry, parameters_of


def test_an_installed_package_offers_a_class_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "gait_plugin.py").write_text("class Motion: ...\n")
    metadata = tmp_path / "gait_plugin-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: gait-plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[modalign.encoders]\nmotion = gait_plugin:Motion\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry = Registry("encoder", "modalign.encoders")
    assert registry["motion"].__name__ == "Motion"
    with pytest.raises(ModalignError, match="Known: motion"):
        registry["gait_plugin:Motion"]


def test_an_annotation_may_name_what_only_a_type_checker_imports():
    class Motion:
        def __init__(self, skeleton: Skeleton, joints: int = 17): ...  # noqa: F821

    assert parameters_of(Motion)["joints"].default == 17
