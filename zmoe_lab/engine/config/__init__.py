"""DeepSpeed's config JSON, read as people write it.

`text` turns a file into a dict, `sorting` gives each key a verdict from the tables in `keys` and `choices`,
and `resolve` fills in "auto" and the defaults to make the `Settings` that the engine reads.
"""

from zmoe_lab.engine.config.config import Config, read_config
from zmoe_lab.engine.config.errors import ConfigError

__all__ = ["Config", "ConfigError", "read_config"]
