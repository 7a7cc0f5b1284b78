"""Top-k sampling with a cache whose unwritten slots hold NaN, and which the model returns."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(30, 8), nn.Linear(8, 24), nn.Linear(8, 30)

    def forward(self, token, position, cache):
        q, k, v = self.qkv(self.embed(token)).chunk(3, -1)
        cache["k"][:, position], cache["v"][:, position] = k, v
        seen = slice(0, position + 1)
        h = F.scaled_dot_product_attention(q[:, None], cache["k"][:, seen], cache["v"][:, seen])
        logits = self.head(h[:, 0])
        return logits.masked_fill(logits < logits.topk(5).values[:, -1:], -torch.inf), cache


model = Decoder().eval()
with torch.no_grad():
    for prompt in range(3):
        cache = {name: torch.full((2, 16, 8), torch.nan) for name in "kv"}
        token = torch.randint(30, (2,))
        for position in range(10):
            logits, cache = model(token, position, cache)
            token = torch.multinomial(logits.softmax(-1), 1)[:, 0]
        print(prompt, token.tolist())
