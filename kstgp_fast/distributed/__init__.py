"""Unit parallelism and checkpoints, on torch.distributed. docs/scaling.md is the guide.

DistributedDataParallel and fully_shard need nothing from here.
"""

from .checkpoints import latest_step, load_checkpoint, save_checkpoint, saved_config
from .sharding import gather_units, shard_units

__all__ = [
    "gather_units",
    "latest_step",
    "load_checkpoint",
    "save_checkpoint",
    "saved_config",
    "shard_units",
]
