"""Reading and checking all of a version, and then putting it into a model, whole or not at all."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradpipe.common.saved import Arrays, Json, reading
from gradpipe.engine.locks import Locks
from gradpipe.engine.snapshots.chunks import Change, ChangedIds, StagedTable
from gradpipe.engine.table import LocalTable, Revision
from gradpipe.ids.keys import NO_IDS, split_strings
from gradpipe.saving import names, schema
from gradpipe.saving.catalog import OpenVersion
from gradpipe.saving.format import dense
from gradpipe.saving.format.manifest import MODEL, OPTIMIZER, OTHERS, WINDOW
from gradpipe.saving.older.field_order import order_differences
from gradpipe.saving.subject import Subject, Weights
from gradpipe.saving.writer.chains import cursor_name
from gradpipe.tables.stores.peers import together
from gradpipe.tables.stores.protocol import Store

from .reading import check_chunks_are_there, saved_parts


class Followed(NamedTuple):
    """The version whose rows a table had, and its revision then, to tell that it still has."""

    save_id: str
    revision: Revision


class _Step(NamedTuple):
    apply: Change
    undo: Change | None = None


def local_of(store: Store) -> LocalTable:
    assert store.local is not None
    return store.local


def layer_of_table(name: str, model_schema: schema.Schema) -> str:
    """Take a field's name, which is never a place, off the end of its table's name."""
    return name.removesuffix(model_schema.get(name, {}).get("field", ""))


class Restoring:
    """One version on its way into a model. Nothing changes before `apply`.

    Attributes:
        changes: For each table, what lists its changed ids after `apply`.
    """

    def __init__(self, subject: Subject, opened: OpenVersion) -> None:
        self.subject = subject
        self.opened = opened
        self.changes: dict[Store, Callable[[], ChangedIds]] = {}
        self._peers = subject.peers()
        by_rank = opened.manifest["dense"]
        has_own = self._peers is not None and self._peers.size == len(by_rank)
        self._entries = by_rank[self._peers.rank if self._peers and has_own else 0]
        self._refusable: list[_Step] = []  # Their state can only be checked by loading it.
        self._checked: list[_Step] = []
        saved_tables = opened.manifest["tables"].items()
        # Each layer's table is saved under the first name of all that share it.
        self.saved_as = {name: first for first, table in saved_tables for name in table["names"]}

    # Reading

    def read_section(self, section: str, present: Arrays) -> Arrays | None:
        """Read dense arrays. Returns None if they are just the ``present`` ones."""
        entries = [entry for entry in self._entries if entry["content"] == section]
        return dense.read(self.opened.chunks, entries, present)

    def stage_all(self, partial: bool, followed: Mapping[Store, Followed] | None) -> None:
        """Read a version that must fit. A follower says what it has ``followed`` so far."""
        subject = self.subject
        present = subject.weight_arrays() if followed is not None else {}
        arrays = self.read_section(MODEL, present)
        with reading(self.opened.source):
            weights = subject.weights_in(present if arrays is None else arrays)
            schema.refuse(self._differences(weights, partial))
        if subject.resumes:
            self._stage_optimizer(list(weights))
        if subject.others:
            self._stage_others()
        if arrays is not None:
            self.stage_weights({name: weights[name] for name in subject.shapes()}, present)
        self._stage_tables(followed or {})
        if subject.resumes:
            self._stage_window()

    def _differences(self, weights: Weights, partial: bool) -> list[str]:
        subject = self.subject
        manifest = self.opened.manifest
        model_schema = subject.schema()
        stores = subject.stores()
        if "schema" in manifest:
            found = schema.differences(manifest["schema"], model_schema, partial)
        else:
            found = order_differences(manifest["tables"], model_schema)
        found += names.differences(dict.fromkeys(self.saved_as), dict.fromkeys(stores), partial)
        shapes = {name: subject.shape_of(name, weight) for name, weight in weights.items()}
        found += names.differences(shapes, subject.shapes(), partial)
        if found and all(text.endswith("is missing") for text in found) and not subject.resumes:
            found[0] += " (a server may lack some of what was saved, with restore(partial=True))"
        if partial and not found:
            saved_schema = manifest.get("schema", model_schema)
            saved_layers = [layer_of_table(name, saved_schema) for name in self.saved_as]
            layers = [layer_of_table(name, model_schema) for name in stores]
            unsure = names.unplaceable(saved_layers, layers)
            unsure |= names.unplaceable(shapes, subject.shapes())
            for name in sorted(unsure):
                found.append(f"{name!r} is known only by its place, among fewer layers. Name them")
        return list(dict.fromkeys(found)) or self._table_differences()

    def _table_differences(self) -> list[str]:
        found = []
        resumes = self.subject.resumes
        for store, table_names in self.subject.tables().items():
            saved = self.opened.manifest["tables"][self.saved_as[table_names[0]]]
            if not set(table_names) <= set(saved["names"]):
                found.append(f"{table_names} had tables of their own")
            elif resumes and len(table_names) < len(saved["names"]):
                found.append(f"{saved['names']} shared one table")
            if resumes and saved["options"].get("catch_up", False) != store.options.catch_up:
                found.append(f"{table_names[0]!r} had not catch_up={store.options.catch_up}")
        return found

    def _needed_section(self, section: str) -> Arrays:
        arrays = self.read_section(section, {})
        if arrays is None:
            raise ValueError(
                f"It was saved without {section}=, so training cannot go on where it stopped. To "
                f"start from what it has, restore it with a Checkpoints that has no {section}=."
            )
        return arrays

    def _stage_optimizer(self, weight_names: list[str]) -> None:
        subject = self.subject
        arrays = self._needed_section(OPTIMIZER)
        with reading(self.opened.source):
            load = subject.stage_optimizer(arrays, weight_names)
        undo = None
        if self._peers is not None:  # Another rank may refuse its state.
            undo = subject.stage_optimizer(subject.optimizer_arrays(), weight_names)
        self._refusable.append(_Step(load, undo))

    def _stage_others(self) -> None:
        subject = self.subject
        arrays = self._needed_section(OTHERS)
        with reading(self.opened.source):
            saved = subject.tree.rebuilt(arrays)
            if new := [name for name in subject.others if name not in saved]:
                raise ValueError(f"it lacks the others {new}. Leave them out of others=")
        before = subject.tree.rebuilt(subject.others_arrays())
        load = functools.partial(self._load_others, saved)
        self._refusable.insert(0, _Step(load, functools.partial(self._load_others, before)))

    def _load_others(self, states: Mapping[str, Any]) -> None:
        for name, other in self.subject.others.items():
            try:
                other.set(states[name])
            except Exception as error:
                raise ValueError(
                    f"The saved state of others[{name!r}] does not fit it: {error} Build it as it "
                    "was, or leave it out. Nothing was changed."
                ) from error

    def stage_weights(self, weights: Weights, present: Arrays) -> None:
        """Load these weights, by the model's names. Any ``present`` ones are kept to undo that."""
        subject = self.subject
        with reading(self.opened.source):
            remote = subject.remote_snapshots(weights)
        for store, snapshot in remote.items():
            store.check_snapshot(snapshot, exactly=not self.opened.is_newest)

        def undo() -> None:
            subject.load_weights(subject.weights_in(present))

        load = functools.partial(subject.load_weights, weights)
        self._checked.append(_Step(load, undo if present else None))

    def _stage_tables(self, followed: Mapping[Store, Followed]) -> None:
        opened = self.opened
        resumes = self.subject.resumes
        to_load_whole: dict[Store, str] = {}
        for store, table_names in self.subject.tables().items():
            name = self.saved_as[table_names[0]]
            staged = _changed_rows(store, followed.get(store), opened, name)
            if staged is None:
                to_load_whole[store] = name
            else:
                self.add_table(store, staged)
        saved: Json = opened.manifest["tables"]
        if to_load_whole:
            check_chunks_are_there(opened, [saved[name] for name in to_load_whole.values()])
        for store, name in to_load_whole.items():
            parts = saved_parts(opened, saved[name])
            cursor = cursor_name(opened.version.id, name)
            staged = local_of(store).stage(parts, resumes, cursor, for_follower=not resumes)
            self.add_table(store, staged)

    def add_table(self, store: Store, staged: StagedTable) -> None:
        """Add a table. Those that cannot fail, and so cannot be undone, must come last."""
        self._checked.append(_Step(staged.apply, staged.undo))
        self.changes[store] = staged.changes

    def _stage_window(self) -> None:
        arrays = self.read_section(WINDOW, {}) or {}
        with reading(self.opened.source):
            for name, store in self.subject.stores().items():
                # Release 0.1, which saved no schema, had the lengths under the bare name.
                lengths = f"{name}:lengths" if "schema" in self.opened.manifest else name
                if lengths in arrays:
                    keys = split_strings(arrays[f"{name}:text"], arrays[lengths].astype(np.int64))
                    self._checked.append(_Step(functools.partial(_remember, store, keys)))

    # Applying

    def apply(self) -> None:
        """Make all changes, or take back those that were made. No lookup sees a part of them."""
        begun: list[_Step] = []
        locks = Locks(store.lock for store in self.subject.tables())
        try:
            together(self._peers, functools.partial(_apply_in_turn, self._refusable, begun))
            locks.run(_apply_in_turn, self._checked, begun)
        except BaseException:
            _undo(begun)
            raise
        finally:
            self._refusable.clear()
            self._checked.clear()


def _apply_in_turn(steps: Sequence[_Step], begun: list[_Step]) -> None:
    try:
        for step in steps:
            begun.append(step)
            step.apply()
    except BaseException:
        _undo(begun)
        raise


def _undo(begun: list[_Step]) -> None:
    while begun:
        undo = begun.pop().undo
        if undo is not None:
            undo()


def _changed_rows(
    store: Store, followed: Followed | None, opened: OpenVersion, name: str
) -> StagedTable | None:
    """Read only what a table lacks, if it still has the rows of a version that leads here."""
    table = local_of(store)
    if followed is None or followed.revision != table.revision:
        return None
    if followed.save_id == opened.version.id:
        return StagedTable(_nothing, None, functools.partial(no_changes, store))
    parts = saved_parts(opened, opened.manifest["tables"][name])
    return table.stage_changes(parts, followed.save_id)


def no_changes(store: Store) -> ChangedIds:
    return ChangedIds(store.space.sorted_ids(NO_IDS), store.space.sorted_ids(NO_IDS))


def _remember(store: Store, keys: np.ndarray) -> None:
    store.remember(keys)


def _nothing() -> None:
    pass
