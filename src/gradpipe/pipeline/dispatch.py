"""The one choice between a kernel and a framework's optimizer, for each table.

A kernel trains a table that has a rule of its own, or whose optimizer has a `Formula`. Any other
optimizer runs unmodified on the rows and state that `Store.fetch` returns. A front end supplies
only the formula, and a way to step such gathered rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from gradpipe.optim.formulas import Formula

from .backend import Backend, Parameter
from .entries import Entry, Part, TableGradients


class Routes(NamedTuple):
    """Tables' gradients, by what will apply them."""

    by_kernel: list[Part]
    by_optimizer: list[Entry]


def uses_kernel(table: Parameter, optimizer_has_formula: bool) -> bool:
    return optimizer_has_formula or table.table.options.rule is not None


def route(parts: Iterable[Part], optimizer_has_formula: bool, ops: Backend) -> Routes:
    """Sort tables' gradients. A layer call's stay whole if kernels can take all its fields."""
    routes = Routes([], [])
    for part in parts:
        if isinstance(part, TableGradients):
            if optimizer_has_formula or part.group.all_have_rules:
                routes.by_kernel.append(part)
                continue
            entries = part.split(ops)
        else:
            entries = [part]
        for entry in entries:
            if uses_kernel(entry.parameter, optimizer_has_formula):
                routes.by_kernel.append(entry)
            else:
                routes.by_optimizer.append(entry)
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
    table.table.check_formula(formula)
    if uses_kernel(table, formula is not None):
        return
    if refusal := try_on_rows():
        raise TypeError(
            f"{type(optimizer).__name__} cannot train the table {table.name}: {refusal}. "
            "Give the table its own rule, such as rule=gp.rules.Adam(1e-3)."
        )
