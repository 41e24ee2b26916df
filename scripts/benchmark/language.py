"""A language model behind a picture's tokens: steps with adapters, a whole captioner, and writing."""

import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any
from unittest.mock import patch

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.ao.quantization import quantize_dynamic
from torch.nn.utils.rnn import pad_sequence

import modalign
from modalign.datasets import Item, load_image
from modalign.encoders import Tokens
from modalign.encoders.batching import length_buckets
from modalign.hardware import autocast
from modalign.language import LanguageModel, Turn, load_language_model
from modalign.settings import Settings
from scripts.benchmark.inputs import Setup, pictures_only
from scripts.benchmark.timing import OURS, Row

STEPS, STEP_ITEMS, PREFIX_TOKENS, NEW_TOKENS = 4, 8, 16, 16
PEER_PASS_TOKENS = 640  # On a CPU, captions of like length share a pass, so that little is padding.
PEER_KERNELS = ("eager", "sdpa")
TOO_INEXACT = ("transformers, int8",)  # As scripts/measure_precision.py shows.
COMPILED = "transformers, compiled"
# Pictures, how many are written at once, and beams.
WRITING_JOBS = ((2, 1, 1), (2, 1, 3), (64, 64, 1), (64, 64, 3))
ANSWER_TOKENS = 4
ANSWERING_JOBS = ((1, 1), (8, 8))  # Pictures, and questions on each. Captions stand for the questions.
CAPTIONER_ITEMS = {"train": 160, "val": 8, "test": 32}
LLAVA_TIME_FACTOR, LLAVA_STEP_CAPTIONS, LLAVA_RATE = 10, 4, 1e-3

type Captions = Sequence[Sequence[str]]


def our_model(setup: Setup, lora_rank: int = 0) -> LanguageModel:
    adapters = {"lora_rank": lora_rank, "lora_targets": Settings.lora_targets}
    return load_language_model(setup.language_model, dtype=setup.dtype, half_weights=True, **adapters).to(
        setup.device
    )


def peer_model(setup: Setup, kernel: str, adapted: bool = False) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        setup.language_model, dtype=setup.dtype, attn_implementation=kernel
    ).to(setup.device)
    lora = peft.LoraConfig(
        r=Settings.lora_rank, lora_alpha=2 * Settings.lora_rank, target_modules="all-linear"
    )
    return peft.get_peft_model(model, lora, autocast_adapter_dtype=False) if adapted else model


def random_prefixes(model: LanguageModel, count: int) -> Tensor:
    return model.embedding_scale * torch.randn(count, PREFIX_TOKENS, model.width, device=model.model.device)


def peer_loss(model: Any, ours: LanguageModel, prefix: Tensor, texts: Captions) -> tuple[Tensor, int]:
    """The summed loss and its number of tokens, with a row for each caption, and our prompt and ids."""
    owners = torch.tensor([item for item, own in enumerate(texts) for _ in own])
    encoded = ours.tokenizer.encode([text for own in texts for text in own])
    ids = [torch.tensor([*row, ours.tokenizer.end]) for row in encoded]
    sizes, total = [prefix.shape[1] + len(row) for row in ids], prefix.new_zeros((), dtype=torch.float32)
    for members in length_buckets(sizes, PEER_PASS_TOKENS) if prefix.is_cpu else [list(range(len(ids)))]:
        prompt = ours.embed_prompt(Tokens.unmasked(prefix[owners[members]]), ["image"])["inputs_embeds"]
        labels = pad_sequence([ids[member] for member in members], batch_first=True, padding_value=-100)
        labels = labels.to(prefix.device)
        inputs = torch.cat([prompt, model.get_input_embeddings()(labels[:, :-1].clamp(min=0))], 1)
        logits = model(inputs_embeds=inputs, logits_to_keep=labels.shape[1], use_cache=False).logits
        total = total + F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
    return total, sum(map(len, ids))


def adapter_steps(setup: Setup) -> Iterator[Row]:
    """Both sides train on every caption of an item, with the same prompt and the same adapters."""
    ours = our_model(setup, Settings.lora_rank).train()
    captions = [item.captions for item in setup.pairs.split("val")[: STEPS * STEP_ITEMS]]
    prefixes = random_prefixes(ours, len(captions))

    def our_loss(prefix: Tensor, texts: Captions) -> tuple[Tensor, Any]:
        losses, counts = ours.caption_loss(Tokens.unmasked(prefix), ["image"], texts)
        return losses.sum(), counts.sum()

    def trainer(model: Any, loss_of: Callable[[Tensor, Captions], Any]) -> Callable[[], list[float]]:
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
        losses: list[float] = []

        def run(count: int = len(captions)) -> list[float]:
            for start in range(0, count, STEP_ITEMS):
                step = slice(start, start + STEP_ITEMS)
                optimizer.zero_grad()
                total, tokens = loss_of(prefixes[step].clone().requires_grad_(), captions[step])
                (total / tokens).backward()
                optimizer.step()
                losses.append((total / tokens).item())
            return losses

        run(1)  # Lazy copies and kernels are made outside the timing.
        return run

    models = {f"transformers and peft, {kernel}": peer_model(setup, kernel, True) for kernel in PEER_KERNELS}
    yield Row(
        f"SmolLM2-135M, {STEPS} steps with adapters on {STEP_ITEMS} items",
        trainer(ours, our_loss),
        {name: trainer(model, partial(peer_loss, model, ours)) for name, model in models.items()},
        lambda results: "first loss: " + ", ".join(f"{losses[0]:.3f}" for losses in results.values()),
    )


def files_to_captioner(setup: Setup) -> Iterator[Row]:
    """The peer gets a multiple of our time. If its held-out loss is then the higher, the ratio is a floor."""
    pairs = pictures_only(setup.pairs)
    # The pictures that both are scored on come from the validation split, and choose no checkpoint.
    train, held_out = pairs.split("train")[: CAPTIONER_ITEMS["train"]], pairs.split("val")
    test = [replace(item, split="test") for item in held_out[-CAPTIONER_ITEMS["test"] :]]
    pairs = replace(pairs, items=[*train, *held_out[: CAPTIONER_ITEMS["val"]], *test])
    plain, our_seconds = our_model(setup), []

    def ours() -> Callable[[], float]:
        started, out = time.perf_counter(), tempfile.mkdtemp(dir=setup.folder)
        with patch.dict(os.environ, MODALIGN_CACHE=tempfile.mkdtemp(dir=setup.folder)):
            settings = {"objective": "caption", "fusion": "converter", "consensus": 0, "epochs": 1}
            model = modalign.train(pairs, preset="fast", **settings, out=out)
        our_seconds.append(time.perf_counter() - started)
        return lambda: modalign.evaluate(model, pairs)["loss"]

    def llava() -> Callable[[], float]:
        started, budget = time.perf_counter(), LLAVA_TIME_FACTOR * min(our_seconds)
        processor = transformers.AutoImageProcessor.from_pretrained(setup.image_encoder)
        tower = transformers.AutoModel.from_pretrained(setup.image_encoder, dtype=setup.dtype)
        model, width = peer_model(setup, "eager", adapted=True), plain.width
        projector = nn.Sequential(
            nn.Linear(tower.config.hidden_size, width), nn.GELU(), nn.Linear(width, width)
        )
        weights = [*projector.parameters(), *(each for each in model.parameters() if each.requires_grad)]
        optimizer = torch.optim.AdamW(weights, fused=True)

        def loss(items: Sequence[Item], texts: Captions) -> tuple[Tensor, int]:
            pixels = processor([load_image(item.media["image"]) for item in items], return_tensors="pt")
            with torch.no_grad():
                patches = tower(**pixels.to(setup.dtype)).last_hidden_state[:, 1:]
            with autocast(setup.device, setup.dtype):
                return peer_loss(model, plain, projector(patches), texts)

        examples = [(item, [caption]) for item in train for caption in item.captions]
        order = cycle(torch.randperm(len(examples)).split(LLAVA_STEP_CAPTIONS))
        while (share := (time.perf_counter() - started) / budget) < 1:
            optimizer.param_groups[0]["lr"] = LLAVA_RATE * min(
                20 * share, 0.5 + 0.5 * math.cos(math.pi * share)
            )
            optimizer.zero_grad()
            total, tokens = loss(*zip(*(examples[place] for place in next(order)), strict=True))
            (total / tokens).backward()
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()

        @torch.no_grad()
        def held_out_loss() -> float:
            totals, counts = zip(*(loss([item], [item.captions]) for item in test), strict=True)
            return float(sum(totals)) / sum(counts)

        return held_out_loss

    yield Row(
        f"{len(train)} pictures to a captioner, with a cold cache",
        ours,
        {"transformers and peft, as LLaVA": llava},
        lambda results: "held-out loss: " + ", ".join(f"{loss():.3f}" for loss in results.values()),
    )


def writing(setup: Setup) -> Iterator[Row]:
    """Merged adapters cost neither side anything, so the base model stands for a trained one."""
    ours = our_model(setup)
    peers = {f"transformers, {kernel}": peer_model(setup, kernel) for kernel in PEER_KERNELS}
    if setup.device.type == "cuda":  # With a static cache, `generate` compiles its step to a CUDA graph.
        peers[COMPILED] = peer_model(setup, "sdpa")
        peers[COMPILED].generation_config.cache_implementation = "static"
    elif setup.dtype == torch.float32:
        for name, dtype in (("float16 weights", torch.float16), ("int8", torch.qint8)):
            peers[f"transformers, {name}"] = quantize_dynamic(peer_model(setup, "sdpa"), {nn.Linear}, dtype)

    @torch.inference_mode()
    def peer_lines(model: Any, prompts: Any, beams: int, new_tokens: int) -> list[str]:
        stops = {"eos_token_id": ours.tokenizer.stops, "pad_token_id": ours.tokenizer.end}
        ids = model.generate(**prompts, num_beams=beams, max_new_tokens=new_tokens, **stops)
        return [ours.tokenizer.decode(row) for row in ids.tolist()]

    def captions(model: Any, prefixes: Tensor, size: int, beams: int) -> list[str]:
        lines = []
        for prefix in map(Tokens.unmasked, prefixes.split(size)):
            if model is ours:
                lines += ours.generate(prefix, ["image"], None, beams, NEW_TOKENS)
            else:
                lines += peer_lines(model, ours.embed_prompt(prefix, ["image"]), beams, NEW_TOKENS)
        return lines

    def answers(model: Any, prefix: Tokens, chats: list[list[Turn]]) -> list[str]:
        if model is not ours:
            return peer_lines(model, ours.embed_conversations(prefix, chats), 1, ANSWER_TOKENS)
        return [
            " ".join(each.partition("\n")[0].split()) for each in ours.reply(prefix, chats, 1, ANSWER_TOKENS)
        ]

    def agreement(results: dict[str, list[str]]) -> str:
        ours, first, second, *_ = (results[name] for name in (OURS, *peers))
        same = [sum(map(str.__eq__, first, other, strict=True)) / len(first) for other in (ours, second)]
        return f"lines equal to the first peer's: ours {same[0]:.0%}, the second peer's {same[1]:.0%}"

    def row(work: str, write: Callable[..., list[str]], *inputs: Any) -> Row:
        jobs = {name: partial(write, model, *inputs) for name, model in peers.items()}
        for _ in range(2 * (COMPILED in jobs)):  # It compiles, and then records, outside the timing.
            jobs[COMPILED]()
        return Row(f"SmolLM2-135M, {work}", partial(write, ours, *inputs), jobs, agreement, TOO_INEXACT)

    for model in (ours, *(model for name, model in peers.items() if name != COMPILED)):
        captions(model, random_prefixes(ours, 1), 1, 1)
    for count, size, beams in WRITING_JOBS:
        work = f"{count} lines of {NEW_TOKENS} tokens, {size} at once, beam width {beams}"
        yield row(work, captions, random_prefixes(ours, count), size, beams)
    for pictures, each in ANSWERING_JOBS:
        questions = enumerate(item.captions[0] for item in setup.pairs.items[-pictures * each :])
        chats = [[Turn("user", [place // each, question])] for place, question in questions]
        work = f"answers of {ANSWER_TOKENS} tokens, {each} on each of {pictures} pictures"
        yield row(work, answers, Tokens.unmasked(random_prefixes(ours, pictures)), chats)
