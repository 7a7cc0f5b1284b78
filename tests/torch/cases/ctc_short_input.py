"""Speech-style CTC training; one clip has fewer frames than its transcript has letters."""

import torch
from torch import nn

torch.manual_seed(0)


class Acoustic(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(8, 16, 4, stride=4)
        self.out = nn.Linear(16, 10)

    def forward(self, audio):
        frames = self.conv(audio).relu().permute(2, 0, 1)
        return self.out(frames).log_softmax(-1)


model = Acoustic()
ctc = nn.CTCLoss()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(10):
    audio, text = torch.randn(4, 8, 64), torch.randint(1, 10, (4, 6))
    samples = torch.tensor([64, 60, 16 if step == 6 else 56, 64])
    log_probs = model(audio)
    loss = ctc(log_probs, text, samples // 4, torch.full((4,), 6))  # culprit
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
