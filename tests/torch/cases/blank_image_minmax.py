"""Min-max scaling in the dataset meets one all-black image."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)


class Scans(Dataset):
    def __init__(self):
        self.images = torch.rand(80, 1, 8, 8) * 255
        self.images[43] = 0

    def __len__(self):
        return len(self.images)

    def __getitem__(self, i):
        image = self.images[i]
        image = (image - image.min()) / (image.max() - image.min())  # culprit
        return image, i % 2


model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 2))
opt = torch.optim.SGD(model.parameters(), lr=1e-2)
for step, (images, labels) in enumerate(DataLoader(Scans(), batch_size=8)):
    loss = nn.functional.cross_entropy(model(images), labels)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
