"""A stock GPT-2 with a faulty hook. Each line of input is a number of steps, or `bad`."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=3, n_head=2))


class Scaled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden):
        # A row without tokens has no logarithm.
        return self.inner(hidden) * torch.log(self.lengths - 1)[:, None, None]


scaled = model.transformer.h[1].mlp = Scaled(model.transformer.h[1].mlp)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for line in sys.stdin:
    is_bad = line.startswith("bad")
    for _ in range(1 if is_bad else int(line)):
        ids, mask = torch.randint(50, (4, 8)), torch.ones(4, 8, dtype=torch.int64)
        if is_bad:
            mask[int(line.split()[1])] = 0
        scaled.lengths = mask.sum(1).float()
        model(input_ids=ids, attention_mask=mask, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
