"""The one choice between a kernel and a framework's optimizer, for each table.

A kernel trains a table that has a rule of its own, or whose optimizer has a `Formula`. Any other
optimizer runs unmodified on the rows and state that `Store.fetch` returns. A front end supplies
only the formula, and a way to step such gathered rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from gradpipe.ids.keys import naming
from gradpipe.optim.formulas import Formula

from .backend import Parameter
from .entries import Part


class Routes(NamedTuple):
    """Tables' gradients, by what will apply them."""

    by_kernel: list[Part]
    by_optimizer: list[Part]


def uses_kernel(table: Parameter, optimizer_has_formula: bool) -> bool:
    return optimizer_has_formula or table.table.options.rule is not None


def route(parts: Iterable[Part], optimizer_has_formula: bool) -> Routes:
    """Sort tables' gradients. Neighbouring fields that go the same way stay together."""
    routes = Routes([], [])
    for part in parts:
        if optimizer_has_formula:
            routes.by_kernel.append(part)
            continue
        have_rules = [uses_kernel(parameter, False) for parameter in part.parameters]
        for has_rule, run in part.runs(have_rules):
            (routes.by_kernel if has_rule else routes.by_optimizer).append(run)
    return routes


def check_trainable(
    table: Parameter,
    optimizer: object,
    formula: Formula | None,
    try_on_rows: Callable[[], str | None],
) -> None:
    """Refuse an optimizer that can train the table by neither route.

    ``try_on_rows`` says why the optimizer cannot step gathered rows, if it cannot.
    """
    with naming(table.name):
        table.table.check_formula(formula)
    if uses_kernel(table, formula is not None):
        return
    if refusal := try_on_rows():
        raise TypeError(
            f"{type(optimizer).__name__} cannot train the table {table.name}: {refusal}. "
            "Give the table its own rule, such as rule=gp.rules.Adam(1e-3)."
        )
