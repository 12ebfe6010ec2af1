"""The Mamba paper's induction heads (Gu and Dao, 2023): train at 256 tokens, and test at up to 1,048,576.

A marker stands once among random tokens, and again at the end. The answer is the token that followed it.
At 256 tokens the loss stays at chance for thousands of steps, so the rows start at 8 tokens and double up to that.
"""

import argparse

import torch
import torch.nn.functional as F
from tqdm.auto import trange
from transformers import AutoModelForCausalLM

import hf_longctx as lc

VOCABULARY, MARKER, TRAINED_LENGTH = 16, 0, 256

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=6_000)
parser.add_argument("--ramp", type=int, default=500, help="steps at each shorter length; the paper has none")
parser.add_argument("--rate", type=float, default=2e-2, help="of learning, at the start")
parser.add_argument("--longest", type=int, default=1 << 20)
parser.add_argument("--samples", type=int, default=32, help="at each length")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"


def draw(rows: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    ids, place = torch.randint(1, VOCABULARY, (rows, length)), torch.randint(length - 2, (rows, 1))
    ids.scatter_(1, place, MARKER)[:, -1] = MARKER
    return ids.to(device), ids.gather(1, place + 1)[:, 0].to(device)


torch.manual_seed(options.seed)
# The default spread of 0.02 suits wide models; this is about torch's own for 64 inputs.
config = lc.LongCtxHybridConfig(mixers=["mamba1"] * 2, hidden_size=64, vocab_size=VOCABULARY, initializer_range=0.07)
model = AutoModelForCausalLM.from_config(config).to(device).train()
# The loss is soon near zero. Large steps close the gates further before that, which long rows need.
optimizer = torch.optim.Adam(model.parameters(), lr=options.rate, fused=True)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, options.steps)
shorter = [length for length in (8, 16, 32, 64, 128) for _ in range(options.ramp)]
for step in (bar := trange(options.steps, unit="step")):
    ids, answers = draw(8, shorter[step] if step < len(shorter) else TRAINED_LENGTH)
    loss = F.cross_entropy(model(ids, logits_to_keep=1).logits[:, 0], answers)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    if step % 100 == 0:
        bar.set_postfix(loss=loss.item())

model.eval()
print("| tokens | right |\n|---:|---:|")
for length in (1 << power for power in range(6, options.longest.bit_length(), 2)):
    samples = (draw(1, length) for _ in range(options.samples))
    right = sum(model.generate(ids, max_new_tokens=1, prefill_chunk_size=8192)[0, -1] == a for ids, a in samples)
    print(f"| {length:,} | {int(right)} of {options.samples} |", flush=True)
