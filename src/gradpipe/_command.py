"""The ``gradpipe`` command."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import zipfile
from collections.abc import Sequence

import numpy as np

from gradpipe._warming import fill_cache
from gradpipe.common.checks import local_path
from gradpipe.common.saved import Json
from gradpipe.engine.options import Options
from gradpipe.ids.keys import NO_IDS
from gradpipe.ids.space import IdSpace
from gradpipe.saving import one_table, report, tfra
from gradpipe.saving.catalog import OpenVersion
from gradpipe.saving.format import chunks
from gradpipe.saving.places import place_of
from gradpipe.saving.progress import progress_bar
from gradpipe.tables.stores.local import LocalStore

_ROWS_AT_ONCE = 65536
_MOST_PADDING = 16  # Times the ids' own size.
_SMALL_BYTES = 64 << 20


def _inspect(path: str) -> None:
    place = place_of(path)
    catalog = one_table.catalog_at(place, by_name_or_step=True)
    if not catalog.versions():
        raise one_table.no_version(place)
    text, damage = report.describe(catalog)
    print(text)
    if damage:
        raise ValueError("\n".join(damage))


def _plain_ids(space: IdSpace, keys: np.ndarray) -> np.ndarray:
    """Return ids that ``numpy.load`` opens without pickle."""
    ids = space.public(keys)
    if ids.dtype != object:
        return ids
    if space.kind == "uuid":
        return ids.astype(str)
    if not all(isinstance(text, str) and not text.endswith("\0") for text in ids):
        raise ValueError(
            "Some ids are not UTF-8 or end in a NUL, which a NumPy string array cannot hold. "
            "Read them with Table.load(path).keys()."
        )
    longest = max(map(len, ids), default=0)
    padded_bytes = 4 * longest * len(ids)
    if padded_bytes > max(_MOST_PADDING * 4 * sum(map(len, ids)), _SMALL_BYTES):
        raise ValueError(
            f"One id has {longest:,} characters, and a NumPy string array would pad all others to "
            f"that, which takes {padded_bytes / 1e6:,.0f} MB. Remove the long ones, or read them "
            "with Table.load(path).keys()."
        )
    return ids.astype(str)


def _load_rows(opened: OpenVersion, table: Json) -> LocalStore:
    store = LocalStore(Options(table["parts"][0]["header"]["dim"]), None)
    size = sum(chunks.total_bytes(part["chunks"]) for part in table["parts"])
    with progress_bar("Reading", size) as progress:
        fill_store = one_table.stage(store, opened, table, False, progress.update)
    fill_store()
    return store


def _export(path: str, out: str, name: str | None, step: int | None) -> None:
    file = local_path(out).resolve()
    store = one_table.read(place_of(path), name, step, None, _load_rows)
    keys = store.keys()
    keys = keys[np.argsort(keys.view(np.uint64) if store.space.kind == "uint64" else keys)]
    ids = _plain_ids(store.space, keys)
    draft = file.with_name(f".{file.name}.{os.getpid()}.tmp")
    try:
        if file.exists():  # The draft is never more open to others than what it replaces.
            draft.touch(0o600)
        with zipfile.ZipFile(draft, "w") as archive:
            with archive.open("ids.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, ids)
            _write_rows(archive, store, keys)
        if file.exists():
            shutil.copymode(file, draft)
        os.replace(draft, file)
    except OSError as error:
        raise OSError(f"Cannot write {file}: {error.strerror}. Choose another path.") from error
    finally:
        draft.unlink(missing_ok=True)
    print(f"Wrote {len(ids):,} ids and rows of dim {store.dim} to {file}")


def _write_rows(archive: zipfile.ZipFile, store: LocalStore, keys: np.ndarray) -> None:
    """Write ``rows.npy`` block by block, so that the rows are never in memory twice."""
    header = {"descr": "<f4", "fortran_order": False, "shape": (len(keys), store.dim)}
    with (
        archive.open("rows.npy", "w", force_zip64=True) as member,
        progress_bar("Writing", len(keys), "row") as progress,
    ):
        np.lib.format.write_array_header_1_0(member, header)
        for start in range(0, len(keys), _ROWS_AT_ONCE):
            found, _ = store.get(keys[start : start + _ROWS_AT_ONCE])
            member.write(found.rows.tobytes())
            progress.update(len(found.rows))


def _import_tfra(
    path: str, out: str, name: str, dim: int, steps: int | None, optimizer: str | None
) -> None:
    place = place_of(out)
    store = LocalStore(Options(dim), None)
    with progress_bar("Reading") as progress:
        tfra.read(store.local, local_path(path), name, steps, optimizer, progress.update)
    with progress_bar("Writing") as progress:
        one_table.save(store, place, False, progress.update)
    _, slots = store.get(NO_IDS)
    state = ", ".join(slot.name for slot in slots) or "none"
    print(f"Wrote {store.count():,} rows of dim {dim} to {place}; optimizer state: {state}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="gradpipe", description="Checkpoints, and the kernel cache."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    inspect = commands.add_parser("inspect", help="describe a checkpoint, and verify it")
    inspect.add_argument("path", help="the folder or URL of a table, or of a Checkpoints")
    inspect.set_defaults(run=_inspect)

    export = commands.add_parser("export", help="write a checkpoint's ids and rows to a .npz file")
    export.add_argument("path", help="as for inspect")
    export.add_argument("out", help="the file to write")
    export.add_argument("--table", dest="name", help="which table of a model, as inspect names it")
    export.add_argument("--step", type=int, help="which version; by default the newest")
    export.set_defaults(run=_export)

    tfra = commands.add_parser("import-tfra", help="turn TFRA's shard files into a checkpoint")
    tfra.add_argument("path", help="the folder with TFRA's shards")
    tfra.add_argument("out", help="the checkpoint folder to write")
    tfra.add_argument("--name", required=True, help="the file names' part before _mht_")
    tfra.add_argument("--dim", required=True, type=int, help="the width of a row")
    tfra.add_argument("--steps", type=int, help="the optimizer's step count, which Adam needs")
    tfra.add_argument(
        "--optimizer",
        choices=("SGD", "Momentum"),
        help="whose momentum it is, for short file names",
    )
    tfra.set_defaults(run=_import_tfra)

    warm = commands.add_parser("warm", help="compile the kernels now, as for a container image")
    warm.add_argument(
        "--dim",
        dest="dims",
        type=int,
        nargs="+",
        metavar="N",
        help="the widths of your tables; by default 8, 16, 32, 64, 128 and a loop for all others",
    )
    warm.add_argument("--catch-up", action="store_true", help="also for tables with catch_up")
    warm.add_argument("--bfloat16", action="store_true", help="also for rows in bfloat16")
    warm.set_defaults(run=fill_cache)

    options = vars(parser.parse_args(arguments))
    run = options.pop("run")
    try:
        run(**options)
    except (ValueError, OSError, MemoryError, ImportError) as error:
        print(f"gradpipe: {error}", file=sys.stderr)
        return 1
    return 0
