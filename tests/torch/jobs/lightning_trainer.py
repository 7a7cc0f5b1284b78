"""A Lightning Trainer with accumulation, clipping and bf16-mixed, and one bad sample."""

import json
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEPS, ACCUMULATED, BATCH = 6, 2, 4


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
        self.seen = {}

    def training_step(self, batch, number):
        x, label, variance, indices = batch
        for row, index in enumerate(indices.tolist()):
            self.seen[index] = {"step": self.global_step, "row": row}
        error = self.net(x)[:, 0] - label
        spread = torch.sqrt(variance)
        return (error / spread).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


def train(name, bad_label=None, bad_variance=None, resume=None, steps=STEPS):
    lightning.seed_everything(0)
    count = STEPS * ACCUMULATED * BATCH
    x, labels, variances = torch.randn(count, 6), torch.randn(count), torch.rand(count) + 1
    if bad_label is not None:
        labels[bad_label] = torch.nan
    if bad_variance is not None:
        variances[bad_variance] = -1
    samples = TensorDataset(x, labels, variances, torch.arange(count))
    model = Regressor()
    trainer = lightning.Trainer(
        accelerator="cpu",
        precision="bf16-mixed",
        accumulate_grad_batches=ACCUMULATED,
        gradient_clip_val=1.0,
        max_steps=steps,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(samples, BATCH, shuffle=True), ckpt_path=resume)
    trainer.save_checkpoint(f"{name}.ckpt")
    finite = all(value.isfinite().all() for value in model.state_dict().values())
    truth = {"finite": finite, "steps": trainer.global_step, "seen": model.seen}
    Path(f"{name}.json").write_text(json.dumps(truth))
