"""The debugger's side: a listener, and a client for one in another process."""

from .client import Client
from .faults import Fault
from .listener import Listener
from .pauses import Breakpoints, Pause
from .subscriptions import Subscription

__all__ = ["Breakpoints", "Client", "Fault", "Listener", "Pause", "Subscription"]
