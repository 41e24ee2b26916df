"""Fill a template. Whatever a user wrote stays text."""

from functools import cache
from pathlib import Path, PurePath
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from modalign.errors import ModalignError
from modalign.storage import RUN_FILE, claim_file

MISSING = "–"
FOOTER = b"<footer>Made by modalign."  # As in base.html.
FOOTER_BYTES = 512


def render(template: str, **context: Any) -> str:
    """Render `template`, a file name in `modalign/pages/templates`."""
    return _environment().get_template(template).render(context)


def page_path(name: str | Path) -> Path:
    """Where a page may be written: a slip of the hand must not overwrite a file of the user's."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise ModalignError(
            f"{path} is not an HTML file, so it is left alone. Name a file that ends in .html."
        )
    return claim_file(path, _is_replaceable_page)


def _is_replaceable_page(file: Path) -> bool:
    """One of our pages, but not a run's report, which took training to make."""
    if file.name == "report.html" and (file.parent / RUN_FILE).exists():
        return False
    with file.open("rb") as page:
        page.seek(max(0, file.stat().st_size - FOOTER_BYTES))
        return FOOTER in page.read()


def number(value: float | None, digits: int = 1, signed: bool = False) -> str:
    """1,234.5, with a true minus sign."""
    if value is None:
        return MISSING
    return format(value, f"{'+' if signed else ''}z,.{digits}f").replace("-", "−")


def quantity(value: float | None) -> str:
    """About three significant digits, for costs that span many orders of magnitude."""
    if not value:
        return number(value, 0)
    if value < 0.1:
        return f"{value:.2g}"
    return number(value, 0 if value >= 100 else 1 if value >= 10 else 2)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("modalign.pages"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, quantity=quantity, file_name=lambda name: PurePath(name).name)
    return environment
