"""Saving and loading a table by itself: a version of one table, or one table of any version."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TypeVar

from gradpipe.common.saved import Json, reading
from gradpipe.common.signals import held
from gradpipe.engine.locks import set_aside
from gradpipe.engine.snapshots.chunks import Change
from gradpipe.tables.stores.local import LocalStore
from gradpipe.tables.stores.peers import Peers

from .catalog import Catalog, OpenVersion, Version
from .format.manifest import OF_ONE_TABLE
from .loader.reading import Advance, check_chunks_are_there, read_version, saved_parts
from .older.table_folder import CatalogWithTableFolder, delete_table_folder
from .places import Place
from .writer.chains import Wishes, cursor_name
from .writer.writing import Save, SaveRequest

T = TypeVar("T")

_GRACE_SECONDS = 3600.0  # A table keeps only one version, which a reader may have just opened.


def save(
    store: LocalStore, place: Place, incremental: bool, advance: Advance | None = None
) -> None:
    """Save a table, or each rank's shard of it, in place of any table that is there."""
    catalog = Catalog(place, _GRACE_SECONDS)

    def refuse_a_models_folder(versions: list[Version]) -> None:
        for version in versions:
            with contextlib.suppress(ValueError, FileNotFoundError):  # A damaged one is replaced.
                if not catalog.manifest(version).get(OF_ONE_TABLE):
                    raise FileExistsError(
                        "it has the versions of a Checkpoints, which this would replace. Give the "
                        "table a folder of its own"
                    )

    request = SaveRequest(
        subject="a table",
        step=store.local.counters().updates,
        tables={store: ["table"]},
        wishes=Wishes(incremental, followed_saves=0, with_waiting_strings=True, purges=True),
        dense={},
        extras={OF_ONE_TABLE: True},
        keep=1,
        check=refuse_a_models_folder,
        advance=advance,
    )
    with held, set_aside([store.lock]):
        if _write(catalog, store.peers, request).found_damage:
            _write(catalog, store.peers, request)  # This one does not build on the damaged chunk.
        if store.peers is None or store.peers.rank == 0:
            with contextlib.suppress(OSError):  # The next save tries again.
                delete_table_folder(place)


def _write(catalog: Catalog, peers: Peers | None, request: SaveRequest) -> Save:
    saving = Save(catalog, peers, request)
    try:
        saving.finish()
    except BaseException:
        saving.cancel()
        raise
    return saving


class _TableCatalog(CatalogWithTableFolder):
    def cannot_open(self, version: Version, error: Exception) -> ValueError:
        return ValueError(str(error))  # Whoever opens a table may know of no steps.


def catalog_at(place: Place, by_name_or_step: bool = False) -> Catalog:
    """Open a place that may hold one table. Asking ``by_name_or_step`` means a model's versions."""
    catalog = Catalog(place)
    return catalog if by_name_or_step and catalog.versions() else _TableCatalog(place)


def read(
    place: Place,
    name: str | None,
    step: int | None,
    peers: Peers | None,
    use: Callable[[OpenVersion, Json], T],
) -> T:
    """Call ``use`` on a version, and on its table of that name or else its only one."""

    def use_table(opened: OpenVersion) -> T:
        with reading(opened.source):
            table = _table_in(opened.manifest, name)
        return use(opened, table)

    catalog = catalog_at(place, name is not None or step is not None)
    found = read_version(catalog, peers, step, use_table)
    if found is None:
        raise no_version(place)
    return found.result


def no_version(place: Place) -> FileNotFoundError:
    return FileNotFoundError(
        f"Cannot load {place}: it has no saved version. Pass the path that was given to "
        "Table.save() or to Checkpoints."
    )


def _table_in(manifest: Json, name: str | None) -> Json:
    tables = list(manifest["tables"].values())
    matching = [table for table in tables if name is None or name in table["names"]]
    if len(matching) == 1:
        return matching[0]
    names = [table_name for table in tables for table_name in table["names"]]
    if not names:
        raise ValueError("it has no table. A RedisTable's rows stay on its server")
    raise ValueError(f"it has the tables {names}. Name one of them, with table= or --table")


def stage(
    store: LocalStore,
    opened: OpenVersion,
    table: Json,
    with_state: bool,
    advance: Advance | None = None,
) -> Change:
    """Read one of a version's tables, and return the change that puts it in the store."""
    check_chunks_are_there(opened, [table])
    cursor = cursor_name(opened.version.id, table["names"][0])
    return store.local.stage(saved_parts(opened, table, advance), with_state, cursor).apply
