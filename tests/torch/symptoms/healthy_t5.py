"""Fine-tuning the last block of each half of T5."""

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

torch.manual_seed(0)
NAME = "google-t5/t5-small"
PAIRS = [
    ("The ferry is late.", "Die Fähre ist spät."),
    ("It is raining.", "Es regnet heute."),
    ("The shop is closed.", "Der Laden ist zu."),
]
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSeq2SeqLM.from_pretrained(NAME).train().requires_grad_(False)
for half in (model.encoder, model.decoder):
    half.block[-1].requires_grad_(True)
opt = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)
for english, german in PAIRS * 2:
    batch = tokenizer(
        f"translate English to German: {english}", text_target=german, return_tensors="pt"
    )
    loss = model(**batch).loss
    opt.zero_grad()
    loss.backward()
    opt.step()
print("last loss", loss.item())
