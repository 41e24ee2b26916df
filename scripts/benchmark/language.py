"""A language model behind cached tokens: training steps with adapters, and writing."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from modalign.datasets import Pairs
from modalign.encoders import Tokens
from modalign.encoders.batching import length_buckets
from modalign.hardware import compute_dtype
from modalign.language import LanguageModel, load_language_model
from modalign.settings import Settings
from scripts.benchmark.timing import OURS, Row

DTYPE = compute_dtype("auto", torch.device("cpu"))
STEPS, STEP_ITEMS, PREFIX_TOKENS, NEW_TOKENS = 12, 8, 16, 16
PEER_PASS_TOKENS = 640  # Captions of like length share a pass, so that little is padding.
PEER_KERNELS = ("eager", "sdpa")
# Pictures, how many are written at once, and beams.
WRITING_JOBS = ((24, 1, 1), (16, 1, 3), (448, 64, 1), (192, 64, 3))

Captions = Sequence[Sequence[str]]


def peer_model(kernel: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(
        Settings.language_model, dtype=DTYPE, attn_implementation=kernel
    )


def random_prefixes(model: LanguageModel, count: int) -> Tensor:
    return model.embedding_scale * torch.randn(count, PREFIX_TOKENS, model.width)


def adapter_steps(pairs: Pairs, folder: Path) -> Iterator[Row]:
    """Both sides train on every caption of an item, with the same prompt and the same adapters."""
    ours = load_language_model(
        Settings.language_model, dtype=DTYPE, lora_rank=Settings.lora_rank, lora_targets="all-linear"
    ).train()
    captions = [item.captions for item in pairs.split("val")[: STEPS * STEP_ITEMS]]
    prefixes = random_prefixes(ours, len(captions))

    def our_backward(prefix: Tensor, texts: Captions) -> float:
        losses, counts = ours.caption_loss(Tokens.unmasked(prefix), ["image"], texts)
        (loss := losses.sum() / counts.sum()).backward()
        return loss.item()

    def peer_backward(model: Any, prefix: Tensor, texts: Captions) -> float:
        owners = torch.tensor([item for item, own in enumerate(texts) for _ in own])
        encoded = ours.tokenizer.encode([text for own in texts for text in own])
        ids = [torch.tensor([*row, ours.tokenizer.end]) for row in encoded]
        total = 0.0
        for members in length_buckets([PREFIX_TOKENS + len(row) for row in ids], PEER_PASS_TOKENS):
            prompt = ours.embed_prompt(Tokens.unmasked(prefix[owners[members]]), ["image"])["inputs_embeds"]
            labels = pad_sequence([ids[member] for member in members], batch_first=True, padding_value=-100)
            words = model.get_input_embeddings()(labels[:, :-1].clamp(min=0))
            logits = model(
                inputs_embeds=torch.cat([prompt, words], 1), logits_to_keep=labels.shape[1], use_cache=False
            ).logits
            loss = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
            (loss := loss / sum(map(len, ids))).backward()
            total += loss.item()
        return total

    def trainer(model: Any, backward: Callable[[Tensor, Captions], float]) -> Callable[[], list[float]]:
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)

        def run(count: int = len(captions)) -> list[float]:
            losses = []
            for start in range(0, count, STEP_ITEMS):
                step = slice(start, start + STEP_ITEMS)
                optimizer.zero_grad()
                losses.append(backward(prefixes[step].clone().requires_grad_(), captions[step]))
                optimizer.step()
            return losses

        run(1)  # Lazy copies and kernels are made outside the timing.
        return run

    peers = {}
    for kernel in PEER_KERNELS:
        lora = peft.LoraConfig(
            r=Settings.lora_rank, lora_alpha=2 * Settings.lora_rank, target_modules="all-linear"
        )
        model = peft.get_peft_model(peer_model(kernel), lora, autocast_adapter_dtype=False)
        peers[f"transformers and peft, {kernel}"] = trainer(model, partial(peer_backward, model))
    yield Row(
        f"SmolLM2-135M, {STEPS} steps with adapters on {STEP_ITEMS} items",
        trainer(ours, our_backward),
        peers,
        lambda results: "last loss: " + ", ".join(f"{losses[-1]:.3f}" for losses in results.values()),
    )


def writing(pairs: Pairs, folder: Path) -> Iterator[Row]:
    """Merged adapters cost neither side anything, so the base model stands for a trained one."""
    ours = load_language_model(Settings.language_model, dtype=DTYPE)
    peers = {f"transformers, {kernel}": peer_model(kernel) for kernel in PEER_KERNELS}

    def our_lines(prefix: Tokens, beams: int) -> list[str]:
        return ours.generate(prefix, ["image"], None, beams, NEW_TOKENS)

    @torch.inference_mode()
    def peer_lines(model: Any, prefix: Tokens, beams: int) -> list[str]:
        ids = model.generate(
            **ours.embed_prompt(prefix, ["image"]),
            num_beams=beams,
            max_new_tokens=NEW_TOKENS,
            eos_token_id=ours.tokenizer.stops,
            pad_token_id=ours.tokenizer.end,
        )
        return [ours.tokenizer.decode(row) for row in ids.tolist()]

    def in_batches(
        write: Callable[[Tokens, int], list[str]], batches: Sequence[Tensor], beams: int
    ) -> list[str]:
        return [line for batch in batches for line in write(Tokens.unmasked(batch), beams)]

    def agreement(results: dict[str, list[str]]) -> str:
        ours, first, second = (results[name] for name in (OURS, *peers))
        same = [sum(map(str.__eq__, first, other)) / len(first) for other in (ours, second)]
        return f"lines equal to the first peer's: ours {same[0]:.0%}, the second peer's {same[1]:.0%}"

    writers = {OURS: our_lines} | {name: partial(peer_lines, model) for name, model in peers.items()}
    for write in writers.values():
        in_batches(write, [random_prefixes(ours, 1)], 1)
    for count, size, beams in WRITING_JOBS:
        batches = random_prefixes(ours, count).split(size)
        jobs = {name: partial(in_batches, write, batches, beams) for name, write in writers.items()}
        work = f"SmolLM2-135M, {count} lines of {NEW_TOKENS} tokens, {size} at once, beam width {beams}"
        yield Row(work, jobs.pop(OURS), jobs, agreement)
