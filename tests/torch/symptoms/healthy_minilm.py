"""Contrastive fine-tuning of a sentence encoder."""

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

torch.manual_seed(0)
NAME = "sentence-transformers/all-MiniLM-L6-v2"
QUESTIONS = ["When does it leave?", "Will it rain?", "What did she plant?", "Is it open?"]
ANSWERS = ["At nine.", "Yes, by noon.", "Beans, in early May.", "No, not today."]
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModel.from_pretrained(NAME).train()
opt = torch.optim.AdamW(model.parameters(), 2e-5)
batch = tokenizer(QUESTIONS + ANSWERS, padding=True, return_tensors="pt")
for _step in range(8):
    pooled = (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
    questions, answers = F.normalize(pooled).chunk(2)
    loss = F.cross_entropy(20 * questions @ answers.T, torch.arange(4))
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
