"""Tiny random transformers checkpoints, saved with their tokenizer or processor. Nothing is downloaded."""

import atexit
import functools
import json
import shutil
import string
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

SPECIAL_TOKENS = ["<s>", "<pad>", "<unk>", "</s>"]
WORDS = "the of and on in above below left right red green blue yellow circle square triangle dog cat"
LETTERS = string.ascii_lowercase + string.digits + string.punctuation
VOCABULARY = [*SPECIAL_TOKENS, *WORDS.split(), *LETTERS, *(f"##{letter}" for letter in LETTERS)]

LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
# Weights as small as the default would leave attention uniform, and a wrong mask unseen.
SPREAD = {"initializer_range": 0.15}
TEXT = {**LAYERS, "vocab_size": len(VOCABULARY), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 3}
VISION = {**LAYERS, "image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}
CROPPED = {"size": {"shortest_edge": 36}, "crop_size": SQUARE}


@functools.cache
def tiny_checkpoint(kind: str) -> Path:
    """The folder of a checkpoint, by its key in BUILDERS. Tests share it: copy it before changing it."""
    folder = Path(tempfile.mkdtemp(prefix=f"tiny-{kind}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for part in BUILDERS[kind]():
            part.save_pretrained(folder)
    if kind == "sentence-transformers":
        (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 48}))
    return folder


def _tokenizer(template="<s> $A </s>"):
    subwords = Tokenizer(
        models.WordPiece({token: place for place, token in enumerate(VOCABULARY)}, unk_token="<unk>")
    )
    subwords.normalizer = normalizers.Lowercase()
    subwords.pre_tokenizer = pre_tokenizers.Whitespace()
    subwords.post_processor = processors.TemplateProcessing(
        single=template, special_tokens=[(token, VOCABULARY.index(token)) for token in ("<s>", "</s>")]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=subwords, bos_token="<s>", pad_token="<pad>", unk_token="<unk>", eos_token="</s>"
    )


def _bert():
    config = transformers.BertConfig(**TEXT, **SPREAD, max_position_embeddings=64)
    return transformers.BertForMaskedLM(config), _tokenizer()


def _plain_bert():
    config = transformers.BertConfig(**TEXT, **SPREAD, max_position_embeddings=64)
    tokens = ["[CLS]", "[PAD]", "[UNK]", "[SEP]", *VOCABULARY[4:-1], "[MASK]"]
    tokenizer = transformers.BertTokenizer({token: place for place, token in enumerate(tokens)})
    return transformers.BertModel(config), tokenizer


def _sentence_transformers():
    config = transformers.MPNetConfig(**TEXT, **SPREAD, max_position_embeddings=66)
    return transformers.MPNetModel(config), _tokenizer()


def _roberta():
    config = transformers.RobertaConfig(**TEXT, **SPREAD, max_position_embeddings=66)
    return transformers.RobertaModel(config), _tokenizer()


def _t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(**sizes, vocab_size=len(VOCABULARY), pad_token_id=1, eos_token_id=3)
    model = transformers.T5ForConditionalGeneration(config)
    torch.nn.init.normal_(model.encoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight, std=3)
    return model, _tokenizer("$A </s>")


def _resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return transformers.ResNetForImageClassification(config), transformers.ViTImageProcessor(size=SQUARE)


def _mae():
    config = transformers.ViTMAEConfig(**VISION, **SPREAD)
    return transformers.ViTMAEModel(config), transformers.ViTImageProcessor(size=SQUARE)


def _vit():
    config = transformers.ViTConfig(**VISION, **SPREAD)
    return transformers.ViTForImageClassification(config), transformers.ViTImageProcessor(size=SQUARE)


def _dinov2():
    # As in the real one, the position table is for a larger picture than the processor gives.
    config = transformers.Dinov2Config(**{**VISION, "image_size": 56}, **SPREAD, mlp_ratio=2)
    return transformers.Dinov2Model(config), transformers.BitImageProcessor(**CROPPED)


def _oblong_vit():
    config = transformers.ViTConfig(**{**VISION, "image_size": (40, 80), "patch_size": 4})
    return transformers.ViTModel(config), transformers.ViTImageProcessor(size={"height": 40, "width": 80})


def _registers():
    config = transformers.Dinov2WithRegistersConfig(**VISION, mlp_ratio=2, num_register_tokens=9)
    return transformers.Dinov2WithRegistersModel(config), transformers.BitImageProcessor(**CROPPED)


def _any_aspect():
    config = transformers.Dinov2Config(**VISION, **SPREAD, mlp_ratio=2)
    processor = transformers.BitImageProcessor(size={"shortest_edge": 32}, do_center_crop=False)
    return transformers.Dinov2Model(config), processor


def _deit():
    processor = transformers.DeiTImageProcessor(size={"height": 40, "width": 40}, crop_size=SQUARE)
    return transformers.DeiTModel(transformers.DeiTConfig(**VISION)), processor


def _swin():
    sizes = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2}
    processor = transformers.ViTImageProcessor(size={"height": 24, "width": 48})
    return transformers.SwinModel(transformers.SwinConfig(**sizes, image_size=(24, 48))), processor


def _convnext():
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
    return transformers.ConvNextModel(config), transformers.ConvNextImageProcessor(size={"shortest_edge": 32})


def _siglip():
    config = transformers.SiglipConfig(
        text_config={**TEXT, "max_position_embeddings": 64}, vision_config=VISION
    )
    processor = transformers.SiglipImageProcessor(size=SQUARE)
    return transformers.SiglipModel(config), processor, _tokenizer("$A </s>")


def _clip():
    config = transformers.CLIPConfig(
        text_config={**TEXT, "max_position_embeddings": 64}, vision_config=VISION, projection_dim=24
    )
    return transformers.CLIPModel(config), transformers.CLIPImageProcessor(**CROPPED), _tokenizer()


def _timm(architecture, **model_args):
    preprocessing = {"input_size": [3, 64, 64], "crop_pct": 0.9, "crop_mode": "center"}
    config = transformers.TimmWrapperConfig(
        architecture=architecture, model_args=model_args, pretrained_cfg=preprocessing
    )
    return (transformers.TimmWrapperForImageClassification(config),)


def _whisper():
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **{name: TEXT[name] for name in ("vocab_size", "bos_token_id", "pad_token_id", "eos_token_id")},
        d_model=32,
        decoder_start_token_id=0,
        max_source_positions=100,  # A window of 2 s.
        init_std=0.15,
    )
    extractor = transformers.WhisperFeatureExtractor(chunk_length=2)
    return transformers.WhisperForConditionalGeneration(config), extractor


def _wav2vec2():
    config = transformers.Wav2Vec2Config(
        **LAYERS, **SPREAD, conv_dim=[8] * 7, num_conv_pos_embeddings=16, num_conv_pos_embedding_groups=2
    )
    return transformers.Wav2Vec2ForCTC(config), transformers.Wav2Vec2FeatureExtractor()


def _ast():
    window = {"max_length": 100, "num_mel_bins": 36}  # A window of 1 s.
    model = transformers.ASTForAudioClassification(transformers.ASTConfig(**LAYERS, **SPREAD, **window))
    return model, transformers.ASTFeatureExtractor(**window)


def _clap():
    sizes = {"spec_size": 64, "num_mel_bins": 16, "window_size": 2, "patch_embeds_hidden_size": 8}
    stages = {"depths": [1, 1], "num_attention_heads": [1, 2], "hidden_size": 16, "enable_fusion": True}
    config = transformers.ClapConfig(
        text_config={**TEXT, "max_position_embeddings": 66}, audio_config=sizes | stages, projection_dim=24
    )
    extractor = transformers.ClapFeatureExtractor(feature_size=16, max_length_s=2)
    return transformers.ClapModel(config), extractor, _tokenizer()


def _llama():
    config = transformers.LlamaConfig(**TEXT, **SPREAD, max_position_embeddings=256, num_key_value_heads=1)
    return transformers.LlamaForCausalLM(config), _tokenizer("<s> $A")


BUILDERS = {
    "bert": _bert,
    "plain-bert": _plain_bert,
    "sentence-transformers": _sentence_transformers,
    "roberta": _roberta,
    "t5": _t5,
    "resnet": _resnet,
    "mae": _mae,
    "vit": _vit,
    "dinov2": _dinov2,
    "oblong-vit": _oblong_vit,
    "registers": _registers,
    "any-aspect": _any_aspect,
    "deit": _deit,
    "swin": _swin,
    "convnext": _convnext,
    "siglip": _siglip,
    "clip": _clip,
    "timm": lambda: _timm("test_resnet"),
    "timm-vit": lambda: _timm("test_vit", img_size=64, depth=2),
    "whisper": _whisper,
    "wav2vec2": _wav2vec2,
    "ast": _ast,
    "clap": _clap,
    "llama": _llama,
}

SHRUNK = {
    32: "hidden_size d_model n_embd dim emb_dim embedding_size input_embedding_size output_embedding_size "
    "true_hidden_size intra_bottleneck_size pooler_hidden_size entity_emb_size output_hidden_size "
    "intermediate_size d_ff d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_dim feed_forward_size "
    "moe_intermediate_size shared_expert_intermediate_size entity_vocab_size projection_dim",
    16: "head_dim d_kv d_head global_head_dim hidden_size_per_layer_input num_conv_pos_embeddings",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_experts num_local_experts num_experts_per_tok num_conv_pos_embedding_groups",
    0: "bos_token_id decoder_start_token_id",
    1: "pad_token_id",
    3: "eos_token_id",
    64: "image_size",
    len(VOCABULARY): "vocab_size vocab_size_per_layer_input decoder_vocab_size",
}
FAMILY_SETTINGS = {
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
    "levit": {"hidden_sizes": [16, 32, 48], "num_attention_heads": [1, 1, 1], "image_size": 128},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "regnet": {"groups_width": 8},
    "swinv2": {"window_size": 2},
    "swin": {"window_size": 2},
    "donut-swin": {"window_size": 2},
    "cvt": {"depth": [1, 2, 3], "embed_dim": [8, 12, 24]},
    "pvt_v2": {"num_attention_heads": [1, 1, 1, 1]},
    "bit": {"num_groups": 2},
    "hiera": {"embed_dim": 8, "image_size": [64, 64]},
    "funnel": {"block_sizes": [1, 1], "architectures": ["FunnelModel"]},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 32, "activation_sparsity_pattern": None},
}


def _shrunk_settings(config):
    sizes = {name: size for size, names in SHRUNK.items() for name in names.split()}
    settings = {}
    for name, value in config.to_dict().items():
        if name in config.sub_configs and (part := getattr(config, name)):
            settings[name] = {"model_type": part.model_type, **_shrunk_settings(part)}
        elif name == "layer_types" and value:
            settings[name] = [value[0], value[-1]]
        elif name in sizes and isinstance(value, int | None):
            settings[name] = sizes[name]
        elif name in ("depths", "depth", "hidden_sizes", "conv_dim") and isinstance(value, list | tuple):
            settings[name] = [1 if "depth" in name else max(size // 64 * 8, 8) for size in value]
    return settings


def tiny_config(family):
    """The default config of a model type, shrunk."""
    kind = transformers.CONFIG_MAPPING[family]
    return kind(**_shrunk_settings(kind()) | FAMILY_SETTINGS.get(family, {}))


def tiny_family(family, modality, folder):
    """Save a tiny model of a type or class. Returns the model and its preprocessor."""
    named = getattr(transformers, family, None) if family.endswith("Model") else None
    config = tiny_config(named.config_class.model_type if named else family)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = (named or transformers.AutoModel.from_config)(config).eval()
        for module in model.modules():  # As they start, deep networks fade to zero.
            if isinstance(module, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
            elif isinstance(module, torch.nn.BatchNorm2d):
                module.reset_parameters()
    if modality == "image":
        preprocessor = _image_processor(family, getattr(config, "image_size", 64))
    else:
        preprocessor = _tokenizer() if modality == "text" else transformers.Wav2Vec2FeatureExtractor()
    for part in (model, preprocessor):
        part.save_pretrained(folder)
    # For some families, transformers picks the tokenizer's class by the model.
    return model, transformers.AutoTokenizer.from_pretrained(folder) if modality == "text" else preprocessor


def _image_processor(family, side):
    names = IMAGE_PROCESSOR_MAPPING_NAMES.get(family, {})
    kind = getattr(transformers, names.get("torchvision") or "ViTImageProcessor")
    side = side if isinstance(side, int) else side[0]
    square = {"height": side, "width": side}
    size = {"shortest_edge": side} if "shortest_edge" in dict(kind().size or {}) else square
    return kind(size=size, crop_size=square)
