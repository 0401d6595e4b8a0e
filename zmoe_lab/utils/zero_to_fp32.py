"""The export of a checkpoint, where DeepSpeed scripts import it from."""

from zmoe_lab.engine.checkpoint import get_fp32_state_dict_from_zero_checkpoint

__all__ = ["get_fp32_state_dict_from_zero_checkpoint"]
