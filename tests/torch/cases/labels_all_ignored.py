"""Fine-tune on answers only; long prompts push the answer past the length limit."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
LIMIT = 12


class TinyLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(40, 16)
        self.rnn = nn.GRU(16, 16, batch_first=True)
        self.head = nn.Linear(16, 40)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0])


model = TinyLM()
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
for step, prompt_len in enumerate([4, 6, 5, 7, 3, 8, 15, 5, 6, 4]):
    tokens = torch.randint(40, (2, prompt_len + 6))[:, :LIMIT]
    labels = tokens.clone()
    labels[:, :prompt_len] = -100
    logits = model(tokens[:, :-1])
    loss = F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())  # culprit
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
