"""What PyTorch users do to a model, its optimizer and their loop. It imports nothing from zmoe_lab.

Each habit is one line, which runs unchanged on the engine's model and on a plain one.
"""

import copy
import io
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

WIDTH = 6
SHARDED = "safe_get_full_fp32_param"  # how stage 3 refuses to compute with a parameter outside forward
NEW = "added or replaced after initialize.*initialize again"


@dataclass(frozen=True)
class Habit:
    code: str
    refused: str = ""  # what the refusal says, at every stage
    refused_at_stage_3: str = ""
    after_backward: bool = False  # otherwise it comes between two steps

    def refusal(self, stage):
        return (self.refused_at_stage_3 if stage == 3 else "") or self.refused

    def apply(self, model, optimizer, device):
        torch.manual_seed(1)
        helpers = {"torch": torch, "nn": nn, "prune": prune, "parametrizations": parametrizations}
        helpers |= {"copy": copy, "io": io, "fresh": lambda: nn.Linear(WIDTH, WIDTH).to(device)}
        exec(self.code, helpers | {"model": model, "optimizer": optimizer, "device": device})


def edit(code, refused=""):
    return Habit(code, refused, SHARDED)


HABITS = {
    # The model's structure
    "freeze": Habit("model.first.requires_grad_(False)"),
    "freeze a bias": Habit("model.head.bias.requires_grad = False"),
    "unfreeze": Habit("model.first.requires_grad_(True)"),
    "freeze after backward": Habit("model.first.requires_grad_(False)", after_backward=True),
    "unfreeze what began frozen": Habit("model.gain.requires_grad_(True)", "gain was frozen"),
    "replace the head": Habit("model.head = fresh()", NEW),
    "replace a parameter": Habit("model.head.bias = nn.Parameter(fresh().bias.detach())", NEW),
    "add an adapter": Habit("model.first = nn.Sequential(model.first, fresh())", NEW),
    "add a frozen layer": Habit("model.body.append(fresh().requires_grad_(False))"),
    "add a layer with no weights": Habit("model.body = nn.Sequential(model.body, nn.Softsign())"),
    "remove a layer": Habit("model.body = nn.Sequential()"),
    "swap two layers": Habit("model.first, model.head = model.head, model.first"),
    "tie": Habit("model.head.weight = model.first.weight"),
    "tie through data": edit("model.head.weight.data = model.first.weight.data", "share their `.data`"),
    "weight norm": edit("parametrizations.weight_norm(model.head)", NEW),
    "torch's pruning": edit("prune.l1_unstructured(model.head, 'weight', 0.5)"),
    "change a buffer": Habit("model.shift = model.shift + 1"),
    "hook a gradient": Habit("model.head.bias.register_hook(lambda grad: 2 * grad)"),
    "hook an accumulated gradient": Habit(
        "model.head.bias.register_post_accumulate_grad_hook(lambda p: p.grad[:2].zero_() is None or None)"
    ),
    "hook a module": Habit("model.head.register_forward_hook(lambda module, args, out: out / 2)"),
    # Its weights
    "reset a layer": edit("model.head.reset_parameters()"),
    "edit under no_grad": edit("with torch.no_grad(): model.head.weight[0] = 0.5"),
    "clamp through data": edit("for p in model.parameters(): p.data.clamp_(-0.2, 0.2)"),
    "assign a row of data": edit("model.head.weight.data[1] = 0"),
    "edit a slice's data": edit("model.head.weight[:3].data.zero_()"),
    "edit a state dict's data": edit("model.state_dict()['head.weight'].data.mul_(0.5)"),
    "transpose data": edit("model.head.weight.data = model.head.weight.data.t()"),
    "draw through data": edit("model.first.weight.data.normal_(0, 0.3)"),
    "edit in inference mode": edit("with torch.inference_mode(): model.head.weight.data.mul_(0.5)"),
    "edit through state_dict": edit("model.state_dict()['head.weight'].mul_(0.5)"),
    "edit after backward": Habit("model.head.weight.data.mul_(0.5)", "", SHARDED, after_backward=True),
    "assign data": edit("model.head.weight.data = fresh().weight.data"),
    "swap data": edit("a, b = model.first.weight, model.head.weight; a.data, b.data = b.data, a.data"),
    "resize through data": edit("model.head.bias.data = fresh().bias.data[:1]", "given the shape"),
    "load a vector": edit(
        "nn.utils.vector_to_parameters(torch.arange(42.).to(device) / 99, model.head.parameters())"
    ),
    "load a state dict": Habit("model.head.load_state_dict(fresh().state_dict())"),
    "round trip to the host": edit("model.to('cpu', torch.float64).to(device, torch.float32)"),
    "change the precision": edit(
        "model.head.double(); model.head.register_forward_pre_hook(lambda m, a: a[0].double())",
        "Convert it back",
    ),
    "convert after backward": Habit("model.head.double()", "Convert it back", SHARDED, after_backward=True),
    "move to its own device": Habit("model.to(device)"),
    "copy": edit("copy.deepcopy(model.head).weight.data.zero_()"),
    "save": edit("torch.save(model.state_dict(), io.BytesIO())"),
    "evaluate": Habit("with torch.no_grad(): model.eval()(torch.ones(3, 6, device=device)); model.train()"),
    # The optimizer
    "set the rate": Habit("optimizer.param_groups[0]['lr'] *= 0.3"),
    "set the decay": Habit("optimizer.param_groups[1]['weight_decay'] = 0.5"),
    "a late scheduler": Habit("torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)"),
    "reset the state": Habit("optimizer.state.clear()"),
    "reload the state": Habit("optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))"),
    "reset one state": Habit("optimizer.state[model.head.weight] = {}", "safe_set_full_optimizer_state"),
    "add a group": Habit("optimizer.add_param_group({'params': fresh().parameters()})", "group 2 was given"),
    "a second optimizer": Habit(
        "torch.optim.SGD(model.head.parameters()).step()", "never see a gradient", after_backward=True
    ),
    # The loop
    "model.zero_grad": Habit("model.zero_grad()"),
    "optimizer.zero_grad": Habit("optimizer.zero_grad()"),
    "grad = None": Habit("for p in model.parameters(): p.grad = None"),
    "optimizer.step": Habit("optimizer.step()", r"Call engine\.step", after_backward=True),
    "clip the norm": Habit(
        "nn.utils.clip_grad_norm_(model.parameters(), 0.01)", "gradient_clipping", after_backward=True
    ),
    "clip a group": Habit(
        "nn.utils.clip_grad_norm_(optimizer.param_groups[1]['params'], 0.01)",
        "gradient_clipping",
        after_backward=True,
    ),
    "clip by a given norm": Habit(
        "nn.utils.clip_grads_with_norm_(model.parameters(), 0.01, torch.tensor(1.0))",
        "gradient_clipping",
        after_backward=True,
    ),
    "clip the values": Habit(
        "nn.utils.clip_grad_value_(model.parameters(), 0.01)", "safe_set_full_grad", after_backward=True
    ),
    "drop one gradient": Habit("model.head.weight.grad = None", "safe_set_full_grad", after_backward=True),
    "clear one layer": Habit("model.head.zero_grad()", "safe_set_full_grad", after_backward=True),
}


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


BODIES = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "attention": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 5, dropout=0.0, activation="gelu"),
    "recurrent": lambda: Recurrent(WIDTH, WIDTH),
    "called twice": lambda: nn.Sequential(layer := nn.Linear(WIDTH, WIDTH), nn.Tanh(), layer),
    "recomputed": lambda: Recomputed(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, WIDTH)),
}


class Model(nn.Module):
    def __init__(self, bodies=("linear",)):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(WIDTH, WIDTH)
        self.body = nn.Sequential(*(BODIES[name]() for name in bodies))
        self.head = nn.Linear(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.full([WIDTH], 1.5), requires_grad=False)
        self.register_buffer("shift", torch.linspace(-1, 1, WIDTH))

    def forward(self, x):
        hidden = self.body(self.first(x * self.gain + self.shift).tanh())
        return (self.head(hidden) - x.flip(1)).square().mean()


def make_optimizer(kind, model):
    """SGD shows a wrong scale, which Adam hides. A large eps keeps Adam from amplifying rounding errors."""
    params = list(model.parameters())
    groups = [{"params": [p for p in params if p.dim() == 1]}, {"params": [p for p in params if p.dim() > 1]}]
    if kind == "SGD":
        return torch.optim.SGD(groups, lr=0.1, momentum=0.9, weight_decay=0.1)
    return torch.optim.AdamW(groups, lr=0.02, eps=1e-2, weight_decay=0.1)


def batch(rank, step, micro):
    return torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(rank + 10 * step + 100 * micro))


def plain_step(model, optimizer, batches, clipping, after_backward):
    optimizer.zero_grad()
    for inputs in batches:
        (model(inputs) / len(batches)).backward()
    after_backward()
    if clipping:
        nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], clipping)
    optimizer.step()
    for param in model.parameters():  # random fills go in memory order, which the engine keeps contiguous
        param.data = param.data.contiguous()
