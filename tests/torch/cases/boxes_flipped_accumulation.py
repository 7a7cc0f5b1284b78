"""Box regression with gradient accumulation; one annotation has its corners swapped."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
ACCUMULATE = 4
ANCHOR = torch.tensor([4.0, 4.0])


def box_loss(deltas, boxes):
    size = boxes[:, 2:] - boxes[:, :2]
    centre = boxes[:, :2] + size / 2
    log_size = torch.log(size / ANCHOR)  # culprit
    return F.smooth_l1_loss(deltas, torch.cat([centre / ANCHOR, log_size], 1))


model = nn.Sequential(
    nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 4)
)
opt = torch.optim.SGD(model.parameters(), lr=1e-2, momentum=0.9)
corners = torch.rand(120, 2) * 4
all_boxes = torch.cat([corners, corners + 1 + torch.rand(120, 2) * 3], 1)
all_boxes[68] = all_boxes[68, [2, 1, 0, 3]]
for i, boxes in enumerate(all_boxes.split(5)):
    loss = box_loss(model(torch.rand(5, 3, 8, 8)), boxes) / ACCUMULATE
    loss.backward()
    if (i + 1) % ACCUMULATE == 0:
        opt.step()
        opt.zero_grad()
        print(i // ACCUMULATE, loss.item())
