"""A small Llama trains on left-padded text under checkpointing, and samples now and then."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=40,
    hidden_size=16,
    intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=2,
    pad_token_id=0,
)
model = LlamaForCausalLM(config)
model.gradient_checkpointing_enable()
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(6):
    mask = torch.arange(8) >= torch.tensor([[0], [3], [5]])
    ids = torch.randint(3, 40, (3, 8)) * mask
    batch = {"input_ids": ids, "attention_mask": mask.long()}
    loss = model(**batch, labels=ids.masked_fill(~mask, -100), use_cache=False).loss
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
    if step % 3 == 2:
        model.eval()
        text = model.generate(**batch, do_sample=True, top_k=5, min_new_tokens=4, max_new_tokens=4)
        print(text[:, -4:].tolist())
        model.train()
