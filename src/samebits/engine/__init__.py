"""The engine: start-up, intake and the step."""

from .core import Engine
from .records import StepRecord

__all__ = ["Engine", "StepRecord"]
