"""TFRA's choices of a table's implementation. There is one."""

from __future__ import annotations

from dataclasses import dataclass


class CuckooHashTableConfig:
    """The ``config`` of a `CuckooHashTableCreator`, which has no settings.

    Example:
        >>> creator = v1.CuckooHashTableCreator(config=v1.CuckooHashTableConfig())
        >>> v1.Variable(dim=4, kv_creator=creator).table
        Table(dim=4, rows=0)
    """


class FileSystemSaver:
    """The ``saver`` of a `CuckooHashTableCreator`.

    Its arguments are ignored, since a table is saved inside the checkpoint.

    Example:
        >>> creator = v1.CuckooHashTableCreator(saver=v1.FileSystemSaver(proc_size=1))
        >>> v1.Variable(dim=4, kv_creator=creator).table
        Table(dim=4, rows=0)
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass


@dataclass
class CuckooHashTableCreator:
    """The default ``kv_creator``: a table in this process's memory.

    Args:
        config: It is ignored.
        saver: It is ignored.

    Example:
        >>> v1.Variable(dim=4, kv_creator=v1.CuckooHashTableCreator()).table
        Table(dim=4, rows=0)
    """

    config: CuckooHashTableConfig | None = None
    saver: FileSystemSaver | None = None
