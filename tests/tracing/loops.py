"""An ordinary PyTorch loop on a plain model, DDP or FSDP2, with switches for habits and for mistakes."""

import copy
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LinearLR, SequentialLR
from torch.utils.checkpoint import checkpoint

import zmoe_lab as zl

VOCAB, WIDTH = 301, 12


class Block(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 17), nn.Linear(17, WIDTH)
        self.drop = nn.Dropout(0.1 if "dropout" in job else 0.0)
        self.lora = nn.Sequential(nn.Linear(WIDTH, 3, bias=False), nn.Linear(3, 17, bias=False))
        nn.init.zeros_(self.lora[1].weight)
        if "both factors zero" in job:
            nn.init.zeros_(self.lora[0].weight)

    def forward(self, x):
        normed = self.norm(x)
        hidden = (self.up(normed) + self.lora(normed)).tanh()
        self.penalty = hidden.float().square().mean()
        return x + self.drop(self.down(hidden))


class Model(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job = job
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(Block(job) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        if "tied" in job:
            self.head.weight = self.embed.weight
        if "frozen" in job:
            self.embed.requires_grad_(False)
        if "lora" in job:
            for name, param in self.named_parameters():
                param.requires_grad_("lora" in name)
        if "forgotten layer" in job:
            self.extra = nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens, labels):
        x = self.embed(tokens)
        for block in self.blocks:
            reentrant = "reentrant" in self.job
            x = (
                checkpoint(block, x, use_reentrant=reentrant)
                if reentrant or "checkpoint" in self.job
                else block(x)
            )
        x = x.detach() if "detached" in self.job else x
        reduction = "sum" if "by tokens" in self.job else "mean"
        return F.cross_entropy(self.head(x).float().flatten(0, 1), labels.flatten(), reduction=reduction)


def batch(job, number, rank):
    number = 0 if "one batch" in job else number // 2 if "workers repeat" in job else number
    generator = torch.Generator().manual_seed(1000 * number + (0 if "no sampler" in job else rank))
    tokens = torch.randint(20, VOCAB, (3, 8), generator=generator)
    labels = tokens.roll(1, 1)
    if "padding" in job:
        labels[:, 2 + (number + 3 * rank) % 6 :] = -100
    return tokens, labels


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


@dataclass(frozen=True)
class Job:
    framework: str  # "plain", "ddp" or "fsdp"
    switches: tuple = ()
    accumulation: int = 2
    steps: int = 5
    limit: float = 0.2

    def __contains__(self, switch):
        return switch in self.switches

    def build(self):
        torch.manual_seed(0)
        model = Model(self).to(torch.bfloat16 if "pure bf16" in self else torch.float32)
        early = [*(copy.deepcopy(model) if self.framework != "fsdp" else model).parameters()]
        if self.framework == "ddp":
            unused = "forgotten layer" in self or "detached" in self or "find unused" in self
            views = "bucket views" in self
            model = DistributedDataParallel(
                model, bucket_cap_mb=0.002, find_unused_parameters=unused, gradient_as_bucket_view=views
            )
            if "compressed" in self:
                model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif self.framework == "fsdp":
            world = dist.get_world_size()
            shape, names = ((2, world // 2), ("copy", "shard")) if "hsdp" in self else ((world,), ("shard",))
            options = {"mesh": init_device_mesh("cpu", shape, mesh_dim_names=names)}
            if "bf16" in self:
                options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            if "offload" in self:
                options["offload_policy"] = CPUOffloadPolicy(pin_memory=False)
            for module in (*model.blocks, model):
                fully_shard(module, reshard_after_forward="keep gathered" not in self, **options)
        params = early if "optimizer too early" in self else [*model.parameters()]
        groups = [{"params": [one for one in params if one.dim() > 1]}]
        groups.append({"params": [one for one in params if one.dim() == 1], "lr": 0.02, "weight_decay": 0.0})
        if "sgd" in self:
            return model, torch.optim.SGD(groups, lr=0.1, momentum=0.9, nesterov=True, fused="fused" in self)
        return model, torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1, fused="fused" in self)

    def schedule(self, optimizer):
        if "schedule on another optimizer" in self:
            optimizer = torch.optim.AdamW(
                [{"params": one["params"]} for one in optimizer.param_groups], lr=0.01
            )
        if "sequential" in self:
            parts = [LinearLR(optimizer, 0.1, total_iters=2), CosineAnnealingLR(optimizer, 20)]
            return SequentialLR(optimizer, parts, [2])
        if "schedule for epochs" in self:
            return torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=1e-3)
        total = 2 if "schedule too short" in self else 20
        return LambdaLR(optimizer, lambda step: min((step + 0.1) / 2, max(0, 1 - step / total)))

    def __call__(self, traced=True):
        """Returns the weights at the end, and each step's true norm."""
        warnings.simplefilter("ignore")
        model, optimizer = self.build()
        schedule = self.schedule(optimizer)
        if "resume" in self:
            self.train(model, optimizer, schedule, range(100, 106))
            saved = copy.deepcopy([one.state_dict() for one in (optimizer, schedule)])
            optimizer = type(optimizer)(
                [{"params": one["params"]} for one in optimizer.param_groups], lr=0.01
            )
            schedule = self.schedule(optimizer)
            if "optimizer not loaded" not in self and not ("rank 0 loads" in self and dist.get_rank()):
                optimizer.load_state_dict(saved[0])
            if "schedule not loaded" not in self:
                schedule.load_state_dict(saved[1])
                for group, rate in zip(optimizer.param_groups, schedule.get_last_lr(), strict=True):
                    group["lr"] = rate
        given = model.module if "bare model" in self else model
        with zl.trace(given, optimizer=optimizer) if traced else nullcontext():
            norms = self.train(model, optimizer, schedule, range(self.steps))
        return [whole(param).detach() for param in model.parameters()], norms

    def train(self, model, optimizer, schedule, steps):
        scaler = torch.amp.GradScaler(
            "cpu", 2.0**24 if "overflow" in self else 1024.0, enabled="fp16" in self
        )
        norms = []
        for step in steps:
            window = 1 if "short window" in self and step == steps[-1] else self.accumulation
            if "clear first" in self:
                optimizer.zero_grad(set_to_none=False)
            for micro in range(window):
                if "cleared inside" in self:
                    optimizer.zero_grad()
                last = 0 if "first synced" in self else window - 1
                with self.syncing(model, "no_sync" not in self or micro == last):
                    self.backward(model, scaler, step, micro, window)
                if "clip each micro-batch" in self and micro < window - 1:
                    clip_grad_norm_(model.parameters(), 0.01)
                if "schedule per micro-batch" in self and micro < window - 1:
                    schedule.step()
            norms.append(self.update(model, optimizer, scaler, window))
            if "schedule never stepped" not in self and not ("rank 0 schedules" in self and dist.get_rank()):
                schedule.step()
            if "rate overwritten" in self:
                optimizer.param_groups[1]["lr"] = 0.5
            if "state reset" in self and step == 2:
                optimizer.state.clear()
            if "never cleared" not in self and "clear first" not in self:
                optimizer.zero_grad()
            if "evaluation" in self:
                with torch.no_grad():
                    model.eval()(*batch(self, 999, 0))
                model.train()
        return norms

    @contextmanager
    def syncing(self, model, sync):
        sync = sync and "never synced" not in self
        if self.framework == "fsdp":
            model.set_requires_gradient_sync(sync)
        with model.no_sync() if self.framework == "ddp" and not sync else nullcontext():
            yield

    def backward(self, model, scaler, step, micro, window):
        dtype = torch.float16 if "fp16" in self else torch.bfloat16
        rank, world, first = dist.get_rank(), dist.get_world_size(), step * self.accumulation
        with torch.autocast(
            "cpu", dtype, enabled="fp16" in self or ("bf16" in self and self.framework != "fsdp")
        ):
            loss = (model.module if "wrapper bypassed" in self else model)(*batch(self, first + micro, rank))
        penalty = getattr(model, "module", model).blocks[0].penalty
        if "penalty" in self:
            loss = loss + 0.1 * (penalty.item() if "penalty detached" in self else penalty)
        if "by tokens" in self:
            labels = [batch(self, first + n, other)[1] for n in range(window) for other in range(world)]
            loss = loss / sum((one != -100).sum() for one in labels) * (1 if "no world" in self else world)
        elif "only the last averaged" in self:
            loss = loss / window if micro == window - 1 else loss
        elif "not averaged" not in self and "gradients divided" not in self:
            loss = loss / window
        if "averaged twice" in self:
            loss = loss / window
        if "divided by ranks" in self:
            loss = loss / world
        if "penalty not averaged" in self:
            loss = loss + 0.1 * penalty
        if "graph lost" in self:
            loss = torch.tensor(loss.item(), requires_grad=True)
        loss = scaler.scale(loss)
        (loss + penalty if "penalty not scaled" in self else loss).backward()

    def update(self, model, optimizer, scaler, window):
        grads = [param.grad for param in model.parameters() if param.grad is not None]
        for grad in grads:
            if "gradients divided" in self:
                grad /= window
            if "summed by hand" in self or "averaged by hand" in self:
                dist.all_reduce(grad)
                grad /= dist.get_world_size() if "averaged by hand" in self else 1
        if "cleared before the step" in self:
            optimizer.zero_grad()
        norm = sum(whole(grad).double().square().sum() for grad in grads) ** 0.5 / scaler.get_scale()
        if grads and not {"clip before unscale", "never unscaled", "no clip", "no scaler step"} & set(
            self.switches
        ):
            scaler.unscale_(optimizer)
        if "clip by hand" in self or "clip local shards" in self:
            pieces = [grad.to_local() if hasattr(grad, "to_local") else grad for grad in grads]
            used = sum(one.square().sum() for one in pieces) ** 0.5 if "clip local shards" in self else norm
            for piece in pieces:
                piece.data.mul_(min(1.0, self.limit / float(used)))
        elif "clip each group" in self:
            for group in optimizer.param_groups:
                clip_grad_norm_(group["params"], self.limit)
        elif "clip by value" in self:
            nn.utils.clip_grad_value_(model.parameters(), 1.0 if "fp16" in self else 0.001)
        elif "spent generator" in self:
            clip_grad_norm_(iter(()), self.limit)
        elif not {"no clip", "clip after the step", "never unscaled"} & set(self.switches):
            clip_grad_norm_(model.parameters(), self.limit)
        if "never unscaled" in self or "no scaler step" in self:
            optimizer.step()
        elif "never stepped" not in self:
            scaler.step(optimizer)
            scaler.update()
        if "clip after the step" in self:
            clip_grad_norm_(model.parameters(), self.limit)
        return float(norm)


def job(framework, switches="", **settings):
    return Job(framework, tuple(filter(None, switches.split(", "))), **settings)
