"""Pretrained checkpoints, from the Hugging Face Hub or a folder: pinned, strict, and free of code."""

import copy
import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from modalign.errors import ModalignError, is_out_of_memory
from modalign.kernels import forget_attention_kernel
from modalign.progress import note

SMALL_FILES = ["*.json", "*.txt", "*.model"]
FILE_PATTERNS = [*SMALL_FILES, "model*.safetensors"]
MODEL_FOLDER_PATTERNS = [*FILE_PATTERNS, "adapter_model.safetensors"]
UNUSED_WEIGHTS = re.compile(r"\bpooler\.|masked_spec_embed")
PROCESSOR_PARTS = {
    "AutoTokenizer": "tokenizer",
    "AutoImageProcessor": "image_processor",
    "AutoFeatureExtractor": "feature_extractor",
}


class Checkpoint:
    """`revision` is a Hub commit or, for a folder, a hash of its files.

    Without `weights`, only the config and the preprocessing are downloaded or hashed.
    """

    def __init__(self, name: str | Path, revision: str | None = None, *, weights: bool = True) -> None:
        self.patterns = FILE_PATTERNS if weights else SMALL_FILES
        self.from_hub = not Path(name).is_dir()
        if self.from_hub:
            self.name = str(name)
            self.folder = download(self.name, revision, self.patterns)
            self.revision = self.folder.name
            return
        self.folder = Path(name).resolve()
        self.name = str(self.folder)
        self.revision = hash_folder(self.folder, self.patterns)
        if revision not in (None, self.revision):
            raise ModalignError(
                f"The files in {self.name} have changed since this model was trained on them."
            )

    def config(self) -> Any:
        from transformers import AutoConfig

        config = self.load(AutoConfig)
        forget_attention_kernel(config)
        return config

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        tokenizer = self.load(AutoTokenizer)
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)):  # What transformers makes of no files.
            if self._fetch_the_rest():
                return self.tokenizer()
            raise ModalignError(f"{self.name} has no tokenizer files.")
        return tokenizer

    def model(self, model_class: Any, dtype: torch.dtype, **options: Any) -> Any:
        """The model, in eval mode. Weights that it lacks are an error, never left random."""
        options = {"config": self.config(), **options}
        model, loading = self.load(
            model_class, dtype=dtype, use_safetensors=True, output_loading_info=True, **options
        )
        if missing := sorted(key for key in loading["missing_keys"] if not UNUSED_WEIGHTS.search(key)):
            raise ModalignError(
                f"The weights of {self.name} do not fit its config: {len(missing)} are missing, "
                f"such as {missing[0]}."
            )
        return model.eval()

    def load(self, loader: Any, **options: Any) -> Any:
        """Call `loader.from_pretrained` on the local files."""
        try:
            with quiet_transformers():
                return loader.from_pretrained(self.folder, trust_remote_code=False, **options)
        except Exception as error:  # transformers raises many types on damaged files.
            if is_out_of_memory(error):
                raise
            if self._fetch_the_rest():
                return self.load(loader, **options)
            raise ModalignError(
                f"Cannot load {self.name}: {first_line(error)} "
                "(modalign reads safetensors weights, and never runs a checkpoint's own code.)"
            ) from error

    def _fetch_the_rest(self) -> bool:
        """Whether new files came. Another program may have downloaded only those that it needed."""
        before = set(self.folder.iterdir())
        return self.from_hub and set(_fetch(self.name, self.revision, self.patterns).iterdir()) != before

    def settings(self, name: str) -> Any:
        """A JSON file at the top of the checkpoint; empty where there is none."""
        file = self.folder / name
        return json.loads(file.read_bytes()) if file.exists() else {}

    def file(self, path: str) -> Path:
        """A file in a subfolder. Those are downloaded only when asked for."""
        file = self.folder / path
        if ".." in Path(path).parts or not file.is_relative_to(self.folder):
            raise ModalignError(f"{self.name} names a file outside its folder: {path}")
        if self.from_hub and not file.exists():
            _fetch(self.name, self.revision, [path])
        if not file.is_file():
            raise ModalignError(f"{self.name} lacks {path}.")
        return file


class LoadedCheckpoint(Checkpoint):
    """A transformers model that is in memory already. Encoders take a copy, and leave it as it is.

    Without a `preprocessor`, that is read from where the model was loaded from.
    """

    def __init__(self, model: Any, preprocessor: Any = None) -> None:
        if not hasattr(model, "save_pretrained") or not hasattr(model, "config"):
            raise ModalignError(
                f"A {type(model).__name__} is neither a transformers model nor an Encoder. "
                "Wrap it in an Encoder, which says how to prepare its inputs."
            )
        self.source, self.preprocessor = model, preprocessor
        self.name, self.revision, self.from_hub = type(model).__name__, "", False

    def config(self) -> Any:
        config = copy.deepcopy(self.source.config)
        config.architectures = [self.name]
        forget_attention_kernel(config)
        return config

    def settings(self, name: str) -> Any:
        return {}

    def load(self, loader: Any, **options: Any) -> Any:
        if "config" in options:
            weights = {key: value.clone() for key, value in self.source.state_dict().items()}
            with quiet_transformers():
                return model_class_of(loader, options["config"]).from_pretrained(
                    None, state_dict=weights, **options
                )
        if self.preprocessor is not None:  # A processor holds one part for each modality.
            return getattr(self.preprocessor, PROCESSOR_PARTS[loader.__name__], self.preprocessor)
        if not self.source.name_or_path:
            raise ModalignError(f"Give this {self.name}'s tokenizer or processor too, as preprocessor=.")
        return Checkpoint(self.source.name_or_path, weights=False).load(loader)


def model_class_of(loader: Any, config: Any) -> Any:
    """The class that `loader` builds, which may be an auto class; None if that knows of none."""
    import transformers

    mappings = {
        transformers.AutoModel: transformers.MODEL_MAPPING,
        transformers.AutoModelForCausalLM: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.AutoModelForSeq2SeqLM: transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    }
    if loader not in mappings:
        return loader
    known = mappings[loader].get(type(config), None)  # Its default is required.
    return known[0] if isinstance(known, tuple) else known


def download(name: str, revision: str | None = None, patterns: list[str] = FILE_PATTERNS) -> Path:
    """The local copy of a Hub repository. The network is used only when there is no whole one yet."""
    from huggingface_hub import errors

    with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
        folder = _snapshot(name, revision, patterns, local_files_only=True)
        if patterns == SMALL_FILES or any(folder.glob("*.safetensors")):
            return folder
    return _fetch(name, revision, patterns)


def _fetch(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Download the files that the local copy lacks."""
    from huggingface_hub import errors
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
        note(f"Downloading {name}." if patterns == FILE_PATTERNS else f"Fetching files of {name}.")
        return _snapshot(name, revision, patterns, local_files_only=False)
    except errors.GatedRepoError as error:
        raise ModalignError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run: hf auth login"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModalignError(f"{name} has no revision {revision} on the Hugging Face Hub.") from error
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
        raise ModalignError(
            f"{name!r} is neither a folder nor a model on the Hugging Face Hub. "
            "Check the spelling or, if it is private, run: hf auth login"
        ) from error
    except Exception as error:  # The HTTP client, the Xet client and the disk each raise their own types.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        raise ModalignError(
            f"{name!r} is not a folder, is not downloaded yet, and could not be fetched from the Hugging "
            f"Face Hub ({first_line(cause or error)}). Check the spelling and the network and try again, "
            "or give a folder that holds the model."
        ) from error


def _snapshot(name: str, revision: str | None, patterns: list[str], local_files_only: bool) -> Path:
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns if local_files_only else [*patterns, "chat_template.jinja"],
            ignore_patterns=None if "/" in patterns[0] else ["*/*"],
            local_files_only=local_files_only,
        )
    )


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def hash_folder(folder: Path, patterns: list[str]) -> str:
    digest = hashlib.sha256()
    for path in sorted({path for pattern in patterns for path in folder.glob(pattern)}):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its warnings are not for our users: loading one tower of two lists the other's as unexpected."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
