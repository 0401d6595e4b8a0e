"""What training should compute: one plain PyTorch process. It imports nothing from zmoe_lab."""

import copy
import math

import torch
from torch import nn

WIDTH, VOCABULARY, EXPERTS, TOKENS = 10, 13, 4, 14  # sizes that 3 and 4 ranks do not divide


class PlainMoE(nn.Module):
    """Routes one token at a time."""

    def __init__(
        self, width, expert, num_experts, k=2, capacity_factor=1.0, min_capacity=1, drop_tokens=True
    ):
        super().__init__()
        self.experts = nn.ModuleList(copy.deepcopy(expert) for _ in range(num_experts))
        self.gate = nn.Linear(width, num_experts, bias=False)
        self.k, self.factor, self.minimum, self.drops = k, capacity_factor, min_capacity, drop_tokens
        self.dropped = 0

    def forward(self, x):
        tokens, experts, k = len(x), len(self.experts), self.k
        probabilities = (x.float() @ self.gate.weight.float().T).softmax(dim=1)
        choices = probabilities.argsort(dim=1, descending=True)[:, :k].tolist()
        capacity = max(math.ceil(tokens * k / experts * self.factor), self.minimum) if self.drops else tokens

        queue = [(token, choice) for token in range(tokens) for choice in range(k)]
        if k == 2:
            queue.sort(key=lambda entry: entry[1])
        counts, kept = [0] * experts, [[] for _ in range(tokens)]
        for token, choice in queue:
            expert = choices[token][choice]
            counts[expert] += 1
            if counts[expert] <= capacity:
                kept[token].append(expert)
            else:
                self.dropped += 1

        rows = []
        for token, mine in enumerate(kept):
            weights = probabilities[token, mine]
            weights = weights / weights.sum() if k > 1 else weights
            results = (w * self.experts[e](x[token]).float() for w, e in zip(weights, mine, strict=True))
            rows.append(sum(results, torch.zeros(x.shape[1])).to(x.dtype))

        counted = [expert for row in choices for expert in (row[:1] if k == 2 else row)]
        load = torch.tensor(counted).bincount(minlength=experts) / len(counted)
        return torch.stack(rows), experts * (load * probabilities.mean(dim=0)).sum(), torch.tensor(counts)


def feed_forward():
    return nn.Sequential(nn.Linear(WIDTH, 7), nn.Tanh(), nn.Linear(7, WIDTH))


class Net(nn.Module):
    """Two MoE layers (or dense ones) with a parameter between them that a batch may leave unused."""

    def __init__(self, make_moe=None):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.first = make_moe(WIDTH, feed_forward(), EXPERTS) if make_moe else feed_forward()
        self.between = nn.Parameter(torch.ones(WIDTH))
        self.middle = nn.Linear(WIDTH, WIDTH)
        self.second = make_moe(WIDTH, feed_forward(), EXPERTS) if make_moe else feed_forward()
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, use_between=True):
        x, balance = self._residual(self.first, self.embed(tokens[:-1]))
        x = self.middle(x * self.between if use_between else x)
        x, more = self._residual(self.second, x)
        return nn.functional.cross_entropy(self.head(x).float(), tokens[1:]) + 0.1 * (balance + more)

    @staticmethod
    def _residual(layer, x):
        out = layer(x)
        return (x + out[0], out[1]) if isinstance(out, tuple) else (x + out, 0.0)


def distinct_weights(model, seed=0):
    """Experts start as copies, which would hide a mix-up between them."""
    random = torch.Generator().manual_seed(seed)
    return {name: torch.randn(p.shape, generator=random) * 0.5 for name, p in model.named_parameters()}


def batch(rank, step, micro, tokens=TOKENS):
    random = torch.Generator().manual_seed(1 + rank + 100 * step + 10_000 * micro)
    return torch.randint(VOCABULARY, (tokens + 1,), generator=random)


def gradients(model, weights, inputs, dtype=torch.float32):
    """The gradient of the mean loss over `inputs`, taken one micro-batch at a time and summed in float64."""
    model = model.to(dtype)
    model.load_state_dict(weights, strict=False)
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    total = {name: torch.zeros(param.shape, dtype=torch.float64) for name, param in trained.items()}
    scale = 256 if dtype == torch.float16 else 1  # a power of two changes nothing but underflow
    for args in inputs:
        model.zero_grad()
        (model(*args) * scale).backward()
        for name, param in trained.items():
            if param.grad is not None:
                total[name] += param.grad.to_dense().double() / (scale * len(inputs))
    return total


def norm(grads):
    return math.sqrt(sum(float(grad.double().square().sum()) for grad in grads.values()))


class Adam64:
    """AdamW in float64, with the state of the whole model."""

    def __init__(self, lr, weight_decay, betas=(0.9, 0.999), eps=1e-8):
        self.lr, self.decay, self.betas, self.eps = lr, weight_decay, betas, eps
        self.steps, self.first, self.second = 0, {}, {}

    def change(self, weights, grads):
        self.steps += 1
        (b1, b2), changes = self.betas, {}
        for name, grad in grads.items():
            m = self.first[name] = b1 * self.first.get(name, 0) + (1 - b1) * grad
            v = self.second[name] = b2 * self.second.get(name, 0) + (1 - b2) * grad * grad
            direction = (m / (1 - b1**self.steps)) / ((v / (1 - b2**self.steps)).sqrt() + self.eps)
            changes[name] = -self.lr * (direction + self.decay * weights[name].double())
        return changes
