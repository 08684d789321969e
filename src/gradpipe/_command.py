"""The ``gradpipe`` command."""

from __future__ import annotations

import argparse
import json
import os
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gradpipe.common.checks import is_remote, local_path
from gradpipe.common.saved import Json, reading
from gradpipe.engine.contents import Contents
from gradpipe.engine.options import Options
from gradpipe.engine.snapshots import snapshot
from gradpipe.ids.space import IdSpace
from gradpipe.saving.catalog import Catalog
from gradpipe.saving.manifest import MANIFEST, chunks_of
from gradpipe.saving.places import Local, Place, place_of
from gradpipe.saving.progress import Progress
from gradpipe.tables.table import Table

from .saving import report
from .saving import table_reading as checkpoint


def _inspect(path: str) -> None:
    if not (catalog := Catalog(place_of(path))).manifests.sizes():
        _inspect_table(_table_folder(path))
        return
    text, damage = report.describe(catalog)
    print(text)
    if damage:
        raise ValueError("\n".join(damage))


def _table_folder(path: str) -> Path:
    if is_remote(path):
        raise FileNotFoundError(
            f"{place_of(path)} has no versions. Pass the path of a Checkpoints."
        )
    return local_path(path)


def _size(parts: list[Json]) -> int:
    return sum(chunk["bytes"] for part in parts for chunk in part["chunks"])


def _inspect_table(path: Path) -> None:
    def verify(manifest: Json) -> Json:
        with Progress("Verifying", _size(manifest["parts"])) as progress:
            for chunk, _ in checkpoint.read_chunks(Local(path), chunks_of(manifest)):
                progress.advance(chunk["bytes"])
        return manifest

    manifest = checkpoint.with_version(path, None, verify)
    parts, chunks = manifest["parts"], chunks_of(manifest)
    with reading(path / MANIFEST):
        header = parts[0]["header"]
        facts = {
            "format version": manifest["version"],
            "rows": f"{sum(part['header']['rows'] for part in parts):,}",
            "dim": header["dim"],
            "ids": header["kind"] or "none yet",
            "optimizer state": ", ".join(slot["name"] for slot in header["slots"]) or "none",
            "updates": f"{header['clock']:,}",
            "seed": header["seed"],
            "shards": len(parts),
            "saves": len({chunk["file"].split("-")[0] for chunk in chunks}),
            "size": f"{sum(chunk['bytes'] for chunk in chunks):,} bytes in {len(chunks)} chunks",
            **{
                key: json.dumps(value) for key, value in manifest["options"].items() if key != "dim"
            },
            "checksums": "all verified",
        }
    for name, value in facts.items():
        print(f"{name:<16} {value}")


def _plain_ids(space: IdSpace, keys: np.ndarray) -> np.ndarray:
    """Ids that ``numpy.load`` opens without pickle."""
    ids = space.public(keys)
    if ids.dtype != object:
        return ids
    if not all(isinstance(text, str) and not text.endswith("\0") for text in ids):
        raise ValueError(
            "Some ids are not UTF-8 or end in a NUL, which a NumPy string array cannot hold. "
            "Read them with Table.load(path).keys()."
        )
    return ids.astype(str)


def _rows(chunks: Place, source: object, parts: list[Json]) -> Contents:
    empty = Contents(Options(parts[0]["header"]["dim"]), None)
    with Progress("Reading", _size(parts)) as progress:
        return checkpoint.load(chunks, source, parts, empty, "", False, progress.advance)


def _chosen_rows(path: str, name: str | None, step: int | None) -> Contents:
    catalog = Catalog(place_of(path))
    versions = catalog.versions() if catalog.manifests.sizes() else []
    if not versions or (version := catalog.find(step, versions)) is None:
        if name is not None or step is not None:
            raise ValueError(
                "--table and --step are for the folder of a Checkpoints. Leave them out."
            )
        folder = _table_folder(path)
        return checkpoint.with_version(
            folder,
            None,
            lambda manifest: _rows(Local(folder), folder / MANIFEST, manifest["parts"]),
        )
    with catalog.opened(version) as manifest:
        tables = manifest["tables"].values()
        found = [table for table in tables if name is None or name in table["names"]]
        if len(found) != 1:
            names = [own for table in tables for own in table["names"]]
            raise ValueError(f"Step {version.step} has the tables {names}. Name one with --table.")
        return _rows(catalog.chunks, catalog.manifests / version.file, found[0]["parts"])


def _export(path: str, out: Path, name: str | None, step: int | None) -> None:
    table = _chosen_rows(path, name, step)
    handles = table.sorted_handles()
    ids = _plain_ids(table.space, table.space.keys(handles))
    draft = out.with_name(f".{out.name}.{os.getpid()}.tmp")
    try:
        with zipfile.ZipFile(draft, "w") as archive, Progress("Writing", len(ids)) as progress:
            with archive.open("ids.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, ids)
            with archive.open("rows.npy", "w", force_zip64=True) as file:
                header = {"descr": "<f4", "fortran_order": False, "shape": (len(ids), table.dim)}
                np.lib.format.write_array_header_1_0(file, header)
                for at in range(0, len(handles), 65536):
                    file.write(
                        snapshot.row_arrays(table, handles[at : at + 65536])["rows"].tobytes()
                    )
                    progress.advance(65536)
        os.replace(draft, out)
    except OSError as error:
        raise OSError(f"Cannot write {out}: {error.strerror}. Choose another path.") from error
    finally:
        draft.unlink(missing_ok=True)
    print(f"Wrote {len(ids):,} ids and rows of dim {table.dim} to {out}")


def _import_tfra(
    path: str, out: Path, name: str, dim: int, steps: int, optimizer: str | None
) -> None:
    with Progress("Reading"):
        table = Table.from_tfra(path, name, dim, steps, optimizer=optimizer)
    with Progress("Writing"):
        table.save(out)
    slots = ", ".join(table.state([])) or "none"
    print(f"Wrote {len(table):,} rows of dim {dim} to {out}; optimizer state: {slots}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gradpipe", description="Work with checkpoints.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    inspect = commands.add_parser("inspect", help="describe a checkpoint, and verify it")
    inspect.add_argument("path", help="a table's folder, or the folder or URL of a Checkpoints")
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
    tfra.add_argument("--steps", default=0, type=int, help="the optimizer's step count")
    tfra.add_argument(
        "--optimizer",
        choices=("SGD", "Momentum"),
        help="whose momentum it is, for short file names",
    )
    tfra.set_defaults(run=_import_tfra)

    options = vars(parser.parse_args(arguments))
    try:
        options |= {"out": local_path(options["out"])} if "out" in options else {}
        options.pop("run")(**options)
    except (ValueError, OSError, MemoryError, ImportError) as error:
        print(f"gradpipe: {error}", file=sys.stderr)
        return 1
    return 0
