"""One update of a model, for every front end: prepare all, and then commit all."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from gradpipe.common.signals import held


class Transaction(NamedTuple):
    """An update of some tables for which all that can fail has been done, and nothing changed.

    Only a ``remote`` one can still fail, when its server does.
    """

    commit: Callable[[], None]
    remote: bool = False


def run_update(
    transactions: Iterable[Transaction], step_weights: Callable[[], None] = lambda: None
) -> None:
    """Prepare every transaction, and then make the changes in the order of their risk.

    ``step_weights`` updates what is not in a table. No signal's handler runs until all is done.
    """
    with held:
        prepared = list(transactions)
        for transaction in prepared:
            if transaction.remote:
                transaction.commit()
        step_weights()
        for transaction in prepared:
            if not transaction.remote:
                transaction.commit()
