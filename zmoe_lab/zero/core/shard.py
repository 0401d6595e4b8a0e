"""One parameter, as one rank sees it.

Every parameter is flattened, padded with zeros and cut into equal chunks, one for each rank of its
data-parallel group. On rank 1 of 4:

    unsharded  | chunk 0 | chunk 1 | chunk 2 | chunk 3 0 0 |   the working weights; `param` is a view of this
    sharded              | chunk 1 |                           the part of them that this rank owns
    master               | chunk 1 |                           the same in fp32, which the optimizer updates
    grad                 | chunk 1 |                           its gradient, summed over the group

At stage 0 nothing is cut: there is one chunk, and every rank owns it. In fp32 without offload, `master` is
`sharded` itself, so the optimizer writes straight into the working weights.
"""

import enum

import torch
from torch import Tensor, nn

from zmoe_lab.comm import Layout, collectives
from zmoe_lab.device import Accelerator, writes
from zmoe_lab.zero.settings import ZeroSettings


class State(enum.Enum):
    """Below stage 3, a parameter is always UNSHARDED."""

    UNSHARDED = enum.auto()  # `unsharded` has memory, and every chunk in it is current
    # The weights are arriving, or are being kept for another use. Until a module asks for them, `param` is
    # an empty placeholder.
    IN_FLIGHT = enum.auto()
    SHARDED = enum.auto()  # `unsharded` has no memory, so only `sharded` exists


class Shard:
    """A parameter and this rank's chunk of it. `shape` and `numel` are those of the full parameter."""

    def __init__(
        self, name: str, param: nn.Parameter, value: Tensor, layout: Layout, settings: ZeroSettings,
        accelerator: Accelerator,
    ) -> None:  # fmt: skip
        """Take over `param`. All ranks of its group start from the `value` of the first one."""
        self.name, self.param, self.layout, self.kind = name, param, layout, layout.kind
        self.shape, self.numel, self.dtype = value.shape, value.numel(), value.dtype
        # Two process groups of the same ranks: one gathers weights, and one reduces gradients.
        # `comm/groups.py` says why each needs its own.
        self.group, self.bucket_group = layout.dp_group("gathers"), layout.dp_group("buckets")

        sharding = settings.sharding
        self.num_chunks = self.group.size if sharding.optimizer_state else 1
        self.index = self.group.index % self.num_chunks  # of this rank's chunk
        self.copies = self.group.size // self.num_chunks  # how many ranks own that same chunk
        self.chunk_size = -(-self.numel // self.num_chunks)  # rounded up
        self.start = min(self.index * self.chunk_size, self.numel)
        self.stop = min(self.start + self.chunk_size, self.numel)

        self._write_counter = torch.empty(0, device=accelerator.device)  # see `device/writes.py`
        self.move_to(
            torch.zeros(self.num_chunks, self.chunk_size, dtype=self.dtype, device=accelerator.device)
        )
        self.unpadded(self.unsharded).copy_(value)
        collectives.broadcast(self.unsharded, self.group)
        self.state = State.UNSHARDED
        replace_data(param, self.unpadded(self.unsharded))

        # A persistent parameter stays unsharded. Small ones do at stage 3 too, as a gather would cost more.
        self.persistent = not sharding.parameters or self.numel <= settings.param_persistence_threshold
        self.sharded = self.unsharded[self.index]
        if not self.persistent:
            self.sharded = copy_of(self.sharded, self.dtype, settings.offload_param, accelerator)

        self.master: Tensor | None = None  # stays None for a parameter that is not trained
        self.grad: Tensor | None = None  # exists from the first backward pass on
        # In 16-bit training, the master rounded to that type. It lies on the master's device, so it is
        # either `sharded` itself, or under offload a buffer that is then copied to `sharded`.
        self.rounded: Tensor | None = None
        self.pruned: Tensor | None = None  # for each of `weights`, whether a pruner holds it at zero
        self.saliency: Tensor | None = None  # for each of `weights`, a pruner's score

    def padded(self, tensor: Tensor) -> Tensor:
        """A tensor of the parameter's shape as a matrix with one chunk in each row."""
        flat = tensor.reshape(-1)
        if padding := self.num_chunks * self.chunk_size - self.numel:
            flat = nn.functional.pad(flat, (0, padding))
        return flat.view(self.num_chunks, self.chunk_size)

    def unpadded(self, matrix: Tensor) -> Tensor:
        """The reverse of `padded`, as a view."""
        return matrix.view(-1)[: self.numel].view(self.shape)

    @property
    def weights(self) -> Tensor:
        """The most exact copy of this rank's chunk."""
        return self.sharded if self.master is None else self.master

    # You can skip the rest, which is for editing weights and for noticing the user's edits.

    def write(self, chunk: Tensor) -> None:
        """Set this rank's chunk, as an update would. `ShardedModel.refresh` must follow."""
        self.weights.copy_(chunk)
        self.mask_and_round()

    def mask_and_round(self) -> None:
        if self.pruned is not None:
            self.weights.masked_fill_(self.pruned, 0)
        if self.rounded is not None:
            self.rounded.copy_(self.weights)

    @property
    def is_first_copy(self) -> bool:
        """Where several ranks own the same chunk and it must count once, whether this rank counts it."""
        return self.copies == 1 or self.group.index == 0

    @property
    def is_detached(self) -> bool:
        """Whether `param.data = other` has given the parameter memory that the engine does not update."""
        if self.state is not State.UNSHARDED or not self.numel:
            return False
        moved = self.param.data_ptr() != self.unsharded.data_ptr()
        return moved or self.param.shape != self.shape or not self.param.is_contiguous()

    @property
    def version(self) -> int:
        """Grows with each in-place edit. Autograd counts those anyway, so this reads no tensor."""
        return self.param._version + self._write_counter._version

    def move_to(self, unsharded: Tensor) -> None:
        self.unsharded = unsharded
        writes.watch(unsharded, self._write_counter)

    def __repr__(self) -> str:
        return f"Shard({self.name!r}, elements {self.start}:{self.stop} of {self.numel}, {self.state.name})"


def copy_of(source: Tensor, dtype: torch.dtype, on_host: bool, accelerator: Accelerator) -> Tensor:
    """A copy of a flat tensor with memory of its own, on the device or in pinned host memory."""
    if on_host:
        return accelerator.host_empty(len(source), dtype).copy_(source)
    return source.to(accelerator.device, dtype, copy=True)


def replace_data(param: nn.Parameter, data: Tensor) -> None:
    """Give `param` other contents while the module, the optimizer and the user keep the same object."""
    param.grad = None
    if torch._has_compatible_shallow_copy_type(param, data):
        param.data = data
        return
    replacement = type(param)(data.data, requires_grad=param.requires_grad)  # `.data =` refuses this move
    replacement.__dict__.update(param.__dict__)
    torch.utils.swap_tensors(param, replacement)
