"""What a front end tells `Checkpoints` of a model, its optimizer and the other things to save."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from gradpipe.common.saved import Arrays
from gradpipe.engine.snapshots.chunks import Change
from gradpipe.tables.stores.peers import Peers
from gradpipe.tables.stores.protocol import Store

from .format.manifest import MODEL, OPTIMIZER, OTHERS
from .format.trees import Tree
from .loader.gate import Gate
from .names import Shape, Shapes
from .others import Stateful
from .schema import Schema

Weights = Mapping[str, Any]  # All of a model's state but its local tables, by name.


class Subject(ABC):
    """Tables and weights have the same names in every build of a model.

    Attributes:
        model: What all `Checkpoints` of the same model have in common.
        resumes: Whether there is an optimizer.
    """

    tree: type[Tree] = Tree

    def __init__(self, model: object, resumes: bool, others: Mapping[str, Stateful]) -> None:
        self.model = model
        self.resumes = resumes
        self.others = others

    def tables(self) -> dict[Store, list[str]]:
        """List the names of each table in `stores`. Layers that share one give it several."""
        tables: dict[Store, list[str]] = {}
        for name, store in self.stores().items():
            tables.setdefault(store, []).append(name)
        return {store: sorted(names) for store, names in tables.items()}

    def sections(self) -> dict[str, Arrays]:
        """Copy all that is not in a table."""
        sections = {MODEL: self.weight_arrays()}
        if self.resumes:
            sections[OPTIMIZER] = self.optimizer_arrays()
        if self.others:
            sections[OTHERS] = self.others_arrays()
        return sections

    def others_arrays(self) -> Arrays:
        return self.tree.flattened({name: other.get() for name, other in self.others.items()})

    @abstractmethod
    def stores(self) -> dict[str, Store]:
        """Return by layer the tables whose rows are in this process."""

    @abstractmethod
    def schema(self) -> Schema:
        """Describe all layers of tables, by the names that `stores` would give them."""

    @abstractmethod
    def peers(self) -> Peers | None:
        """Return the ranks that make each call together."""

    @abstractmethod
    def guard_calls(self, gate: Gate) -> None:
        """Make each call of the model hold the gate open, unless it does already."""

    # The weights

    @abstractmethod
    def weight_arrays(self) -> Arrays:
        """Copy the `Weights`."""

    @abstractmethod
    def weights_in(self, arrays: Arrays) -> Weights:
        """Undo `weight_arrays`."""

    @abstractmethod
    def shape_of(self, name: str, weight: Any) -> Shape:
        """Return the shape of one of the saved `Weights`."""

    @abstractmethod
    def shapes(self) -> Shapes:
        """Return the shape that each of the `Weights` must have."""

    @abstractmethod
    def load_weights(self, weights: Weights) -> None:
        """Set these weights, which fit. Any others stay as they are."""

    @abstractmethod
    def remote_snapshots(self, weights: Weights) -> dict[Store, Arrays]:
        """Find what these weights say about each table whose rows are on a server."""

    # The optimizer

    @abstractmethod
    def is_holding(self) -> bool:
        """Say whether the optimizer has a partly filled window."""

    @abstractmethod
    def optimizer_arrays(self) -> Arrays:
        """Copy the optimizer's state, with its kind and the names of what it trains."""

    @abstractmethod
    def stage_optimizer(self, arrays: Arrays, weight_names: Sequence[str]) -> Change:
        """Check what `optimizer_arrays` gave. The change may still refuse, and change nothing.

        ``weight_names`` are in the order of the saved model, for a state that has no names.
        """
