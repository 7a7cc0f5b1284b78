"""A stereo model serves requests; two equal views have no disparity, and so no finite depth."""

import torch
from torch import nn

torch.manual_seed(0)


class Triangulate(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("focal_baseline", torch.tensor(38.0))

    def forward(self, disparity):
        return self.focal_baseline / disparity  # culprit


class Stereo(nn.Module):
    def __init__(self):
        super().__init__()
        self.match = nn.Conv2d(1, 4, 3, padding=1, bias=False)
        self.depth = Triangulate()
        self.refine = nn.Conv2d(1, 1, 3, padding=1)

    def forward(self, left, right):
        disparity = self.match(left - right).abs().sum(1, keepdim=True)
        return self.refine(self.depth(disparity))


model = Stereo().eval()
with torch.inference_mode():
    for request in range(8):
        left, right = torch.rand(2, 3, 1, 8, 8)
        if request == 5:
            right[1] = left[1]  # the same file was sent twice
        print(request, model(left, right).mean().item())
