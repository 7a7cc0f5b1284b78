"""Watch, pause and trap a PyTorch model. See docs/pytorch.md."""

# First, because under `dbgstream run` importing torch imports this package's modules.
import torch  # noqa: F401

from ._attach import Attachment, attach
from ._replay import replay
from .capture._evidence import load_evidence

__all__ = ["Attachment", "attach", "load_evidence", "replay"]
