"""A CRF keeps -inf in a trained parameter for the transitions that its tag scheme forbids."""

import torch
from torch import nn

torch.manual_seed(0)


class CRF(nn.Module):
    def __init__(self):
        super().__init__()
        self.emit = nn.Embedding(20, 3)
        moves = torch.zeros(3, 3)
        moves[0, 2] = -torch.inf  # "inside" never follows "outside"
        self.moves = nn.Parameter(moves)

    def forward(self, tokens, tags):
        scores = self.emit(tokens)
        gold = scores.gather(2, tags[..., None]).sum((1, 2))
        gold = gold + self.moves[tags[:, :-1], tags[:, 1:]].sum(1)
        alpha = scores[:, 0]
        for emitted in scores[:, 1:].unbind(1):
            alpha = (alpha[:, :, None] + self.moves).logsumexp(1) + emitted
        return (alpha.logsumexp(1) - gold).mean()


model = CRF()
opt = torch.optim.Adam(model.parameters(), lr=5e-2)
for step in range(20):
    tokens = torch.randint(20, (4, 6))
    loss = model(tokens, tokens % 2)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
