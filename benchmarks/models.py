"""The training jobs that the benchmarks time."""

import time

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, HEADS, VOCABULARY = 128, 4, 256
# Attaching declares names and surveys the model, which takes a few steps to settle.
WARM_UP = 4


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Job:
    steps = 6
    clips = False

    def loss(self):
        raise NotImplementedError

    def step(self):
        loss = self.loss()
        self.optimizer.zero_grad()
        loss.backward()
        if self.clips:
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()

    def timer(self, setting):
        """Each contender has the process to itself: nothing of another stays installed."""

        def measure():
            with setting():
                for _ in range(WARM_UP):
                    self.step()
                start = now()
                for _ in range(self.steps):
                    self.step()
                return (now() - start) / self.steps

        return measure


class Transformer(Job):
    """Two blocks of width 128, and a batch of 8x64."""

    def __init__(self, device="cpu", compiled=False):
        torch.manual_seed(0)
        layers = [nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.LayerNorm(WIDTH)]
        self.model = nn.Sequential(*layers, nn.Linear(WIDTH, VOCABULARY)).to(device)
        self.run = torch.compile(self.model) if compiled else self.model
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5)
        self.tokens, self.targets = torch.randint(VOCABULARY, (2, 8, 64), device=device)

    def loss(self):
        logits = self.run(self.tokens)
        return nn.functional.cross_entropy(logits.flatten(0, 1), self.targets.ravel())


class ClippedTransformer(Transformer):
    """Its code touches the gradients, so the trap must read the weights after every update."""

    clips = True


class Llama(Job):
    """Twelve layers of width 64, and a batch of 4x32."""

    def __init__(self, device="cpu"):
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 172, "num_hidden_layers": 12}
        config = LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=HEADS, **sizes)
        self.model = LlamaForCausalLM(config).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5)
        self.tokens = torch.randint(VOCABULARY, (4, 32), device=device)

    def loss(self):
        return self.model(input_ids=self.tokens, labels=self.tokens).loss


class Experts(nn.ModuleList):
    def forward(self, x, chosen):
        return self[chosen](x) + self[chosen + 1](x)


class Mixture(Job):
    """12,000 modules, of which eight run in a step."""

    def __init__(self, device="cpu"):
        layers = ((nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)) for _ in range(3000))
        self.model = Experts(nn.Sequential(*each) for each in layers).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.x, self.chosen = torch.randn(8, 4, device=device), 0

    def loss(self):
        self.chosen = (self.chosen + 1) % 2999
        return self.model(self.x, self.chosen).sum()


class Residual(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(32), nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))

    def forward(self, x):
        return x + super().forward(x)


class Deep(nn.ModuleList):
    """Its activations dwarf its weights and its batch."""

    def __init__(self, checkpoints):
        super().__init__(Residual() for _ in range(24))
        self.checkpoints = checkpoints

    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return x
