"""Taking what fits from a version of a model that has since changed."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

from gradpipe.common.saved import reading
from gradpipe.saving import names
from gradpipe.saving.format.manifest import MODEL

from .reading import check_chunks_are_there, saved_parts
from .restoring import Restoring, layer_of_table, local_of

_MOST_SHOWN = 12


@dataclasses.dataclass(frozen=True)
class WarmStart:
    """What ``Checkpoints.warm_start`` has done. Each list names tables, and then dense weights.

    Attributes:
        step: That of the version.
        loaded: What the model has taken, by its present names.
        fresh: What the model has kept as it was, since nothing saved fits it.
        unused: What was saved and not taken, by its saved names.

    Example:
        >>> gt.Checkpoints("run", gt.DynamicFeatures({"user": 4, "city": 4})).save(1)
        >>> gt.Checkpoints("run", gt.DynamicFeatures({"user": 8, "item": 4})).warm_start()
        WarmStart(step=1, loaded=['user'], fresh=['item'], unused=['city'])
    """

    step: int
    loaded: list[str]
    fresh: list[str]
    unused: list[str]

    def __str__(self) -> str:
        lines = [f"Warm start from step {self.step}"]
        for title in ("loaded", "fresh", "unused"):
            listed = getattr(self, title)
            shown = ", ".join(map(repr, listed[:_MOST_SHOWN])) or "nothing"
            more = f" and {len(listed) - _MOST_SHOWN} more" if len(listed) > _MOST_SHOWN else ""
            lines.append(f"  {title}: {shown}{more}")
        return "\n".join(lines)


def stage(restoring: Restoring, rename: Mapping[str, str]) -> WarmStart:
    """Read all that fits, and report on it."""
    subject = restoring.subject
    arrays = restoring.read_section(MODEL, {}) or {}
    with reading(restoring.opened.source):
        saved = subject.weights_in(arrays)
        saved_names = [*restoring.saved_as, *saved]
        rename = {
            names.as_part_of(old, saved_names): names.as_part_of(new, subject.stores())
            for old, new in rename.items()
        }
        new_names = names.renamed(saved_names, rename)
    shapes = subject.shapes()
    dense = {}
    for name, source in _sources(saved, shapes, new_names, {}).items():
        if names.shapes_fit(subject.shape_of(source, saved[source]), shapes[name]):
            dense[name] = source
    restoring.stage_weights({name: saved[source] for name, source in dense.items()}, {})
    tables = _stage_tables(restoring, new_names)

    loaded = tables | dense
    used = {restoring.saved_as[source] for source in tables.values()}
    used_weights = set(dense.values())
    unused = [name for name, first in restoring.saved_as.items() if first not in used]
    unused += [name for name in saved if name not in used_weights]
    wanted = [*subject.stores(), *shapes]
    return WarmStart(
        step=restoring.opened.version.step,
        loaded=[name for name in wanted if name in loaded],
        fresh=[name for name in wanted if name not in loaded],
        unused=unused,
    )


def _sources(
    saved: Collection[str],
    wanted: Collection[str],
    new_names: Mapping[str, str],
    layers: Mapping[str, str],
) -> dict[str, str]:
    """Map the wanted names to the saved ones. ``layers`` has those of fields without the field."""
    unsure = names.unplaceable(
        [layers.get(name, name) for name in saved if name not in new_names],
        [layers.get(name, name) for name in set(wanted) - set(new_names.values())],
    )
    sources = {}
    for name in saved:
        if name not in new_names and layers.get(name, name) not in unsure:
            sources[name] = name
    sources |= {new_names[name]: name for name in saved if name in new_names}
    return {name: sources[name] for name in wanted if name in sources}


def _stage_tables(restoring: Restoring, new_names: Mapping[str, str]) -> dict[str, str]:
    """Read each table that is at most as wide as the model's, and return the saved names."""
    subject = restoring.subject
    opened = restoring.opened
    both_schemas = opened.manifest.get("schema", {}) | subject.schema()
    layers = {name: layer_of_table(name, both_schemas) for name in both_schemas}
    sources = _sources(restoring.saved_as, subject.stores(), new_names, layers)
    chosen = {}
    loaded: dict[str, str] = {}
    for store, table_names in subject.tables().items():
        for source in [sources[name] for name in table_names if name in sources]:
            table = opened.manifest["tables"][restoring.saved_as[source]]
            if store not in chosen and table["parts"][0]["header"]["dim"] <= store.dim:
                chosen[store] = table
                loaded |= dict.fromkeys(table_names, source)
    check_chunks_are_there(opened, list(chosen.values()))
    for store, table in chosen.items():
        staged = local_of(store).stage(saved_parts(opened, table), with_state=True, widen=True)
        restoring.add_table(store, staged)
    return loaded
