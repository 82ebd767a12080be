"""A job's ranks as one of them sees them, and how a process joins and leaves them."""

from lightning_lockstep.comm.world.lifetime import close_world, current_world, latest_world, open_world
from lightning_lockstep.comm.world.state import World

__all__ = ["World", "close_world", "current_world", "latest_world", "open_world"]
