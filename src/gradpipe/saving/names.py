"""Matching weights and tables by their names, some parts of which are only places.

A name is a path such as ``tower.0.weight`` or ``Dense 2:0``. A part that is a number, or ends in
one after a space, counts the layers of a list or of a class. It stands for the same layer in two
models only if both count as many.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping

Shape = tuple[int, ...] | None  # None fits any.
Shapes = Mapping[str, Shape]

_PART = re.compile(r"[^./:]+")
_NUMBER = re.compile(r"(^| )\d+$")


def field_label(name: object) -> str:
    """Spell a field's name as one part of a path. Most names stay as they are."""
    return str(name).replace(".", "_dot_").replace("/", "_slash_") or "no_name_"


def as_part_of(name: object, paths: Iterable[str]) -> str:
    """Spell a name as a field's if some path has it so, and else as a path of layers."""
    label = field_label(name)
    return label if any(label in path for path in paths) else str(name)


def shapes_fit(saved: Shape, wanted: Shape) -> bool:
    return saved is None or wanted is None or saved == wanted


def differences(saved: Shapes, wanted: Shapes, partial: bool) -> list[str]:
    """List how weights differ. With ``partial``, some that were saved may be left over."""
    found = [f"{name!r} is new" for name in wanted if name not in saved]
    if not partial:
        found += [f"{name!r} is missing" for name in saved if name not in wanted]
    for name, shape in wanted.items():
        if name in saved and not shapes_fit(saved[name], shape):
            found.append(f"{name!r} was saved with shape {saved[name]}, but has {shape}")
    return found


def _counted_parts(name: str) -> Iterator[tuple[str, str]]:
    """Give each part of a name, with the path and the stem that it has in common with its kind."""
    for part in _PART.finditer(name):
        yield name[: part.start()] + _NUMBER.sub("", part[0]), part[0]


def _kinds(names: Iterable[str]) -> dict[str, set[str]]:
    kinds: dict[str, set[str]] = {}
    for name in names:
        for kind, part in _counted_parts(name):
            kinds.setdefault(kind, set()).add(part)
    return kinds


def unplaceable(saved: Collection[str], wanted: Collection[str]) -> set[str]:
    """Find the wanted names that have a place among another number of layers than was saved."""
    saved_kinds = _kinds(saved)
    uneven = set()
    for kind, parts in _kinds(wanted).items():
        if saved_kinds.get(kind, parts) != parts:
            uneven.add(kind)
    return {name for name in wanted if any(kind in uneven for kind, _ in _counted_parts(name))}


def renamed(names: Collection[str], rename: Mapping[str, str]) -> dict[str, str]:
    """Map the names that ``rename`` changes to their new ones. It replaces whole parts."""
    if not rename:
        return {}
    longest_first = sorted(rename, key=len, reverse=True)
    pattern = re.compile(rf"(?<![^./])({'|'.join(map(re.escape, longest_first))})(?![^./:])")
    used = {part for name in names for part in pattern.findall(name)}
    if unknown := [old for old in rename if old not in used]:
        raise ValueError(
            f"rename has {unknown}, which no saved field or layer is called. It maps old names to "
            f"new ones, and the saved names begin with {list(names)[:10]}"
        )
    return {
        name: pattern.sub(lambda match: rename[match[0]], name)
        for name in names
        if pattern.search(name)
    }
