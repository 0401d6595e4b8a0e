"""What separates the ZeRO stages. No other code in `zero/` looks at the stage's number."""

from typing import NamedTuple


class Sharding(NamedTuple):
    """The parts of the model's state of which a rank keeps only its own chunk."""

    # Each rank then updates only its chunk. So gradients are reduce-scattered instead of all-reduced,
    # and the new weights are all-gathered.
    optimizer_state: bool
    # There is then no full gradient to add micro-batches into. So every micro-batch is reduced, instead
    # of only the last one of an accumulation window.
    gradients: bool
    # A module's weights are then gathered each time it runs. `stage3/` does that.
    parameters: bool


STAGES = {
    0: Sharding(optimizer_state=False, gradients=False, parameters=False),
    1: Sharding(optimizer_state=True, gradients=False, parameters=False),
    2: Sharding(optimizer_state=True, gradients=True, parameters=False),
    3: Sharding(optimizer_state=True, gradients=True, parameters=True),
}
