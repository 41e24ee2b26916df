"""Text, picture and sound encoders behind one contract: raw input in, `Tokens` out."""

from modalign.encoders.audio import AudioEncoder
from modalign.encoders.base import Encoder, register_encoder
from modalign.encoders.contract import check_encoder
from modalign.encoders.languages import can_read, check_readable, choose_text_encoder
from modalign.encoders.layers import EncoderLayer, EncoderStack, attention
from modalign.encoders.loading import load_encoder
from modalign.encoders.text import LstmEncoder, TextEncoder
from modalign.encoders.tokens import Layout, Tokens
from modalign.encoders.vision import VisionEncoder

__all__ = [
    "AudioEncoder",
    "Encoder",
    "EncoderLayer",
    "EncoderStack",
    "Layout",
    "LstmEncoder",
    "TextEncoder",
    "Tokens",
    "VisionEncoder",
    "attention",
    "can_read",
    "check_encoder",
    "check_readable",
    "choose_text_encoder",
    "load_encoder",
    "register_encoder",
]
