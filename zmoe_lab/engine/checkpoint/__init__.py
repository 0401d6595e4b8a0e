"""Sharded checkpoints. They hold no pickle, are never left half written, and load on any layout of ranks.

    latest                               the tag of the newest checkpoint
    <tag>/manifest.json                  every tensor's shape and writers, every file's checksum
    <tag>/shards-<id>/<rank>.safetensors one rank's chunks, and its other state as JSON

Each save writes a new `shards-<id>` folder and then replaces the manifest. Until that moment, a load
gets the earlier checkpoint.
"""

from zmoe_lab.engine.checkpoint.export import get_fp32_state_dict_from_zero_checkpoint
from zmoe_lab.engine.checkpoint.manifest import CheckpointError
from zmoe_lab.engine.checkpoint.methods import Checkpointing

__all__ = ["CheckpointError", "Checkpointing", "get_fp32_state_dict_from_zero_checkpoint"]
