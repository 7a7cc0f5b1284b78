"""Mean pooling over a small BERT leaves out the special tokens; one text has no others."""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import BertConfig, BertModel

torch.manual_seed(0)


class MeanPool(nn.Module):
    def forward(self, hidden, keep):
        total = (hidden * keep[..., None]).sum(1)
        return total / keep.sum(1, keepdim=True)  # culprit


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        config = BertConfig(
            vocab_size=50,
            hidden_size=16,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=32,
        )
        self.bert = BertModel(config, add_pooling_layer=False)
        self.pool = MeanPool()
        self.head = nn.Linear(16, 2)

    def forward(self, input_ids, attention_mask):
        hidden = self.bert(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return self.head(self.pool(hidden, input_ids > 2))


def encode(lengths):
    rows = [torch.tensor([1, *torch.randint(3, 50, (n,)).tolist(), 2]) for n in lengths]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


model = Classifier()
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(6):
    batch = encode([5, 7, 0 if step == 3 else 4, 6])
    loss = F.cross_entropy(model(**batch), torch.randint(2, (4,)))
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
