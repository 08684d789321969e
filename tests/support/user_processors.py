"""A processor as a user would write it."""

from dataclasses import dataclass

import gradpipe as gp


@gp.register
@dataclass(frozen=True)
class SkipSpikes(gp.GradientProcessor):
    factor: float = 10.0

    def initial_state(self):
        return {"usual": float("inf")}

    def process(self, grads, context):
        ops, usual = context.ops, context.state["usual"]
        norm = ops.sqrt(ops.sum(grads.norms() ** 2))
        spike = norm > self.factor * usual
        context.state["usual"] = ops.where(spike, usual, norm)
        context.skip_if(spike, "spike")
        return grads.with_values(value - ops.mean(value) for value in grads.values)
