"""ZeRO, experts, clipping and offload in one file, on plain `torch.distributed`. Read this first.

    python -m zmoe_lab.first_reading --ranks 4 --stage 3 --ep 2 --offload

Each rank is a process with its own data, and together they minimise the mean loss of all micro-batches.
Plain data parallelism (stage 0) keeps everything on every rank. ZeRO leaves a rank only its own chunk of
the optimizer's state (stage 1), of the gradients too (stage 2), and of the weights too (stage 3).
Offload moves the optimizer from the GPU to the host. With fewer GPUs than ranks, all of it runs on the CPU,
so offload shows no effect. `--ep` is the expert-parallel size: how many ranks split the experts between them.
Comments (1) to (4) follow a gradient as it is divided, summed, clipped and applied.
"""

import os
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

VOCABULARY, WIDTH, EXPERTS, TOKENS = 50, 64, 4, 32
STEPS, ACCUMULATION_STEPS = 10, 3  # a step adds up the gradients of several micro-batches, then updates
LEARNING_RATE, WEIGHT_DECAY, MAX_NORM = 0.01, 0.1, 1.0


class AllToAll(torch.autograd.Function):
    """Sends `send[r]` rows to rank r, and gets `receive[r]` from it. Gradients travel the opposite way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, send: list[int], receive: list[int], group: ProcessGroup) -> Tensor:
        ctx.way_back = receive, send, group
        arrived = rows.new_empty(sum(receive), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), receive, send, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return AllToAll.apply(grad, *ctx.way_back), None, None, None


class MoE(nn.Module):
    """A mixture of experts. Each rank of the expert-parallel group keeps a few, and tokens travel to them."""

    def __init__(self, ep_group: ProcessGroup) -> None:
        super().__init__()
        self.ep_group = ep_group
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS, bias=False), nn.ModuleDict()
        for index in range(EXPERTS):  # every rank builds them all, so that all draw the same random numbers
            expert = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH))
            if index * ep_group.size() // EXPERTS == ep_group.rank():
                self.experts[str(index)] = expert

    def forward(self, x: Tensor) -> Tensor:
        score, choice = self.router(x).softmax(dim=1).max(dim=1)  # one expert for each token

        # Dispatch: sort the tokens by expert, tell each rank how many are coming, and send them.
        order = choice.argsort()
        outgoing = (choice // len(self.experts)).bincount(minlength=self.ep_group.size())
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self.ep_group)
        send, receive = outgoing.tolist(), incoming.tolist()
        tokens = AllToAll.apply(x[order], send, receive, self.ep_group)
        chosen = AllToAll.apply(choice[order], send, receive, self.ep_group)

        # Each expert runs even if it got no token, because all ranks must reach the same collectives.
        results = torch.zeros_like(tokens)
        for index, expert in self.experts.items():
            results[chosen == int(index)] = expert(tokens[chosen == int(index)])

        # Combine: send the results home and undo the sort. The router learns through `score`.
        results = AllToAll.apply(results, receive, send, self.ep_group)[order.argsort()]
        return x + score[:, None] * results


class Shard:
    """One parameter, padded with zeros and cut into one chunk for each rank of its data-parallel group.

    unsharded  | chunk 0 | chunk 1 | chunk 2 | chunk 3 0 0 |   the parameter is a view of this
    sharded              | chunk 1 |                           the weights that rank 1 owns
    master               | chunk 1 |                           the optimizer's copy, on the host if offloaded
    grad                 | chunk 1 |                           their summed gradient, beside the master
    """

    def __init__(self, module: nn.Module, param: Any, dp_group: ProcessGroup, args: Namespace) -> None:
        self.param, self.dp_group, self.stage = param, dp_group, args.stage
        self.chunks, index = (dp_group.size(), dp_group.rank()) if self.stage >= 1 else (1, 0)
        self.copies = dp_group.size() // self.chunks  # ranks that own the same chunk: all of them at stage 0
        self.unsharded = self.padded(param.detach())
        param.data = self.unsharded[: param.numel()].view_as(param)
        self.sharded = self.unsharded.chunk(self.chunks)[index]
        self.master = self.sharded.to("cpu" if args.offload else param.device, copy=True)
        self.grad = torch.zeros(())  # a single zero, until a gradient is added to it

        if self.stage >= 2:  # each gradient is reduced and freed during backward, as soon as it is ready
            param.register_post_accumulate_grad_hook(lambda _: self.reduce_grad())
        if self.stage == 3:  # the unsharded weights exist only while their module runs, forward or backward
            self.sharded = self.sharded.clone()  # no longer a view, so that it outlives `reshard`
            self.reshard()
            module.register_forward_pre_hook(lambda *_: self.unshard())
            module.register_forward_hook(self.after_forward)
            param.register_post_accumulate_grad_hook(lambda _: self.reshard())  # backward is done with it

    def after_forward(self, module: nn.Module, inputs: Any, output: Tensor) -> None:
        self.reshard()
        output.register_hook(lambda _: self.unshard())  # fires just before this module's backward

    def padded(self, tensor: Tensor) -> Tensor:
        return nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % self.chunks))  # to equal chunks

    def unshard(self) -> None:
        self.unsharded.untyped_storage().resize_(self.unsharded.nbytes)
        dist.all_gather_single(self.unsharded, self.sharded, group=self.dp_group)  # = all_gather_into_tensor

    def reshard(self) -> None:
        # Autograd holds on to the weights for backward, so `del` would free nothing. Shrinking them does.
        self.unsharded.untyped_storage().resize_(0)

    def reduce_grad(self) -> None:
        # (1) Divide by the number of micro-batches on all ranks, for an expert too. With 4 ranks and ep 2, an
        # expert on rank 0 got tokens from ranks 0 and 1, and its copy on rank 2 from 2 and 3: all 4 in sum.
        grad = self.padded(self.param.grad) / (dist.get_world_size() * ACCUMULATION_STEPS)
        self.param.grad = None

        # (2) Sum over the ranks that hold this parameter. From stage 1 on, each gets only its own chunk.
        if self.stage == 0:
            dist.all_reduce(grad, group=self.dp_group)
        else:
            chunk = torch.empty_like(self.sharded)
            dist.reduce_scatter_single(chunk, grad, group=self.dp_group)  # = reduce_scatter_tensor
            grad = chunk
        self.grad = self.grad + grad.to(self.master.device)  # stages 2 and 3 sum the micro-batches here


def global_norm(shards: list[Shard]) -> float:
    # All ranks add up the squares of their own chunks, dense or expert. Each element must count once.
    squares = [shard.grad.square().sum() / shard.copies for shard in shards]
    total = torch.stack(squares).sum().to(shards[0].sharded.device)  # NCCL takes no tensor from the host
    dist.all_reduce(total)
    return total.sqrt().item()


def step(shards: list[Shard], optimizer: torch.optim.Optimizer, stage: int) -> None:
    if stage < 2:  # autograd has summed over the micro-batches in `param.grad`, and nothing was sent yet
        for shard in shards:
            shard.reduce_grad()

    # (3) Clip. All ranks use the same factor, so the gradient gets shorter and keeps its direction.
    factor = min(1.0, MAX_NORM / (global_norm(shards) + 1e-6))
    for shard in shards:
        shard.master.grad = shard.grad.mul_(factor)

    # (4) Apply. Each rank updates its own chunks. Adam's state lives wherever the masters do.
    optimizer.step()
    for shard in shards:
        shard.master.grad, shard.grad = None, torch.zeros(())
        shard.sharded.copy_(shard.master)  # with offload, a copy back to the device
        if stage in (1, 2):  # stage 0 has updated everything, and stage 3 gathers when a module next runs
            shard.unshard()


def print_memory(shards: list[Shard], optimizer: torch.optim.Optimizer) -> None:
    weights = [tensor for shard in shards for tensor in (shard.unsharded, shard.sharded)]
    grads = [shard.grad if shard.param.grad is None else shard.param.grad for shard in shards]
    state = [tensor for master, adam in optimizer.state.items() for tensor in (master, *adam.values())]
    for name, tensors in {"weights": weights, "gradients": grads, "optimizer": state}.items():
        storages = {tensor.untyped_storage() for tensor in tensors}  # a view has no memory of its own
        print(f"    {name:9} {sum(storage.nbytes() for storage in storages):9,} bytes on {tensors[0].device}")


def micro_batch() -> Tensor:
    """The model learns to count: it predicts each of these tokens from the one before."""
    return (torch.randint(VOCABULARY, ()) + torch.arange(TOKENS + 1)) % VOCABULARY


def train(args: Namespace, device: torch.device) -> None:
    # With 4 ranks and --ep 2, ranks 0 and 1 split the experts and trade tokens, and so do ranks 2 and 3.
    # So 0 and 2 hold the same experts, as do 1 and 3. All four hold the other (dense) parameters.
    rank, grid = dist.get_rank(), torch.arange(dist.get_world_size()).view(-1, args.ep)
    ep_group, _ = dist.new_subgroups_by_enumeration(grid.tolist())
    expert_dp_group, _ = dist.new_subgroups_by_enumeration(grid.T.tolist())
    dense_dp_group, _ = dist.new_subgroups_by_enumeration([grid.flatten().tolist()])

    torch.manual_seed(0)  # all ranks start from the same weights
    layers = nn.Embedding(VOCABULARY, WIDTH), MoE(ep_group), MoE(ep_group), nn.Linear(WIDTH, VOCABULARY)
    model = nn.Sequential(*layers).to(device)
    shards = [
        Shard(module, param, expert_dp_group if "experts" in name else dense_dp_group, args)
        for name, module in model.named_modules()
        for param in module.parameters(recurse=False)
    ]
    optimizer = torch.optim.AdamW([s.master for s in shards], LEARNING_RATE, weight_decay=WEIGHT_DECAY)

    torch.manual_seed(1 + rank)  # each rank draws its own data
    for number in range(1, STEPS + 1):
        for _ in range(ACCUMULATION_STEPS):
            tokens = micro_batch().to(device)
            loss = nn.functional.cross_entropy(model(tokens[:-1]), tokens[1:])
            loss.backward()
        if rank == 0:
            print(f"step {number:2}: loss {loss.item():.3f}")
        if rank == 0 and number == STEPS:
            print_memory(shards, optimizer)
        step(shards, optimizer, args.stage)


def run_rank(rank: int, args: Namespace, folder: str) -> None:
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.device_count() >= args.ranks:
        device, backend = torch.device("cuda", rank), "nccl"
        torch.cuda.set_device(device)
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=args.ranks)
    train(args, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = ArgumentParser()
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--stage", type=int, default=0, choices=range(4))
    parser.add_argument("--ep", type=int, default=1, choices=(1, 2, 4), help="ranks that split the experts")
    parser.add_argument("--offload", action="store_true", help="keep the optimizer on the host")
    # The ranks find each other through a file, and listen on this machine's loopback interface only.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (args, folder), args.ranks)
