"""What each command prints. The work is done by the public function of the same name."""

import json
from dataclasses import asdict
from typing import Any

import modalign
from modalign import datasets
from modalign.cli.tables import comparison_table, evaluation_summary, evaluation_table, print_table
from modalign.datasets.messages import printable
from modalign.errors import ModalignError
from modalign.progress import note
from modalign.settings import read_config


def compare(**settings: Any) -> None:
    """Train both strategies and the controls, and report which is better and at what cost."""
    if results := modalign.compare(**settings):  # Under torchrun, only the first process has them.
        print_table(comparison_table(results))
        print(
            results["advice"],
            results["verdict"],
            *results["caveats"],
            f"Report: {results['folder']}/report.html",
            sep="\n",
        )


def train(config: str | None, **settings: Any) -> None:
    """Train one model. The same command again resumes."""
    from_file = read_config(config)  # Once: it may be a pipe.
    if "data" not in settings | from_file:
        raise ModalignError("Say what to train on: --data PATH, or --data scenes for generated ones.")
    model = modalign.train(config=from_file, **settings)
    from modalign.distributed import rank

    if rank() == 0:
        print(model.folder)


def evaluate(as_json: bool, **arguments: Any) -> None:
    """Score a model: recall, caption scores, word error rate or accuracy."""
    figures = modalign.evaluate(**arguments)
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        print_table(evaluation_table(figures))
        print(evaluation_summary(figures))


def inspect(path: str, as_json: bool, **options: Any) -> None:
    """Say what was read from a data set, and what is wrong with it."""
    report = modalign.inspect(path, **options)
    print(json.dumps(report, indent=2) if as_json else datasets.describe(report))


def index(embeddings: str | None, **arguments: Any) -> None:
    """Embed a folder of pictures and sounds. Run again, it encodes only what changed."""
    from modalign.indexing.outputs import claim_embeddings

    if embeddings:
        claim_embeddings(embeddings)  # Before the long work.
    made = modalign.index(**arguments)
    if embeddings:
        made.save_embeddings(embeddings)
    print(f"{len(made):,} files in {arguments['out']}")


def search(as_json: bool, **arguments: Any) -> None:
    """Find the files nearest to a text, a picture or a sound."""
    hits = modalign.search(**arguments)
    if as_json:
        print(json.dumps([asdict(hit) for hit in hits], indent=2))
    else:
        for hit in hits:
            print(f"{hit.score:.4f}\t{printable(hit.path)}")


def caption(
    model: str,
    files: list[str],
    together: bool,
    precision: str = "auto",
    device: str = "auto",
    **options: Any,
) -> None:
    """Write a caption for each file."""
    loaded = modalign.load(model, precision=precision, device=device)
    if together:
        media: dict[str, Any] = {}
        for file in files:
            media.setdefault(datasets.modality_of(file) or loaded.spec.media[0], []).append(file)
        captions = loaded.caption(**media, **options)
        files = ["+".join(group) for group in zip(*media.values(), strict=True)]
    else:
        captions = loaded.caption(files, **options)
    for file, text in zip(files, captions, strict=True):
        print(f"{printable(file)}\t{printable(text)}")


def ask(model: str, question: str, precision: str = "auto", device: str = "auto", **options: Any) -> None:
    """Answer a question about pictures and sounds."""
    answer = modalign.load(model, precision=precision, device=device).ask(question, **options)
    print(*map(printable, answer.splitlines()), sep="\n")


def explain(models: list[str], **arguments: Any) -> None:
    """Write a page on what attention does, in the worked example and in your models."""
    print(modalign.explain(models, **arguments))


def export(model: str, out: str, format: str) -> None:
    """Write a model as ONNX, or for transformers."""
    print(*modalign.export(model, out, format), sep="\n")


def cache(as_json: bool, clear: bool) -> None:
    """List the feature cache, or clear it."""
    from modalign.features.store import clear_cache, features_root, list_cache, size_in_words

    if clear:
        clear_cache()
    entries = list_cache()
    if as_json:
        print(json.dumps(entries, indent=2))
        return
    for entry in entries:
        described = (str(entry.get(name, "")) for name in ("encoder", "modality", "precision"))
        print(size_in_words(entry["bytes"]), *described, sep="\t")
    note(f"{size_in_words(sum(entry['bytes'] for entry in entries))} in {features_root()}")
