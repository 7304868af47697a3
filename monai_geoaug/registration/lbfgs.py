"""L-BFGS for a batch of independent problems, on a fixed budget of evaluations.

Torch's own handles one problem at a time, and spends several of a level's few evaluations finding its first step.
"""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

_HISTORY = 12


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.vecdot(left, right)[:, None]


def _direction(gradient: Tensor, history: deque[tuple[Tensor, Tensor, Tensor]], scale: Tensor) -> Tensor:
    direction, shares = -gradient, []
    for step, change, rho in reversed(history):
        shares.append(rho * _dot(step, direction))
        direction.addcmul_(shares[-1], change, value=-1)
    direction *= scale
    for (step, change, rho), share in zip(history, reversed(shares), strict=True):
        direction.addcmul_(share - rho * _dot(change, direction), step)
    return direction


def minimise(
    objective: Callable[[Tensor], Tensor], start: Tensor, *, evaluations: int, reach: float, tolerance: float = 1e-4
) -> Tensor:
    """Lower each of the (batch,) values of ``objective`` from the (batch, ...) ``start``.

    The first step has length ``reach``, and none is more than four times that. It stops early when three steps
    together gained no problem more than ``tolerance``.
    """

    def evaluate(point: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            values = objective(point.view(start.shape))
            return values.detach()[:, None], torch.autograd.grad(values.sum(), point)[0]

    point = start.flatten(1)
    value, gradient = evaluate(point)
    scale = reach / _dot(gradient, gradient).sqrt().clamp(min=1e-12)
    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=_HISTORY)
    caution, values = torch.ones_like(value), [value]
    for _ in range(evaluations - 1):
        step = _direction(gradient, history, scale)
        step *= caution * (4 * reach * _dot(step, step).rsqrt()).clamp(max=1)
        new_value, new_gradient = evaluate(point + step)
        change = (new_gradient - gradient).nan_to_num_(0, 0, 0)
        # A step that failed still measured the curvature along it.
        curvature, better = _dot(step, change), new_value < value
        convex = curvature > 1e-12
        history.append((step, change, torch.where(convex, 1 / curvature, 0)))
        scale = torch.where(convex, curvature / _dot(change, change), scale * 2)
        caution = torch.where(better, (caution * 2).clamp(max=1), caution / 2)
        point, value = torch.where(better, point + step, point), torch.where(better, new_value, value)
        gradient = torch.where(better, new_gradient, gradient)
        values.append(value)
        if len(values) > 4 and ((values[-4] - value < tolerance) & (better | (caution < 0.05))).all():
            break
    return point.view(start.shape)
