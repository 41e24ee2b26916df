"""A recurrent text encoder, to measure attention against."""

from torch import Tensor, nn

from modalign.encoders.base import register_encoder
from modalign.encoders.text import SubwordEncoder
from modalign.encoders.tokens import Tokens


@register_encoder("lstm")
class LstmEncoder(SubwordEncoder):
    """Reads left to right, so each token knows only the words before it."""

    def __init__(
        self, tokenizer: str | None = None, width: int = 256, max_length: int = 256, layers: int = 2
    ) -> None:
        super().__init__(tokenizer, width, max_length)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True)

    def forward(self, inputs: Tensor, mask: Tensor) -> Tokens:
        """Ids [B, N] -> Tokens [B, N, D]. Padding comes last, so it changes no real token."""
        return Tokens(self.lstm(self.embedding(inputs))[0], mask)
