"""DeepSpeed's config JSON, read as people write it.

`text` turns a file into a dict, and `verdicts` marks each key as honoured, ignored or unsupported, from the
tables in `keys` and `choices`. `overrides` finds the settings that a schedule replaces. `auto` and `batch`
fill in what is left open, and `resolve` adds the defaults to make the `Settings` that the engine reads.
`config` runs these steps in order.
"""

from zmoe_lab.engine.config.config import Config, read_config
from zmoe_lab.engine.config.errors import ConfigError

__all__ = ["Config", "ConfigError", "read_config"]
