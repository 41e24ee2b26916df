"""What a text encoder makes of one word in two sentences."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from modalign.encoders import Encoder, LstmEncoder, attention
from modalign.encoders.layers import SelfAttention
from modalign.encoders.text import SubwordEncoder
from modalign.errors import ModalignError
from modalign.explanation.words import SentencePair, find_word, places_of


@dataclass(frozen=True)
class Reading:
    """One sentence. `fixed` and `contextual` are the word's embeddings, averaged over its `places`."""

    text: str
    pieces: list[str]
    places: range
    fixed: Tensor
    contextual: Tensor
    attention: list[Tensor]  # [H, N, N] for each layer


@dataclass(frozen=True)
class WordInContext:
    word: str
    readings: tuple[Reading, Reading]
    recurrent: bool

    def cosine(self, embedding: str) -> float:
        """Between the two sentences, of the word's "fixed" or "contextual" embedding."""
        first, second = (getattr(reading, embedding) for reading in self.readings)
        return torch.cosine_similarity(first, second, dim=0).item()


def follow_word(encoder: Encoder, pair: SentencePair) -> WordInContext | None:
    """None for a user's own kind of encoder, whose tokens and embedding table are unknown."""
    if not (isinstance(encoder, SubwordEncoder) or getattr(encoder, "pretrained", False)):
        return None
    readings = read(encoder, pair.text, pair.word), read(encoder, pair.other_text, pair.word)
    return WordInContext(pair.word, readings, isinstance(encoder, LstmEncoder))


def read(encoder: Any, text: str, word: str) -> Reading:
    ids = encoder.prepare(text)
    places = places_of(encoder, find_word(word, text))
    if not places:
        raise ModalignError(f"{word!r} lies beyond the {encoder.max_length} tokens that the encoder reads.")
    with recorded_attention(encoder) as maps:
        # An aligned tower puts its sentence embedding before the words.
        outputs = encoder.encode(text).values[0, -len(ids) :]
    table = encoder.embedding if isinstance(encoder, SubwordEncoder) else encoder.model.get_input_embeddings()
    pieces = [encoder.tokenizer.decode([one], skip_special_tokens=False).strip() for one in ids.tolist()]
    return Reading(
        text,
        [piece or "␣" for piece in pieces],
        places,
        fixed=table(ids[places].to(encoder.device)).float().mean(0).cpu(),
        contextual=outputs[places].mean(0).cpu(),
        attention=[weights[:, : len(ids), : len(ids)] for weights in maps],  # SigLIP pads inside.
    )


@contextmanager
def recorded_attention(encoder: Encoder) -> Iterator[list[Tensor]]:
    """Yield a list that encoding one text fills with each layer's weights [H, N, N]; an LSTM adds none."""
    maps: list[Tensor] = []

    def record_ours(layer: SelfAttention, arguments: tuple[Tensor, ...]) -> None:
        # The fused kernel keeps no weights, so the reference works them out from the same input.
        maps.append(attention(*layer.project(arguments[0]))[1][0].cpu())

    def ask(model: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return arguments, {**keywords, "output_attentions": True}

    def record_pretrained(model: Any, arguments: Any, output: Any) -> None:
        maps.extend(weights[0].float().cpu() for weights in getattr(output, "attentions", None) or ())

    with ExitStack() as undo:
        for layer in encoder.modules():
            if isinstance(layer, SelfAttention):
                undo.enter_context(layer.register_forward_pre_hook(record_ours))
        if getattr(encoder, "pretrained", False):
            model: Any = encoder.model
            undo.callback(model.set_attn_implementation, model.config._attn_implementation)
            model.set_attn_implementation("eager")  # The one that returns its weights.
            undo.enter_context(model.register_forward_pre_hook(ask, with_kwargs=True))
            undo.enter_context(model.register_forward_hook(record_pretrained))
        yield maps
