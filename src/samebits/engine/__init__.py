"""The engine, which steps requests. Stored pickles name `Engine` and `StepRecord` here."""

from .core import Engine
from .records import StepRecord

__all__ = ["Engine", "StepRecord"]
