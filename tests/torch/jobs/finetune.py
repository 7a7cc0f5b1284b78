"""An ordinary fine-tuning script, which knows nothing of dbgstream. It stops once to be watched."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

torch.manual_seed(0)
torch.set_num_threads(1)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
optimizer = torch.optim.AdamW(model.transformer.h.parameters(), 1e-5)
batch = tokenizer(["The first NaN is the only one that matters."], return_tensors="pt")

for step in range(5):
    if step == 1:
        print("watch me", flush=True)
        sys.stdin.readline()
    if step == 3:
        model.transformer.h[4].ln_2.eps = -1e6
    model(**batch, labels=batch["input_ids"]).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    model.zero_grad()
