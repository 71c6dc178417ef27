"""The engine: start-up, intake and the step."""

from .core import Engine, StepRecord

__all__ = ["Engine", "StepRecord"]
