"""What the optimizers of graph mode and those of Keras 2 both need to train tables."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from gradpipe.keras_base.anchor import link_of
from gradpipe.keras_base.training.formulas import MakeFormula
from gradpipe.keras_base.training.owners import StateOwner
from gradpipe.tensorflow.graph import Tensor
from gradpipe.tensorflow.training.pairs import Pair


class KernelRecipe(NamedTuple):
    """How to describe an optimizer to the kernels, once a run has given its settings' values."""

    settings: list[Tensor]
    make_formula: MakeFormula | None  # It takes those values. None means that there is no kernel.


class SplitPairs(NamedTuple):
    tables: list[Pair]
    dense: list[Pair]


def split_off_tables(pairs: Iterable[Pair]) -> SplitPairs:
    """Separate the pairs whose variable stands for a table from those of ordinary variables."""
    split = SplitPairs([], [])
    for grad, variable in pairs:
        if link_of(variable) is None:
            split.dense.append((grad, variable))
        else:
            split.tables.append((grad, variable))
    return split


def introduce_owner(pairs: Iterable[Pair], owner: StateOwner) -> None:
    """Tell each table among the pairs' variables that this optimizer trains it."""
    for _, variable in pairs:
        link = link_of(variable)
        if link is not None:
            link.add_owner(owner)
