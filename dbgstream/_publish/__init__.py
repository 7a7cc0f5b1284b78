"""The job's side: gates, queues, and a sender for each URL."""

from .adapter import Adapter as Adapter
from .blocking import SyncPublisher, connect_sync
from .hold import Hold as Hold
from .outbox import Counters
from .publisher import Publisher
from .requests import Request

__all__ = ["Counters", "Publisher", "Request", "SyncPublisher", "connect_sync"]
