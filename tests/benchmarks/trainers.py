"""One training step of the same GPT on each engine. Every function here returns a step to call."""

from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import zmoe_lab as zl
from tests import peers
from zmoe_lab.comm import collectives
from zmoe_lab.models import GPT, GPTConfig


@dataclass(frozen=True)
class Workload:
    name: str
    width: int
    sequences: int
    context: int
    bucket: int


STATE_BOUND = Workload("State-bound", width=768, sequences=2, context=16, bucket=5_000_000)
COMPUTE_BOUND = Workload("Compute-bound", width=256, sequences=8, context=128, bucket=500_000)


@dataclass(frozen=True)
class Mode:
    stage: int
    offload: bool = False
    moe: bool = False

    def __str__(self):
        return f"{'MoE, ' * self.moe}stage {self.stage}{' with offload' * self.offload}"


class Routed(nn.Module):
    """Lets either library's MoE layer stand where the dense model has its feed-forward layer."""

    def __init__(self, moe):
        super().__init__()
        self.moe = moe

    def forward(self, x):
        output, self.l_aux, _ = self.moe(x)
        return output


def model_and_loss(work, moe_class=None):
    torch.manual_seed(0)
    model = GPT(GPTConfig(vocab_size=256, context=work.context, width=work.width, layers=4))
    if moe_class:
        for block in model.blocks:
            options = {"k": 2, "capacity_factor": 1.0, "top2_2nd_expert_sampling": False}
            block.mlp = Routed(moe_class(work.width, block.mlp, num_experts=4, ep_size=2, **options))
    data = torch.Generator().manual_seed(dist.get_rank())

    def loss(forward):
        value = forward(torch.randint(256, (work.sequences, work.context + 1), generator=data))
        return value + 0.01 * sum(block.mlp.l_aux for block in model.blocks) if moe_class else value

    return model, loss


def config(work, mode, **zero):
    return {
        "train_micro_batch_size_per_gpu": work.sequences,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "zero_optimization": {
            "stage": mode.stage,
            "reduce_bucket_size": work.bucket,
            "offload_optimizer": {"device": "cpu" if mode.offload else "none"},
            **zero,
        },
    }


def _engine_step(engine, loss):
    def step():
        engine.backward(loss(engine))
        engine.step()

    step.engine = engine
    return step


def ours(work, mode, **zero):
    model, loss = model_and_loss(work, zl.MoE if mode.moe else None)
    settings = config(work, mode, overlap_comm=True, **zero)
    return _engine_step(zl.initialize(model=model, config=settings)[0], loss)


def ours_on_gloos_collectives(work, mode):
    """Without `device/direct.py`, which sends each row straight to the rank that needs it."""
    step = ours(work, mode)

    def through_gloo(op, _, group, out, source):
        collective = getattr(dist, f"{op}_single")
        return collectives.Pending(
            collective(out.view(-1), source.view(-1), group=group.handle, async_op=True)
        )

    return mock.patch.object(collectives, "_on_host", through_gloo)(step)


def deepspeed(work, mode, **zero):
    library = peers.import_deepspeed()
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    model, loss = model_and_loss(work, MoE if mode.moe else None)
    groups = {"params": list(model.parameters()), "name": "all"}
    groups = list(split(groups)) if mode.moe else [groups]
    # With offload it builds its own CPUAdam. Without, torch's fused kernel is its quickest choice here.
    optimizer = None if mode.offload else torch.optim.AdamW(groups, lr=1e-4, fused=True)
    settings = config(work, mode, **zero)
    engine = library.initialize(model=model, optimizer=optimizer, model_parameters=groups, config=settings)[0]
    return _engine_step(engine, loss)


def _torch_step(model, loss):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step():
        loss(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    step.engine, step.optimizer = model, optimizer
    return step


def no_communication(work):
    return _torch_step(*model_and_loss(work))


def no_communication_in_step(work):
    """The floor for any synchronous trainer: it sends nothing, but waits for the slower rank once."""
    alone = no_communication(work)

    def step():
        alone()
        dist.barrier()

    return step


def ddp(work):
    model, loss = model_and_loss(work)
    options = {"bucket_cap_mb": work.bucket * 4 / 2**20, "gradient_as_bucket_view": True}
    return _torch_step(nn.parallel.DistributedDataParallel(model, **options), loss)


def fsdp2(work):
    model, loss = model_and_loss(work)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)  # as stage 3's default reuse distance
    return _torch_step(model, loss)
