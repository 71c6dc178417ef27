"""One node of the autograd graph: the engine computes it, and PyTorch differentiates it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from .bridge import without_autocast


class Operation(torch.autograd.Function):
    """An autograd function whose forward result comes from the engine.

    `compute` gives the engine's result for `inputs`. `meaning` is the same function in PyTorch. It
    runs only in the backward pass, and holds none of the inputs, so that they can be freed.
    """

    @staticmethod
    def forward(
        context: Any,
        compute: Callable[[], torch.Tensor],
        meaning: Callable[..., torch.Tensor],
        *inputs: torch.Tensor,
    ) -> torch.Tensor:
        context.meaning = meaning
        context.save_for_backward(*inputs)
        return compute()

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        pairs = zip(context.saved_tensors, context.needs_input_grad[2:], strict=True)
        inputs = [x.detach().requires_grad_(is_needed) for x, is_needed in pairs]
        with torch.enable_grad(), without_autocast():
            with gradient.device as place:  # the default for the tensors that `meaning` makes
                result = context.meaning(*(x.to(place, torch.float32) for x in inputs))
            if result.requires_grad:  # false if an input only affects a choice
                needed = [x for x in inputs if x.requires_grad]
                found = iter(torch.autograd.grad(result, needed, gradient, allow_unused=True))
                return None, None, *(next(found) if x.requires_grad else None for x in inputs)
        return (None,) * (2 + len(inputs))


class Product(torch.autograd.Function):
    """The autograd function for x @ weight.T, with the weight rounded to the engine's type.

    Gradients ignore the rounding. The backward pass recomputes the sums only if something nonlinear
    follows.
    """

    @staticmethod
    def forward(
        context: Any, x: torch.Tensor, weight: torch.Tensor, kept_as: torch.dtype, is_read: bool
    ) -> torch.Tensor:
        rounded = weight.to(kept_as).float()
        context.save_for_backward(x, rounded)
        return x @ rounded.T if is_read else x.new_zeros(()).expand(len(x), len(weight))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight) = context.saved_tensors, context.needs_input_grad[:2]
        of_x = gradient @ weight if needs_x else None
        return of_x, gradient.T @ x if needs_weight else None, None, None
