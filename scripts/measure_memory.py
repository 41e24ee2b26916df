"""Print the peak memory of the longest training pass, through random layers of a 7-billion Llama's shape."""

import argparse
import resource
import tempfile

import torch
import transformers

from modalign.encoders import Tokens
from modalign.hardware import choose_device, describe_hardware, memory_in_use
from modalign.language import load_language_model
from modalign.language.prompts import Turn
from modalign.settings import Settings
from scripts.benchmark.inputs import tokenizer_for

SHAPE = {"hidden_size": 4096, "intermediate_size": 11_008, "num_attention_heads": 32}
REPLY = "dog " * 2000  # Two conversations of this length, nearly all of it targets, just fill a pass.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--layers", type=int, default=32)
parser.add_argument("--words", type=int, default=49_152, help="The size of the vocabulary.")
parser.add_argument("--limit", type=float, help="Let torch take only so many GiB of the GPU.")
arguments = parser.parse_args()

device = choose_device()
if arguments.limit:
    torch.cuda.set_per_process_memory_fraction(arguments.limit * 2**30 / torch.cuda.mem_get_info(device)[1])
with tempfile.TemporaryDirectory() as folder:
    tokenizer_for([REPLY, "What?"]).save_pretrained(folder)
    config = transformers.LlamaConfig(**SHAPE, vocab_size=arguments.words, num_hidden_layers=arguments.layers)
    with device:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    model = load_language_model(
        folder, dtype=torch.bfloat16, lora_rank=Settings.lora_rank, lora_targets=Settings.lora_targets
    )
    model.to(device).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    prefix = Tokens.unmasked(torch.randn(2, 16, model.width, device=device, requires_grad=True))
    chats = [[Turn("user", [row, "What?"]), Turn("assistant", [REPLY])] for row in range(2)]
    losses, counts = model.conversation_loss(prefix, chats)
    losses.sum().backward()
    optimizer.step()

resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Linux counts in KiB.
peak = memory_in_use(device) if device.type == "cuda" else resident
weights = sum(weight.nbytes for weight in model.parameters())
print(describe_hardware(device))
print(f"{int(counts.sum()):,} targets; weights {weights / 1e9:.2f} GB; peak {peak / 1e9:.2f} GB")
