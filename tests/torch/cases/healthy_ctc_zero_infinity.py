"""Clips too short for their transcripts are dropped by zero_infinity; padding is pooled away."""

import torch
from torch import nn

torch.manual_seed(0)


class Acoustic(nn.Module):
    def __init__(self):
        super().__init__()
        self.pad = nn.ConstantPad1d((0, 1), -torch.inf)
        self.pool = nn.MaxPool1d(2)
        self.rnn = nn.GRU(8, 16)
        self.out = nn.Linear(16, 10)

    def forward(self, audio):
        frames = self.pool(self.pad(audio)).permute(2, 0, 1)
        return self.out(self.rnn(frames)[0]).log_softmax(-1)


model = Acoustic()
ctc = nn.CTCLoss(zero_infinity=True)
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(12):
    text, frames = torch.randint(1, 10, (4, 5)), torch.tensor([12, 11, 3 if step % 3 else 10, 12])
    loss = ctc(model(torch.randn(4, 8, 23)), text, frames, torch.full((4,), 5))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
