"""A model with the `llava` fusion as transformers' `LlavaForConditionalGeneration`, with its processor."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from modalign.encoders.hub import Checkpoint
from modalign.errors import ModalignError
from modalign.language.prompts import PLAIN_HEADINGS, Turn, split_prompt
from modalign.models.model import Model, TextModel
from modalign.models.spec import ModelSpec

IMAGE_TOKEN = "<image>"
TOLERANCE = 1e-3  # Of the largest logit.
CHECKED_QUESTION = "What is this?"
# A text model's template expects strings, so this goes before it and joins each message's parts.
JOIN_PARTS = (
    "{%- set joined = namespace(messages=[]) -%}{%- for message in messages -%}"
    "{%- set text -%}{%- if message.content is string -%}{{ message.content }}{%- else -%}"
    "{%- for part in message.content -%}{%- if part.type == 'image' -%}<image>{%- else -%}"
    "{{ ' ' if not loop.first and loop.previtem.type == 'text' }}{{ part.text | trim }}"
    "{%- endif -%}{%- endfor -%}{%- endif -%}{%- endset -%}"
    "{%- set joined.messages = joined.messages + [{'role': message.role, 'content': text}] -%}"
    "{%- endfor -%}{%- set messages = joined.messages -%}"
)


def _check_exportable(spec: ModelSpec) -> None:
    """Refuse, from the config alone, what no class of transformers can hold."""
    if not spec.language:
        raise ModalignError("transformers has no class for a retrieval model. Export it as ONNX.")
    image = spec.encoders.get("image")
    if spec.fusion != "llava":
        reason = f"the {spec.fusion} fusion, but only llava"
    elif not image or len(spec.media) > 1:
        reason = "a LLaVA model that takes anything but pictures"
    elif not image.revision or spec.language.settings["name"] == "scratch":
        reason = "towers from random weights"
    elif (
        "layer" not in image.options
        or image.options.get("final_norm")
        or not image.options.get("frozen", True)
    ):
        reason = (
            "this picture encoder: LLaVA reads a frozen tower's hidden states, as the option layer gives them"
        )
    else:
        return
    raise ModalignError(
        f"transformers has no class for {reason}. Train with the fusion llava alone, "
        "or export this model's prefix as ONNX and load the adapters in its folder with peft."
    )


def write_llava(model: Model, folder: Path) -> dict[str, Any]:
    """`model` is in float32 on the CPU. Returns what `export.json` says of the files."""
    import transformers

    _check_exportable(model.spec)
    assert isinstance(model, TextModel)
    encoder: Any = model.encoder("image")
    language_model, prompts = model.language_model, model.language_model.tokenizer
    vision_config = getattr(encoder.model.config, "vision_config", encoder.model.config)
    patch = getattr(vision_config, "patch_size", None)
    if language_model.encoder_decoder or not isinstance(patch, int) or not encoder.layout.grid:
        raise ModalignError(
            "LLaVA joins a vision transformer to a decoder, and this model's towers are not those."
        )

    settings = model.language.settings
    checkpoint = Checkpoint(settings["name"], settings["revision"])
    tokenizer, decoder = checkpoint.tokenizer(), merged_decoder(model, checkpoint)
    tokenizer.add_tokens([IMAGE_TOKEN], special_tokens=True)
    tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
    image_id, vocabulary = tokenizer.convert_tokens_to_ids(IMAGE_TOKEN), decoder.config.vocab_size
    if image_id >= vocabulary:
        decoder.resize_token_embeddings(image_id + 1, mean_resizing=False)
        for table in (decoder.get_input_embeddings().weight, decoder.get_output_embeddings().weight):
            table.data[vocabulary:] = table.data[:vocabulary].mean(0)  # Its logit is then an average one.

    config = transformers.LlavaConfig(
        vision_config=vision_config,
        text_config=decoder.config,
        image_token_index=image_id,
        image_seq_length=encoder.layout.count,
        vision_feature_layer=model.spec.encoders["image"].options["layer"],
        vision_feature_select_strategy="full",
    )
    with torch.device("meta"):
        llava = transformers.LlavaForConditionalGeneration(config)
    tower_class = type(llava.model.vision_tower)
    llava.model.vision_tower = encoder.checkpoint.model(tower_class, torch.float32, config=vision_config)
    llava.model.language_model, llava.lm_head = decoder.base_model, decoder.get_output_embeddings()
    projector = llava.model.multi_modal_projector
    projector.linear_1, projector.linear_2 = _folded_projection(model)
    llava.generation_config = transformers.GenerationConfig(
        eos_token_id=prompts.stops,
        pad_token_id=prompts.end,
        max_new_tokens=model.language.max_new_tokens,
        num_beams=model.language.beams,
        suppress_tokens=[image_id],
        **({"length_penalty": model.language.length_penalty} if model.language.beams > 1 else {}),
    )
    llava.save_pretrained(folder)

    with tempfile.TemporaryDirectory() as scratch:
        encoder.save_processor(Path(scratch))
        image_processor = transformers.AutoImageProcessor.from_pretrained(scratch)
    transformers.LlavaProcessor(
        image_processor,
        tokenizer,
        patch_size=patch,
        vision_feature_select_strategy="full",
        num_additional_image_tokens=encoder.layout.leading,
        chat_template=_chat_template(model),
    ).save_pretrained(folder)
    _check_against(model, folder, encoder.input_size)
    return {"class": type(llava).__name__}


def merged_decoder(model: TextModel, checkpoint: Checkpoint) -> Any:
    """The language model in transformers' own float32 layers, with any adapters added in."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    decoder = checkpoint.model(AutoModelForCausalLM, torch.float32)
    if not model.language_model.adapters:
        return decoder
    with tempfile.TemporaryDirectory() as scratch:
        model.language_model.save_adapters(scratch)
        return PeftModel.from_pretrained(decoder, scratch).merge_and_unload()


@torch.no_grad()
def _folded_projection(model: TextModel) -> tuple[nn.Linear, nn.Linear]:
    """The MLP's two layers, with the standardisation and the prefix's scale folded in."""
    network = model.network
    standard, prefix = network.get_part("token_norms.image"), network.prefix_norm
    before, _, after = network.get_part("fusion.projections.image")
    first, second = (nn.Linear(layer.in_features, layer.out_features) for layer in (before, after))
    first.weight.copy_(before.weight * standard.scale)
    first.bias.copy_(before.bias - first.weight @ standard.mean)
    gain = prefix.embedding_scale * prefix.weight
    second.weight.copy_(gain[:, None] * after.weight)
    second.bias.copy_(gain * after.bias + prefix.offset)
    return first, second


def _chat_template(model: TextModel) -> str:
    """Writes the prompt that the model was trained on. A caption model's takes one picture, and no text."""
    prompts = model.language_model.tokenizer
    opening = prompts.backend.decode(prompts.opening)
    if model.language.task != "answer":
        before, after = split_prompt(["image"], model.language.prompt)
        return (
            "{{ "
            + json.dumps(opening + before.removeprefix(opening) + IMAGE_TOKEN + after.rstrip(" "))
            + " }}"
        )
    plain = (
        f"{{{{ {json.dumps(opening)} }}}}{{%- for message in messages -%}}"
        f"{{{{ {json.dumps(PLAIN_HEADINGS)}[message.role] + message.content }}}}"
        "{{ (eos_token if message.role == 'assistant' else '') + '\\n' }}{%- endfor -%}"
        f"{{{{ {json.dumps(PLAIN_HEADINGS['assistant'].rstrip())} if add_generation_prompt }}}}"
    )
    return JOIN_PARTS + (prompts.chat_template or plain)


@torch.no_grad()
def _check_against(model: TextModel, folder: Path, size: tuple[int, int]) -> None:
    """Open the folder as a user of transformers would, and compare its logits with ours."""
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(folder)
    stock = transformers.LlavaForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8))
    content = [{"type": "image", "image": picture}, {"type": "text", "text": CHECKED_QUESTION}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    language_model = model.language_model
    if model.language.task == "answer":
        own = language_model.embed_conversations(
            model.tokens(image=picture), [[Turn("user", [0, CHECKED_QUESTION])]]
        )
    else:
        own = model.prompt_inputs(image=picture)
    expected = language_model.model(**own).logits
    actual = stock(**inputs).logits[..., : expected.shape[-1]]
    if actual.shape != expected.shape:
        raise ModalignError("Cannot export: transformers' processor would tokenise the prompt differently.")
    if not (gap := (actual - expected).abs().max() / expected.abs().max()) <= TOLERANCE:
        raise ModalignError(
            f"Cannot export: transformers' logits differ from ours by {gap:.2g}, above {TOLERANCE:g}."
        )
