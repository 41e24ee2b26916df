"""A language model behind a prefix of fused tokens: the loss on its replies, and their generation."""

import heapq
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from modalign.encoders.tokens import Tokens
from modalign.errors import BadArgument, ModalignError
from modalign.language.adapters import Adapters
from modalign.language.generation import Candidate
from modalign.language.prompts import Example, PromptTokenizer, Template, Turn, prefix_ids
from modalign.language.runner import PromptInputs, Runner
from modalign.progress import note

MAX_CAPTION_TOKENS = 128
MAX_CONVERSATION_TOKENS = 2_048
DEFAULT_NEW_TOKENS = 32


class Cuts(NamedTuple):
    """How many conversations are too long, and how many of those lose a picture or sound with their end."""

    conversations: int
    with_media: int


class LanguageModel(nn.Module):
    """Reads a prefix of fused tokens inside a prompt. Made by `load_language_model`.

    `model` is the transformers model, `width` its embedding width, and `embedding_scale` the root
    mean square of its input embeddings' entries, which a prefix should match. This class turns texts
    into ids and back, and its `runner` computes on them.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        settings: dict[str, Any],
        *,
        embedding_scale: float,
        trainable: bool,
        half_weights: bool = False,
    ) -> None:
        from transformers import GenerationConfig

        super().__init__()
        self.model = model
        self.encoder_decoder: bool = model.config.is_encoder_decoder
        stops = model.generation_config.eos_token_id
        self.tokenizer = PromptTokenizer(
            tokenizer,
            self.encoder_decoder,
            settings.get("chat_template"),
            [stops] if isinstance(stops, int) else stops or [],
        )
        self.width: int = model.get_input_embeddings().embedding_dim
        self.embedding_scale = embedding_scale
        self.trainable = trainable
        self.pretrained = not trainable
        self._settings = settings
        self._noted_cuts = False
        # `generate` fills whatever it is not told from here, so drop the checkpoint's sampling and penalties.
        model.generation_config = GenerationConfig(
            eos_token_id=self.tokenizer.stops,
            pad_token_id=self.tokenizer.end,
            decoder_start_token_id=model.generation_config.decoder_start_token_id,
        )
        self.adapters = Adapters(model, settings) if settings.get("lora_rank") else None
        self.runner = Runner(model, self.tokenizer, self.adapters, settings, trainable, half_weights)
        self.train(trainable)

    def settings(self) -> dict[str, Any]:
        """What `load_language_model(..., settings=...)` needs to build this model again, as JSON."""
        return dict(self._settings)

    def train(self, mode: bool = True) -> Self:
        self.runner.train(mode)
        self.training = self.runner.training
        return self

    # Captions

    def caption_loss(
        self,
        prefix: Tokens,
        modalities: Sequence[str],
        captions: Sequence[Sequence[str]],
        prompt: str | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Prefix [B, N, D] and each item's captions in; summed cross-entropy [B] and token count [B] out.

        Only the captions' tokens and end tokens count. Equal to `plain_caption_loss`, but faster.
        """
        return self.runner.loss(prefix, self._caption_examples(prefix, modalities, captions, prompt))

    def plain_caption_loss(
        self,
        prefix: Tokens,
        modalities: Sequence[str],
        captions: Sequence[Sequence[str]],
        prompt: str | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The reference for `caption_loss`: one padded row a caption, and logits everywhere."""
        return self.runner.loss(
            prefix, self._caption_examples(prefix, modalities, captions, prompt), plain=True
        )

    def generate(
        self,
        prefix: Tokens,
        modalities: Sequence[str],
        prompt: str | None = None,
        beams: int = 1,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        length_penalty: float = 1.0,
    ) -> list[str]:
        """Prefix [B, N, D] in, one line an item out: greedy, or by beam search."""
        prompts = self._splice(self.tokenizer.template(modalities, prompt), prefix, max_new_tokens)
        replies = self.runner.write(prefix, prompts, beams, max_new_tokens, length_penalty)
        return [self.tokenizer.decode(ids) for ids in replies]

    @torch.no_grad()
    def candidates(
        self,
        prefix: Tokens,
        modalities: Sequence[str],
        prompt: str | None = None,
        beams: int = 1,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        length_penalty: float = 1.0,
    ) -> list[list[Candidate]]:
        """Each item's finished beams, best first: the first is what `generate` writes.

        A larger penalty only searches for longer. So, to compare penalties, decode once with the largest,
        and rank by `Candidate.score` with each.
        """
        prompts = self._splice(self.tokenizer.template(modalities, prompt), prefix, max_new_tokens)
        found = self.runner.finished_beams(prefix, prompts, beams, max_new_tokens, length_penalty)
        return [
            [Candidate(self.tokenizer.decode(ids), score, len(ids)) for ids, score in row] for row in found
        ]

    def check_prompt(
        self,
        modalities: Sequence[str],
        prompt: str | None,
        prefix_tokens: int,
        new_tokens: int = DEFAULT_NEW_TOKENS,
    ) -> None:
        """Raise if the placeholders do not match the modalities, or no room is left for a caption."""
        self._check_length(self.tokenizer.template(modalities, prompt), prefix_tokens, new_tokens)

    def length_to_write(
        self, modalities: Sequence[str], prompt: str | None, prefix_tokens: int, captions: Sequence[str]
    ) -> int:
        """New tokens enough for the longest of `captions`, as far as training and the context allow."""
        self.check_prompt(modalities, prompt, prefix_tokens)
        template = self.tokenizer.template(modalities, prompt)
        longest = self.tokenizer.encode(heapq.nlargest(100, captions, key=len), template.joiner)
        room = self._room_after(len(template.before) + prefix_tokens + len(template.after))
        return int(min(max(DEFAULT_NEW_TOKENS, 1 + max(map(len, longest))), MAX_CAPTION_TOKENS, room))

    def embed_prompt(
        self, prefix: Tokens, modalities: Sequence[str], prompt: str | None = None
    ) -> PromptInputs:
        """Splice the prefix [B, N, D] into the prompt at its first placeholder.

        Padding is on the left for a decoder, which continues the row, and on the right for an encoder.
        """
        template = self.tokenizer.template(modalities, prompt)
        return self.runner.prompt_inputs(prefix, self._splice(template, prefix, new_tokens=1))

    # Conversations

    def conversation_loss(
        self, prefix: Tokens | None, conversations: Sequence[Sequence[Turn]]
    ) -> tuple[Tensor, Tensor]:
        """Summed cross-entropy [C] and token count [C] of the assistant's turns, with their stop tokens.

        The prefix [B, N, D] has a row for each picture or sound, which turns name by its index.
        Conversations that begin alike, as with one picture, share that beginning's computation.
        """
        items, cuts = self._conversation_examples(self._media_ids(prefix), conversations)
        if cuts.conversations:
            self._note_cuts(
                f"Cut the end off {cuts.conversations} of a batch's {len(items)} conversations, for being "
                f"longer than {self._conversation_limit} tokens; {cuts.with_media} of them lost media."
            )
        return self.runner.loss(prefix, items)

    def check_conversations(
        self, conversations: Sequence[Sequence[Turn]], media_tokens: Sequence[int]
    ) -> Cuts:
        """Raise what `conversation_loss` would, and count its cuts, given the tokens of each of the media."""
        return self._conversation_examples([[-1] * count for count in media_tokens], conversations)[1]

    def check_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Refuse what `reply` cannot pass on to `generate`, and add the tokenizer where that needs it."""
        known = {*vars(self.model.generation_config), "streamer", "logits_processor", "stopping_criteria"}
        known -= {"num_return_sequences", "return_dict_in_generate"}  # A reply is one string.
        for name in options.keys() - known:
            guess = "".join(
                f"; did you mean {match}" for match in get_close_matches(name, [*known, "image", "audio"], 1)
            )
            raise BadArgument(name, f"is no option of a reply{guess}")
        return options | ({"tokenizer": self.tokenizer.backend} if "stop_strings" in options else {})

    def room_for_replies(self, prefix: Tokens | None, conversations: Sequence[Sequence[Turn]]) -> list[float]:
        """How many tokens the context leaves for each conversation's next turn."""
        media = self._media_ids(prefix)
        return [self._room_after(len(self.tokenizer.render(turns, media)[-1].ids)) for turns in conversations]

    def embed_conversations(
        self, prefix: Tokens | None, conversations: Sequence[Sequence[Turn]]
    ) -> PromptInputs:
        """What `reply` gives the model, ready for the assistant's next turn."""
        media = self._media_ids(prefix)
        return self.runner.prompt_inputs(
            prefix, [self.tokenizer.render(turns, media)[-1].ids for turns in conversations]
        )

    @torch.no_grad()
    def reply(
        self,
        prefix: Tokens | None,
        conversations: Sequence[Sequence[Turn]],
        beams: int = 1,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        length_penalty: float = 1.0,
        **options: Any,
    ) -> list[str]:
        """The assistant's next turn in each conversation.

        `options` go to transformers' `generate`: `do_sample`, `temperature`, `top_p`, `streamer` and so on.
        """
        media, prompts = self._media_ids(prefix), []
        for turns in conversations:
            if turns and turns[-1].role == "assistant":
                raise ModalignError("To get a reply, a conversation must not end with the assistant's turn.")
            prompts.append(self.tokenizer.render(turns, media)[-1].ids)
            if max_new_tokens > self._room_after(len(prompts[-1])):
                raise ModalignError(
                    f"The conversation ({len(prompts[-1])} tokens) and the reply ({max_new_tokens}) are too "
                    f"long for {self._settings['name']}, which reads at most {self.runner.context} tokens. "
                    "Leave out early turns, or ask for fewer new tokens."
                )
        if options.get("streamer") is not None and (len(prompts) > 1 or beams > 1):
            raise ModalignError("A streamer takes one conversation and one beam.")
        replies = self.runner.write(prefix, prompts, beams, max_new_tokens, length_penalty, **options)
        return [self.tokenizer.decode_reply(ids) for ids in replies]

    # Adapters and words

    def save_adapters(self, folder: str | Path) -> None:
        """Write what `peft.PeftModel.from_pretrained(base, folder)` reads."""
        self._require_adapters().save(Path(folder))

    def load_adapters(self, folder: str | Path) -> None:
        """Read adapters of this model's rank and layers. Any others are an error, and change nothing."""
        self._require_adapters().load(Path(folder))

    def content_words(
        self, captions_by_item: Sequence[Sequence[str]], min_items: int = 5
    ) -> tuple[Tensor, list[list[int]]]:
        """Token ids [W] that stand for content words, and each item's places in them, with repeats."""
        ids, places = self.tokenizer.content_words(captions_by_item, min_items)
        return torch.tensor(ids, dtype=torch.long), places

    @torch.no_grad()
    def word_embeddings(self, ids: Tensor | Sequence[int]) -> Tensor:
        """Token ids [W] in, float32 [W, D] out, as the model's first layer reads them."""
        return self.runner.embed(None, torch.as_tensor(ids, device=self.model.device)).float()

    @torch.no_grad()
    def nearest_words(self, values: Tensor, count: int = 3) -> list[list[str]]:
        """Values [N, D] in; for each, the distinct vocabulary words nearest by cosine, best first."""
        table = self.model.get_input_embeddings().weight[: len(self.tokenizer.backend)].float()
        with torch.autocast(table.device.type, enabled=False):
            similarities = values.to(table) @ functional.normalize(table, dim=-1).T
        nearest = []
        for ranking in similarities.argsort(descending=True).cpu().numpy():
            words: list[str] = []
            for index in ranking:
                if len(words) >= count:
                    break
                if (word := self.tokenizer.decode([int(index)])) and word not in words:
                    words.append(word)
            nearest.append(words)
        return nearest

    def _require_adapters(self) -> Adapters:
        if self.adapters is None:
            raise ModalignError(f"{self._settings['name']} was loaded with no adapters.")
        return self.adapters

    # From texts to examples

    def _caption_examples(
        self, prefix: Tokens, modalities: Sequence[str], captions: Sequence[Sequence[str]], prompt: str | None
    ) -> list[list[Example]]:
        """Each caption as the one reply to its item's prompt."""
        if len(captions) != len(prefix.values) or any(
            isinstance(texts, str) or not texts for texts in captions
        ):
            raise ModalignError(
                f"Give a list of one or more captions for each of the {len(prefix.values)} items."
            )
        template = self.tokenizer.template(modalities, prompt)
        encoded = iter(self.tokenizer.encode([text for texts in captions for text in texts], template.joiner))
        examples, cuts = [], 0
        for row, texts in zip(self._splice(template, prefix, new_tokens=2), captions, strict=True):
            room = int(min(MAX_CAPTION_TOKENS, self._room_after(len(row)))) - 1
            whole = [next(encoded) for _ in texts]
            cuts += sum(len(ids) > room for ids in whole)
            examples.append([Example.of(row, [*ids[:room], self.tokenizer.end]) for ids in whole])
        if cuts:
            self._note_cuts(
                f"Cut {cuts} of a batch's {sum(map(len, captions))} captions, for being longer than "
                f"{MAX_CAPTION_TOKENS} tokens or than the context allows."
            )
        return examples

    def _conversation_examples(
        self, media: Sequence[list[int]], conversations: Sequence[Sequence[Turn]]
    ) -> tuple[list[list[Example]], Cuts]:
        """Render conversations. One that is too long loses its end, so no target loses what it follows."""
        if not conversations:
            raise ModalignError("Give at least one conversation.")
        limit, items, cut, lost_media = self._conversation_limit, [], 0, 0
        for turns in conversations:
            whole = [example for example in self.tokenizer.render(turns, media) if any(example.loss_mask)]
            kept = [Example(ids[:limit], mask[:limit]) for ids, mask in whole if any(mask[:limit])]
            if not kept:
                raise ModalignError(
                    f"A conversation has no turn of the assistant within {limit} tokens, so nothing in it "
                    f"can be learned. It begins: {str(list(turns[0].parts))[:80]}"
                )
            cut += kept != whole
            lost_media += _media_read(kept[-1]) < _media_read(whole[-1])
            items.append(kept)
        return items, Cuts(cut, lost_media)

    def _note_cuts(self, message: str) -> None:
        if not self._noted_cuts:
            self._noted_cuts = True
            note(f"{message} Later cuts are not reported.")

    # Lengths

    @property
    def _conversation_limit(self) -> int:
        return int(min(MAX_CONVERSATION_TOKENS, self.runner.context))

    def _room_after(self, prompt_tokens: int) -> float:
        """How many tokens the model can write after a prompt of this length."""
        if self.encoder_decoder:
            return self.runner.context - 1 if prompt_tokens <= self.runner.context else 0
        return self.runner.context - prompt_tokens

    def _check_length(self, template: Template, prefix_tokens: int, new_tokens: int) -> None:
        text_tokens = len(template.before) + len(template.after)
        if new_tokens > self._room_after(text_tokens + prefix_tokens):
            raise ModalignError(
                f"The prompt ({text_tokens} tokens), the prefix ({prefix_tokens}) and the caption "
                f"({new_tokens}) are too long for {self._settings['name']}, which reads at most "
                f"{self.runner.context} tokens. Shorten the prompt, or ask for fewer prefix tokens "
                "or new tokens."
            )

    def _splice(self, template: Template, prefix: Tokens, new_tokens: int) -> list[list[int]]:
        media = self._media_ids(prefix)
        self._check_length(template, max(map(len, media), default=0), new_tokens)
        return [template.before + row + template.after for row in media]

    def _media_ids(self, prefix: Tokens | None) -> list[list[int]]:
        if prefix is None:
            return []
        if prefix.values.shape[-1] != self.width:
            raise ModalignError(
                f"The prefix has width {prefix.values.shape[-1]}, but {self._settings['name']} reads width "
                f"{self.width}. Build the fusion module with output_dim={self.width}."
            )
        return prefix_ids(prefix.mask)


def _media_read(example: Example) -> int:
    """The number of prefix tokens before the last target."""
    last_target = len(example.ids) - example.loss_mask[::-1].index(True)
    return sum(id_ < 0 for id_ in example.ids[:last_target])
