"""Pickles of 0.1 and 0.2 look for sharded bags here."""

from qtool.runtime.sharding import ShardedBags
from qtool.runtime.sharding import Table as _Table

__all__ = ["ShardedBags", "_Table"]
