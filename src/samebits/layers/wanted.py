"""Drops the rows that nobody reads from a model's last layer, without any code in the family."""

from ..backends.ops import (
    BY_TOKEN,
    Attention,
    Constant,
    Convolution,
    Ids,
    Matrix,
    Mixture,
    Norm,
    Ops,
    Pointwise,
    Recurrence,
    Tensor,
)


class WantedRows:
    """An `Ops` that keeps only the wanted rows once the cache or state is written.

    Tensors that join later are narrowed to match.
    """

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._narrowed: list[Tensor] = []
        self._convolved = False

    def embed(self, table: Matrix, scale: float = 1.0, ids: Ids = BY_TOKEN) -> Tensor:
        return self._ops.embed(table, scale, ids)

    def linear(self, x: Tensor, weight: Matrix, residual: Tensor | None = None) -> Tensor:
        x, residual = self._alike(self.take(x) if self._convolved else x, residual)
        return self._made_from(x, self._ops.linear(x, weight, residual))

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        x, residual = self._alike(x, residual)
        return self._made_from(x, self._ops.norm(x, norm, residual))

    def pointwise(
        self, kind: Pointwise, x: Tensor, y: Tensor | None = None, constant: Constant = 1.0
    ) -> Tensor:
        x, y = self._alike(x, y)
        return self._made_from(x, self._ops.pointwise(kind, x, y, constant))

    def experts(
        self, x: Tensor, logits: Tensor, mixture: Mixture, residual: Tensor | None = None
    ) -> Tensor:
        x, logits, residual = self._alike(x, logits, residual)
        return self._made_from(x, self._ops.experts(x, logits, mixture, residual))

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return self._made_from(x, self._ops.columns(x, start, stop))

    def attend(self, q: Tensor, k: Tensor | None, v: Tensor | None, layer: Attention) -> Tensor:
        return self.take(self._ops.attend(q, k, v, layer))

    def convolve(self, x: Tensor, layer: Convolution) -> Tensor:
        """Convolve all rows.

        A scan may follow and need them all, so narrowing waits for the next operation.
        """
        self._convolved = True
        return self._ops.convolve(x, layer)

    def scan(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        steps: Tensor,
        beta: Tensor | None,
        layer: Recurrence,
    ) -> Tensor:
        return self.take(self._ops.scan(q, k, v, steps, beta, layer))

    def take(self, x: Tensor) -> Tensor:
        if self._is_narrowed(x):
            return x
        self._narrowed.append(self._ops.take(x))
        return self._narrowed[-1]

    def _alike(self, *tensors: Tensor | None) -> list[Tensor]:
        if any(map(self._is_narrowed, tensors)):
            return [None if x is None else self.take(x) for x in tensors]
        return list(tensors)

    def _made_from(self, x: Tensor, result: Tensor) -> Tensor:
        if self._is_narrowed(x):
            self._narrowed.append(result)
        return result

    def _is_narrowed(self, x: Tensor) -> bool:
        return any(x is other for other in self._narrowed)
