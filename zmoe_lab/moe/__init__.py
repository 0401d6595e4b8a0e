"""Mixture of experts: a router chooses, a dispatcher moves the tokens, and the experts compute."""

from zmoe_lab.moe import gate, router
from zmoe_lab.moe.layer import MoE
from zmoe_lab.moe.utils import split_params_into_different_moe_groups_for_optimizer

__all__ = ["MoE", "split_params_into_different_moe_groups_for_optimizer"]

vars(gate)["Router"] = router.Router  # stored pickles of a model look for it there; see `moved.py`
