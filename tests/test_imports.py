"""Imports point one way. The source is read, so imports inside functions and for types count too."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import modalign

SOURCE = Path(modalign.__file__).parent
ORDER = [
    "datasets",
    "encoders",
    "features",
    "fusion",
    "language",
    "evaluation",
    "models",
    "training",
    "pages",
    "comparison",
    "indexing",
    "explanation",
    "exporting",
    "cli",
]
# Any package may import these. `__init__` and `__main__` are the entry points, and stand above all.
SHARED_MODULES = sorted(file.stem for file in SOURCE.glob("*.py") if not file.stem.startswith("__"))


def imported_parts(source, package):
    """What `source` imports from directly below modalign: packages, modules and public names."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    # A bare `import modalign` reaches the whole public API.
    return {[*name.split("."), "__init__"][1] for name in names if name.split(".")[0] == "modalign"}


def imports_outside(allowed, files):
    return [
        f"{file.relative_to(SOURCE)} imports {part}"
        for file in files
        for part in imported_parts(file.read_bytes(), ".".join(file.parent.relative_to(SOURCE.parent).parts))
        if part not in {*allowed, *SHARED_MODULES}
    ]


@pytest.mark.parametrize(
    ("source", "part"),
    [
        ("import modalign.training.loop as loop", "training"),
        ("from modalign import errors, training", "training"),
        ("def late():\n    from modalign.training.loop import fit", "training"),
        ("from ..training import loop", "training"),
        ("from modalign import train", "train"),
        ("import modalign", "__init__"),
    ],
)
def test_every_form_of_import_is_seen(source, part):
    assert part in imported_parts(source, "modalign.fusion")


def test_every_package_has_a_place_in_the_order():
    assert {file.relative_to(SOURCE).parts[0] for file in SOURCE.glob("*/**/*.py")} == set(ORDER)


@pytest.mark.parametrize("package", ORDER)
def test_a_package_imports_only_those_before_it(package):
    allowed = ORDER[: ORDER.index(package) + 1]
    if package == "cli":
        allowed += ["__init__", *modalign.__all__]
    assert imports_outside(allowed, (SOURCE / package).rglob("*.py")) == []


@pytest.mark.parametrize("module", SHARED_MODULES)
def test_a_shared_module_imports_no_package(module):
    assert imports_outside(["datasets"] if module == "settings" else [], [SOURCE / f"{module}.py"]) == []


def test_no_package_or_module_shares_a_public_name():
    """Importing `modalign.x` sets the attribute `x`, which would hide the function `modalign.x`."""
    assert set(modalign.__all__) & {*ORDER, *SHARED_MODULES} == set()
