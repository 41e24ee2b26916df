"""How an index names its model, finds it again, and tells it from any other."""

from pathlib import Path

from modalign.errors import ModalignError
from modalign.indexing.manifest import ModelLink, follow_link, link_to
from modalign.models.folder import fingerprint, load
from modalign.models.model import Model

ModelSource = Model | str | Path


def as_model(source: ModelSource, precision: str, device: str) -> Model:
    return source if isinstance(source, Model) else load(source, precision=precision, device=device)


def link_model(model: Model, source: ModelSource, index: Path) -> ModelLink:
    if model.folder is None and model.spec.fusion != "zero-shot":
        raise ModalignError("This model is not saved, so an index could not find it again.")
    name = str((model.folder or model.spec.encoders["text"].name) if isinstance(source, Model) else source)
    on_hub = not Path(name).is_dir()
    return ModelLink(name if on_hub else link_to(Path(name), index), on_hub, fingerprint(model))


def locate_model(link: ModelLink, index: Path) -> str | Path:
    if link.on_hub:
        return link.name
    folder = follow_link(link.name, index)
    if not folder.is_dir():
        raise ModalignError(f"The model of {index} is no longer at {folder}. Say where it is with --model.")
    return folder


def check_same_model(link: ModelLink, given_fingerprint: str, index: Path, remedy: str) -> None:
    if link.fingerprint != given_fingerprint:
        origin = link.name if link.on_hub else follow_link(link.name, index)
        raise ModalignError(f"{index} was made by another model: the one that was then at {origin}. {remedy}")
