"""The debugger's side: a listener, and a client for one in another process."""

from .client import Client
from .listener import Listener
from .pauses import Breakpoints, Pause
from .subscriptions import Subscription

__all__ = ["Breakpoints", "Client", "Listener", "Pause", "Subscription"]
