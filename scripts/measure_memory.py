"""Print the peak memory of the longest training pass, through random layers of a 7-billion Llama's shape."""

import argparse
import resource
import tempfile

import torch
import transformers

from modalign.encoders import Tokens
from modalign.hardware import choose_device, memory_in_use
from modalign.language import load_language_model
from modalign.language.prompts import Turn
from modalign.settings import Settings

SHAPE = {"hidden_size": 4096, "intermediate_size": 11_008, "num_attention_heads": 32}
WORDS = 2000  # Two conversations of this length, nearly all of it targets, just fill a pass.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--layers", type=int, default=32)
arguments = parser.parse_args()

device = choose_device()
with tempfile.TemporaryDirectory() as folder:
    tokenizer = transformers.AutoTokenizer.from_pretrained(Settings.language_model)
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(**SHAPE, vocab_size=len(tokenizer), num_hidden_layers=arguments.layers)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    model = load_language_model(
        folder, dtype=torch.bfloat16, lora_rank=Settings.lora_rank, lora_targets=Settings.lora_targets
    )
    model.to(device).train()
    prefix = Tokens.unmasked(torch.randn(2, 16, model.width, device=device, requires_grad=True))
    chats = [[Turn("user", [row, "What?"]), Turn("assistant", ["dog " * WORDS])] for row in range(2)]
    losses, counts = model.conversation_loss(prefix, chats)
    losses.sum().backward()
    torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad]).step()

resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Linux counts in KiB.
peak = memory_in_use(device) if device.type == "cuda" else resident
weights = sum(weight.nbytes for weight in model.parameters())
print(f"{int(counts.sum()):,} targets; weights {weights / 1e9:.2f} GB; peak {peak / 1e9:.2f} GB on {device}")
