"""Which versions a model may push out of their folder: those that it saved or found there."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

from gradpipe.saving.catalog import Version
from gradpipe.saving.loader.gate import Gate

_by_model: dict[int, Shared] = {}  # By id, since a model need not be hashable.


class FamiliarVersions:
    """The versions that one model has saved, or found in a folder when it restored from it."""

    def __init__(self) -> None:
        self._by_place: dict[str, set[Version]] = {}

    def add(self, place: object, versions: Sequence[Version], present: Sequence[Version]) -> None:
        """Note some versions, and forget those that have left a place which has ``present`` now."""
        familiar = self._by_place.setdefault(str(place), set())
        if present:
            familiar.difference_update(
                [version for version in list(familiar) if version < present[0]]
            )
        familiar.update(versions)

    def check(self, present: Sequence[Version]) -> None:
        """Refuse a folder with another run's versions. One folder may go by several paths."""
        familiar = set[Version]().union(*self._by_place.values())
        if steps := [version.step for version in present if version not in familiar]:
            raise FileExistsError(
                f"it has the steps {steps[-5:]}, which this model has neither saved nor restored "
                "from, and new versions would push them out. Call restore() or warm_start() "
                "first, use another folder, or pass overwrite=True to give them up"
            )


class Shared(NamedTuple):
    familiar: FamiliarVersions
    gate: Gate


def shared_by(model: object) -> Shared:
    """Return what all `Checkpoints` of a model have in common."""
    key = id(model)
    if key not in _by_model:
        _by_model[key] = Shared(FamiliarVersions(), Gate())
        weakref.finalize(model, _by_model.pop, key, None)
    return _by_model[key]
