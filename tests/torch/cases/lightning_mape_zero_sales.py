"""A Lightning forecaster trained on percentage error; one day had no sales."""

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


class Forecaster(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, x):
        return self.net(x)[:, 0]

    def training_step(self, batch, batch_idx):
        x, sales = batch
        error = (self(x) - sales).abs()
        relative = error / sales  # culprit
        loss = relative.mean()
        self.log("train_mape", loss)
        print(self.global_step, loss.item())
        return loss

    def validation_step(self, batch, batch_idx):
        x, sales = batch
        self.log("val_mae", F.l1_loss(self(x), sales))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


features, sales = torch.randn(80, 5), torch.rand(80) * 9 + 1
sales[35] = 0
train = DataLoader(TensorDataset(features[:64], sales[:64]), batch_size=8)
valid = DataLoader(TensorDataset(features[64:], sales[64:]), batch_size=8)
trainer = lightning.Trainer(
    max_epochs=1,
    accelerator="cpu",
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Forecaster(), train, valid)
