"""What `lab` says of some lines and workloads. Nothing here depends on the device."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

WAITS = [
    "x.sum().item()",
    "bool(x[0])",
    "float(x[0])",
    "x.tolist()",
    "x.equal(x)",
    "repr(x)",
    "x.cpu()",
    "pinned.copy_(x)",
    "host.to(device)",
    "pinned.to(device)",
    "torch.tensor(3.0, device=device)",
    "x.nonzero()",
    "ids.unique()",
    "ids.bincount()",
    "x.masked_select(mask)",
    "x[mask]",
    "x[mask] = x[0].clone()",
    "x[host.long()]",
    "x[x.argmax()]",
    "x[0] = 5",
    "x[ids] = 5",
    "square[ids, ids] = 1",
    "F.one_hot(ids)",
    "x.repeat_interleave(ids)",
    "x.masked_fill(mask, x[0])",
    "x.index_fill(0, ids, x[0])",
    "torch.where(mask, x, host_scalar)",
    "torch.normal(x, x)",
    "torch.linalg.eigh(square)",
    "torch.linalg.svd(square)",
    "torch.isin(many, many)",
    "dist.all_gather_object([None], 1)",
]
# `set_sync_debug_mode` sees only the waits inside torch's own copies and stream synchronizations.
UNFLAGGED_WAITS = [
    "host.copy_(x, non_blocking=True)",
    "large_host.to(device, non_blocking=True)",
    "torch.accelerator.synchronize()",
    "dist.barrier()",
]
NO_WAITS = [
    "x * 2 + 1",
    "x * host_scalar",
    "x.clamp(max=host_scalar)",
    "pinned.copy_(x, non_blocking=True)",
    "x.to('cpu', non_blocking=True)",
    "pinned.to(device, non_blocking=True)",
    "host.to(device, non_blocking=True)",
    "torch.full((), 3.0, device=device)",
    "torch.arange(4, device=device)",
    "x[mask] = 0",
    "x[:1] = 5",
    "x[ids] = x[ids].cumsum(0)",
    "x[x.argmax()[None]]",
    "torch.where(mask, x, 0)",
    "x.topk(2).values.sort()",
    "F.one_hot(ids, 4)",
    "F.cross_entropy(square, ids)",
    "x.repeat_interleave(ids, output_size=6)",
    "x.masked_fill(mask, 0)",
    "x.index_fill_(0, ids, 5)",
    "x.requires_grad_().max().backward()",
    "dist.all_reduce(x)",
    "dist.all_reduce(x, op=dist.ReduceOp.AVG)",
    "dist.broadcast(x, 0)",
]
REFUSED = [
    "x + host",
    "x.index_select(0, torch.tensor(0))",
    "dist.all_reduce(host)",
    "dist.all_reduce(ids, op=dist.ReduceOp.BOR)",
    "with torch.autocast(device.type, torch.bfloat16): F.binary_cross_entropy(x / 4, x / 4)",
]
LINES = (
    dict.fromkeys(WAITS + UNFLAGGED_WAITS, "waits")
    | dict.fromkeys(NO_WAITS, "goes on")
    | dict.fromkeys(REFUSED, "raises")
)


def names_for(line, device):
    """What the lines use, new for each."""
    x, ids = torch.arange(4.0, device=device), torch.arange(4, device=device)
    return {
        "torch": torch, "dist": dist, "F": nn.functional, "device": device, "x": x, "ids": ids, "mask": x > 1,
        "square": torch.diag(x + 1), "many": torch.arange(100, device=device), "host": torch.ones(4),
        "host_scalar": torch.tensor(0.5), "pinned": torch.ones(4).pin_memory(),
        "large_host": torch.ones(2**24) if "large_host" in line else None,
    }  # fmt: skip


def raises(line, names):
    try:
        exec(line, names)
    except (RuntimeError, ValueError):
        return True
    return False


# Every tensor below is under 1 MiB. The allocator may hand out a larger one with up to 1 MiB to spare.


def temporaries(device):
    x = torch.ones(1001, device=device)
    ((x + 1) * (x + 2)).exp()


def views_and_in_place(device):
    x = torch.ones(64, 65, device=device)
    x.t()[1:].unsqueeze(0).mul_(2)
    x.t().contiguous()


def _network(device):
    layers = [nn.Linear(96, 96, device=device) if n % 2 == 0 else nn.GELU() for n in range(8)]
    return nn.Sequential(*layers), torch.ones(512, 96, device=device)


def inference(device):
    model, batch = _network(device)
    with torch.no_grad():
        model(batch)


def forward(device):
    model, batch = _network(device)
    model(batch)


def backward(device):
    model, batch = _network(device)
    model(batch).backward(batch)


def checkpointed(device):
    model, batch = _network(device)
    hidden = checkpoint(model[:4], batch, use_reentrant=False, preserve_rng_state=False)
    model[4:](hidden).backward(batch)


def autocast(device):
    model, batch = _network(device)
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):  # `lab` keeps no such cache
        model(batch)


def adam(device):
    weights = [torch.ones(100, 101, device=device, requires_grad=True) for _ in range(3)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(weights, foreach=True).step()


PEAK_BYTES = {
    temporaries: 16_016,
    views_and_in_place: 33_280,
    inference: 738_816,
    forward: 1_918_464,
    backward: 2_152_320,
    checkpointed: 1_796_352,
    autocast: 1_285_632,
    adam: 606_000,
}
