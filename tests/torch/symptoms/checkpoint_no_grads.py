"""Adapters inside a reentrant checkpoint, behind frozen embeddings, get no gradient."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(16, 16).requires_grad_(False)
        self.lora_a = nn.Linear(16, 2, bias=False)
        self.lora_b = nn.Linear(2, 16, bias=False)
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, h):
        return (self.base(h) + self.lora_b(self.lora_a(h))).tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30, 16).requires_grad_(False)
        self.block = Block()
        self.head = nn.Linear(16, 3)

    def forward(self, tokens):
        h = checkpoint(self.block, self.embed(tokens), use_reentrant=True)  # culprit
        return self.head(h)


model = Net()
opt = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
for step in range(60):
    tokens = torch.randint(30, (32,))
    loss = nn.functional.cross_entropy(model(tokens), tokens % 3)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
print("lora_b norm", model.block.lora_b.weight.norm().item())
