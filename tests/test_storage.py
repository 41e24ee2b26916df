import json
from pathlib import Path

import pytest

from modalign.errors import ModalignError
from modalign.storage import claim_folder, read_versioned, write_versioned


def test_only_version_1_is_migrated_and_newer_ones_are_refused(tmp_path):
    file = tmp_path / "index.json"

    def read(version):
        write_versioned(file, "index", {"size": 1}, version)
        return read_versioned(file, "index", lambda content: {"size": content["size"] + 1})

    assert (read(1), read(2)) == ({"size": 2}, {"size": 1})
    with pytest.raises(ModalignError, match="format version 3.*upgrade"):
        read(3)
    file.write_text(json.dumps({"format": "modalign-index", "format_version": 1}))
    with pytest.raises(ModalignError, match="damaged"):
        read_versioned(file, "index", lambda content: content["size"])


def test_a_folder_has_one_writer_and_is_continued_only_by_consent(tmp_path):
    out = tmp_path / "out"
    with claim_folder(out, "run.json"):
        with pytest.raises(ModalignError, match="Another modalign command"), claim_folder(out, "run.json"):
            pass
        (out / "run.json").write_text("{}")
    with claim_folder(out, "run.json", lambda: None):
        pass
    for conflict, message in ((None, "other files"), (lambda: "holds another run", "another run")):
        with pytest.raises(ModalignError, match=message), claim_folder(out, "run.json", conflict):
            pass
    assert [entry.name for entry in out.iterdir()] == ["run.json"]


def test_a_claim_that_writes_nothing_leaves_nothing(tmp_path):
    with pytest.raises(KeyError), claim_folder(tmp_path / "runs/out", "run.json"):
        raise KeyError
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("out", "message"),
    [("file", "is a file"), ("file/out", "is a file"), ("link", "unmounted"), ("link/out", "unmounted")],
)
def test_files_and_broken_links_are_left_alone(tmp_path, out, message):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to(tmp_path / "disk")
    with pytest.raises(ModalignError, match=message), claim_folder(tmp_path / out, "run.json"):
        pass
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["file", "link"]


def test_a_file_that_windows_holds_for_a_moment_is_still_replaced(tmp_path, monkeypatch):
    replace, refusals = Path.replace, [PermissionError(13, "Access is denied")] * 2

    def replace_when_free(source, target):
        if refusals:
            raise refusals.pop()
        replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_when_free)
    write_versioned(tmp_path / "index.json", "index", {})
    assert [entry.name for entry in tmp_path.iterdir()] == ["index.json"]
