"""The commands and their arguments. Flags are made from the settings' fields and docstring."""

import argparse
from collections.abc import Callable, Collection
from dataclasses import MISSING, fields
from typing import Any, NoReturn

import docstring_parser

from modalign.cli import commands
from modalign.datasets.options import ReadOptions
from modalign.errors import ModalignError, flag
from modalign.settings import Settings

HARDWARE = ("precision", "device")
MODEL_HELP = "A model's folder, or a Hugging Face id."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ModalignError(f"{message}. See `{self.prog} --help`.")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "modalign", description="Align pictures and sounds with text, and compare the ways to do it."
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(run: Callable[..., None], prints_json: bool = False) -> argparse.ArgumentParser:
        added = subparsers.add_parser(
            run.__name__, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        added.set_defaults(run=run)
        if prints_json:
            added.add_argument("--json", dest="as_json", action="store_true", help="Print JSON.")
        return added

    for run, omitted in ((commands.compare, ["fusion"]), (commands.train, ["methods", "seeds", "baseline"])):
        training = command(run)
        training.add_argument("--config", metavar="FILE", help="A YAML file of settings. Flags override it.")
        add_flags(training, Settings, omit=omitted)

    evaluate = command(commands.evaluate, prints_json=True)
    evaluate.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    evaluate.add_argument("--data", required=True, metavar="PATH", help="A caption file or its folder.")
    evaluate.add_argument(
        "--split", help="train, val, test or all. Default: test or, if the data names none, all."
    )
    evaluate.add_argument("--beams", type=int, help="The beam width. Default: the caption model's own.")
    add_flags(evaluate, Settings, only=HARDWARE)
    add_flags(evaluate, ReadOptions)

    inspect = command(commands.inspect, prints_json=True)
    inspect.add_argument("path", metavar="PATH", help="A caption file or its folder.")
    add_flags(inspect, ReadOptions)

    index = command(commands.index)
    index.add_argument(
        "model",
        metavar="[MODEL]",
        help=f"{MODEL_HELP} By default the index's own, or SigLIP 2 for a new one.",
    )
    # A lone argument lands in `model`, and `index` takes it as the folder. With nargs="?", argparse
    # would refuse a flag between the two.
    folder = index.add_argument("folder", metavar="FOLDER", help="Pictures and sounds, at any depth.")
    folder.required = False
    index.add_argument("--out", required=True, metavar="INDEX", help="The index folder to make or update.")
    index.add_argument("--embeddings", metavar="FILE", help="Also save the embeddings, as .npy or .parquet.")
    add_flags(index, Settings, only=(*HARDWARE, "skip_bad"))

    search = command(commands.search, prints_json=True)
    search.add_argument("index", metavar="INDEX", help="A folder that `modalign index` made.")
    search.add_argument("query", metavar="QUERY", help="A text, or a picture or sound file.")
    search.add_argument("--top", type=int, default=10, metavar="K", help="How many results. Default: 10.")
    search.add_argument("--rule", help="cosine, corrected or reranked. Default: the best on validation.")
    search.add_argument("--modality", help="Find only this kind of file: image or audio.")
    search.add_argument("--model", help="Where the index's model is now, if it has moved.")
    search.add_argument("--html", metavar="FILE", help="Also write a page of thumbnails and players.")
    add_flags(search, Settings, only=HARDWARE)

    caption = command(commands.caption)
    caption.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    caption.add_argument("files", metavar="FILE", nargs="+", help="Pictures or sounds.")
    caption.add_argument("--prompt", help="Text with a placeholder, such as '<image> A photo of'.")
    caption.add_argument("--together", action="store_true", help="Fuse the nth picture with the nth sound.")

    ask = command(commands.ask)
    ask.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    ask.add_argument("files", metavar="FILE", nargs="*", help="Pictures and sounds, in the question's order.")
    ask.add_argument("--question", required=True, metavar="TEXT", help="What to ask.")
    for writing in (caption, ask):
        writing.add_argument(
            "--beams", type=int, help="The beam width; 1 is greedy. Default: the model's own."
        )
        writing.add_argument(
            "--max-new-tokens", type=int, metavar="N", help="Default: enough for the longest training text."
        )
        add_flags(writing, Settings, only=HARDWARE)

    explain = command(commands.explain)
    explain.add_argument(
        "models", metavar="MODEL", nargs="*", help="Trained models, or a comparison's folder."
    )
    explain.add_argument("--media", metavar="FILE", nargs="+", default=[], help="A picture, a sound or both.")
    explain.add_argument("--text", help="The sentence to explain, and to match with the media.")
    explain.add_argument("--other-text", metavar="TEXT", help="A second sentence that shares a word with it.")
    explain.add_argument("--word", help="The word to follow through both sentences.")
    explain.add_argument(
        "--text-encoder", metavar="ENCODER", help="Explain this encoder, not the model's own."
    )
    explain.add_argument("--out", default="explain.html", metavar="FILE", help="Default: explain.html.")

    export = command(commands.export)
    export.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    export.add_argument(
        "--format", default="onnx", help="onnx (default), or transformers for --fusion llava."
    )
    export.add_argument("--out", required=True, metavar="DIR", help="The folder to write to.")

    cache = command(commands.cache, prints_json=True)
    cache.add_argument("--clear", action="store_true", help="Delete all cached features.")
    return parser


def add_flags(
    parser: argparse.ArgumentParser, kind: type, only: Collection[str] = (), omit: Collection[str] = ()
) -> None:
    """Values stay strings, and absent flags stay absent: the settings check and complete them."""
    helps = {
        parameter.arg_name: " ".join((parameter.description or "").split())
        for base in kind.__mro__[:-1]
        for parameter in docstring_parser.google.parse(base.__doc__).params
    }
    for setting in fields(kind):
        if setting.name in omit or (only and setting.name not in only):
            continue
        text, default = helps[setting.name].replace("`", "").replace("%", "%%"), setting.default
        options: dict[str, Any] = {"metavar": setting.name.split("_")[-1].upper()}
        if isinstance(default, bool):
            options = {"action": argparse.BooleanOptionalAction}
        elif default is MISSING:
            options = {"metavar": "YAML", "type": yaml_mapping}
        elif default not in (None, ()) and "default" not in text:
            text += f" Default: {default[0] if isinstance(default, tuple) else default}."
        parser.add_argument(flag(setting.name), default=argparse.SUPPRESS, help=text, **options)


def yaml_mapping(text: str) -> dict[str, Any]:
    import yaml

    try:
        mapping = yaml.safe_load(text)
    except yaml.YAMLError:
        mapping = None
    if not isinstance(mapping, dict):
        raise argparse.ArgumentTypeError(f"expected a mapping such as '{{name: value}}', not {text!r}")
    return mapping
