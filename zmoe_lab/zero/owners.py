"""From a parameter back to the sharded model that manages it."""

from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from torch import Tensor

if TYPE_CHECKING:
    from zmoe_lab.zero.model import ShardedModel

owners: WeakValueDictionary[int, "ShardedModel"] = WeakValueDictionary()  # by the parameter's id


def owner_of(param: Tensor) -> "ShardedModel | None":
    """The sharded model that `param` belongs to, if any."""
    return owners.get(id(param))
