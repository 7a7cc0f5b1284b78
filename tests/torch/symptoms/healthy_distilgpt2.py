"""Fine-tuning the last block of DistilGPT-2."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

torch.manual_seed(0)
NAME = "distilbert/distilgpt2"
TEXTS = [
    "The ferry leaves at nine.",
    "Rain is expected by noon.",
    "She planted beans in May.",
    "The shop is closed today.",
]
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME).train().requires_grad_(False)
model.transformer.h[-1].requires_grad_(True)
opt = torch.optim.AdamW(model.transformer.h[-1].parameters(), 5e-5)
for text in TEXTS * 2:
    tokens = tokenizer(text, return_tensors="pt").input_ids
    loss = model(tokens, labels=tokens).loss
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
