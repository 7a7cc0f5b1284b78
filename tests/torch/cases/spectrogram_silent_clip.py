"""A keyword spotter takes decibels of a spectrogram; one clip ends in digital silence."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


class Decibels(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(32))

    def forward(self, wave):
        spectrum = torch.stft(wave, 32, 16, window=self.window, return_complex=True)
        return 20 * torch.log10(spectrum.abs())  # culprit


class Spotter(nn.Module):
    def __init__(self):
        super().__init__()
        self.frontend = Decibels()
        self.norm = nn.BatchNorm1d(17)
        self.conv = nn.Conv1d(17, 4, 3)

    def forward(self, wave):
        return self.conv(self.norm(self.frontend(wave))).mean(2)


clips = torch.randn(64, 256)
clips[29, 160:] = 0
loader = DataLoader(TensorDataset(clips, torch.randint(4, (64,))), batch_size=8, shuffle=True)
model = Spotter()
opt = torch.optim.Adam(model.parameters(), lr=1e-3)
for step, (wave, word) in enumerate(loader):
    loss = F.cross_entropy(model(wave), word)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
