"""Re-exports the sharded embedding bags under the names that pickles from releases 0.1 and 0.2 refer to."""

from qtool.runtime.sharding import ShardedBags
from qtool.runtime.sharding import Table as _Table

__all__ = ["ShardedBags", "_Table"]
