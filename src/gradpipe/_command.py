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

from ._checks import local_path
from ._saved import Json, reading
from .ids.space import IdSpace
from .io import checkpoint
from .io.manifest import MANIFEST, chunks_of
from .stores import snapshot
from .stores.contents import Contents
from .stores.options import Options
from .table import Table


def _inspect(path: Path) -> None:
    def verify(manifest: Json) -> Json:
        for part in manifest["parts"]:
            for _ in checkpoint.read_chunks(path, part):
                pass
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


def _export(path: Path, out: Path) -> None:
    def load(manifest: Json) -> Contents:
        empty = Contents(Options(manifest["parts"][0]["header"]["dim"]), None)
        return checkpoint.load(path, manifest, empty)

    table = checkpoint.with_version(path, None, load)
    handles = table.sorted_handles()
    ids = _plain_ids(table.space, table.space.keys(handles))
    draft = out.with_name(f".{out.name}.{os.getpid()}.tmp")
    try:
        with zipfile.ZipFile(draft, "w") as archive:
            with archive.open("ids.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, ids)
            with archive.open("rows.npy", "w", force_zip64=True) as file:
                header = {"descr": "<f4", "fortran_order": False, "shape": (len(ids), table.dim)}
                np.lib.format.write_array_header_1_0(file, header)
                for at in range(0, len(handles), 65536):
                    file.write(
                        snapshot.row_arrays(table, handles[at : at + 65536])["rows"].tobytes()
                    )
        os.replace(draft, out)
    except OSError as error:
        raise OSError(f"Cannot write {out}: {error.strerror}. Choose another path.") from error
    finally:
        draft.unlink(missing_ok=True)
    print(f"Wrote {len(ids):,} ids and rows of dim {table.dim} to {out}")


def _import_tfra(
    path: Path, out: Path, name: str, dim: int, steps: int, optimizer: str | None
) -> None:
    table = Table.from_tfra(path, name, dim, steps, optimizer=optimizer)
    table.save(out)
    slots = ", ".join(table.state([])) or "none"
    print(f"Wrote {len(table):,} rows of dim {dim} to {out}; optimizer state: {slots}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gradpipe", description="Work with table checkpoints.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    inspect = commands.add_parser("inspect", help="describe a checkpoint, and verify it")
    inspect.add_argument("path", help="the checkpoint's folder")
    inspect.set_defaults(run=_inspect)

    export = commands.add_parser("export", help="write a checkpoint's ids and rows to a .npz file")
    export.add_argument("path", help="the checkpoint's folder")
    export.add_argument("out", help="the file to write")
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
        options |= {name: local_path(options[name]) for name in ("path", "out") if name in options}
        options.pop("run")(**options)
    except (ValueError, OSError, MemoryError) as error:
        print(f"gradpipe: {error}", file=sys.stderr)
        return 1
    return 0
