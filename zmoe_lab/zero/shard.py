"""One parameter, as one rank sees it.

Every parameter is flattened, padded with zeros and cut into equal chunks, one per holder:

    whole    | chunk 0 | chunk 1 | chunk 2 | chunk 3 0 0 |    `param` is a view of this
    piece              | chunk 1 |                            the working weights that holder 1 owns
    master             | chunk 1 |                            the same in fp32, which the optimizer updates
    grad               | chunk 1 |                            their gradient, summed over all holders

The stages differ in what a rank keeps beyond its own chunk. At stage 0 there is one chunk, owned by all.
"""

import enum

import torch
from torch import Tensor, nn

from zmoe_lab.comm import Layout, collectives
from zmoe_lab.device import Accelerator
from zmoe_lab.zero import writes
from zmoe_lab.zero.settings import ZeroSettings


class State(enum.Enum):
    WHOLE = enum.auto()  # `whole` has memory and every chunk in it is current
    ARRIVING = enum.auto()  # `whole` has memory that is filled or filling, but `param` is a placeholder
    RELEASED = enum.auto()  # `whole` has no memory; only `piece` exists


class Shard:
    def __init__(
        self, name: str, param: nn.Parameter, value: Tensor, layout: Layout, settings: ZeroSettings,
        accelerator: Accelerator,
    ) -> None:  # fmt: skip
        """Take over `param`, giving it the first holder's `value`."""
        self.name, self.param, self.layout, self.kind = name, param, layout, layout.kind
        self.shape, self.numel, self.dtype = value.shape, value.numel(), value.dtype
        self.group = layout.dp_group("gathers")
        self.holders = self.group.ranks

        self.pieces, self.index = (self.group.size, self.group.index) if settings.stage else (1, 0)
        self.chunk = -(-self.numel // self.pieces)
        self.start = min(self.index * self.chunk, self.numel)
        self.stop = min(self.start + self.chunk, self.numel)

        self._unseen_writes = torch.empty(0, device=accelerator.device)  # kept for its version counter
        self.move_to(torch.zeros(self.pieces, self.chunk, dtype=self.dtype, device=accelerator.device))
        self.unpadded(self.whole).copy_(value)
        collectives.broadcast(self.whole, self.group)
        self.state = State.WHOLE
        replace_data(param, self.unpadded(self.whole))

        # Small parameters stay whole even at stage 3: gathering them costs more than keeping them.
        self.transient = settings.stage == 3 and self.numel > settings.param_persistence_threshold
        self.piece = self.whole[self.index]
        if self.transient:
            self.piece = place(self.piece, self.dtype, settings.offload_param, accelerator)

        self.master: Tensor | None = None  # stays None for a parameter that is not trained
        self.grad: Tensor | None = None  # exists from the first backward pass on
        self.pruned: Tensor | None = None  # beside `weights`: true where they are held at zero
        self.saliency: Tensor | None = None  # beside `weights`: what a pruner has learnt from the gradients

    @property
    def weights(self) -> Tensor:
        """The most exact copy of this rank's chunk."""
        return self.piece if self.master is None else self.master

    @property
    def copies(self) -> int:
        """How many ranks own these same elements."""
        return self.group.size // self.pieces

    @property
    def is_first_copy(self) -> bool:
        """Whether this rank speaks for its elements where each must count once."""
        return self.copies == 1 or self.group.index == 0

    @property
    def is_detached(self) -> bool:
        """Whether `param.data = other` has given the parameter memory that the engine does not update."""
        if self.state is not State.WHOLE or not self.numel:
            return False
        param = self.param
        return (
            param.data_ptr() != self.whole.data_ptr()
            or param.shape != self.shape
            or not param.is_contiguous()
        )

    @property
    def version(self) -> int:
        """Grows with each in-place edit. Autograd counts those anyway, so this reads no tensor."""
        return self.param._version + self._unseen_writes._version

    def move_to(self, whole: Tensor) -> None:
        self.whole = whole
        writes.count_in(whole, self._unseen_writes)

    def unpadded(self, matrix: Tensor) -> Tensor:
        """A [pieces, chunk] matrix seen in the parameter's shape."""
        return matrix.view(-1)[: self.numel].view(self.shape)

    def padded(self, tensor: Tensor) -> Tensor:
        """A tensor of the parameter's shape as a [pieces, chunk] matrix."""
        flat = tensor.reshape(-1)
        if padding := self.pieces * self.chunk - self.numel:
            flat = nn.functional.pad(flat, (0, padding))
        return flat.view(self.pieces, self.chunk)

    def __repr__(self) -> str:
        return f"Shard({self.name!r}, elements {self.start}:{self.stop} of {self.numel}, {self.state.name})"


def place(source: Tensor, dtype: torch.dtype, on_host: bool, accelerator: Accelerator) -> Tensor:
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
