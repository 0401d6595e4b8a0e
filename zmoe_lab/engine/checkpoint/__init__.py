"""Sharded checkpoints that hold no pickle, are whole or absent, and load on any layout.

    latest                               the tag of the newest checkpoint
    <tag>/manifest.json                  every tensor's shape and writers, every file's checksum
    <tag>/shards-<id>/<rank>.safetensors one rank's chunks, and its other state as JSON

Each save writes a new `shards-<id>` folder and then replaces the manifest, which is the moment it counts.
"""

from zmoe_lab.engine.checkpoint.export import get_fp32_state_dict_from_zero_checkpoint
from zmoe_lab.engine.checkpoint.manifest import CheckpointError
from zmoe_lab.engine.checkpoint.methods import Checkpointing

__all__ = ["CheckpointError", "Checkpointing", "get_fp32_state_dict_from_zero_checkpoint"]
