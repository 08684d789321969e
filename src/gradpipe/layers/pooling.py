"""The combiners in stock operations. `gradpipe.kernels.bags` has them for the kernels."""

from __future__ import annotations

from .ops import Bags, Tensor, TensorOps


def pool(ops: TensorOps, rows: Tensor, bags: Bags, combiner: str) -> Tensor:
    """Combine rows into one for each bag.

    With weights ``w``, ``"sum"`` gives ``sum(w * row)``. ``"mean"`` divides that by ``sum(w)``,
    and ``"sqrtn"`` by ``sqrt(sum(w * w))``. A bag whose divisor is 0 gives zeros.
    """
    weights = None if bags.weights is None else ops.cast(bags.weights, rows)
    sums = ops.sum_bags(rows, bags.with_weights(weights))
    if combiner == "sum":
        return ops.cast(sums, rows)
    if combiner == "sqrtn" and weights is not None:
        weights = weights * weights
    totals = ops.sum_bags(ops.ones_like(rows[:, :1]), bags.with_weights(weights))
    can_divide = ~ops.equal(totals, 0.0)
    safe_totals = ops.where(can_divide, totals, 1.0)  # Or the gradient would be NaN.
    divisors = safe_totals if combiner == "mean" else ops.sqrt(safe_totals)
    factors = ops.cast(can_divide, divisors) / divisors
    return ops.cast(sums * factors, rows)
