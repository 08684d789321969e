"""Matching an optimizer's saved state to its parameters, which PyTorch does only by their order.

A *layout* has an optimizer's ``kind``, and for each of its ``groups`` the parameters' names.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torch import optim

from gradpipe.common.saved import Json

T = TypeVar("T")
State = dict[str, Any]

# Settings that tell stock optimizers apart, and that no scheduler and no release has added.
_TELLING = {"betas", "momentum", "alpha", "rho", "lr_decay", "etas", "lambd"}


def layout_of(optimizer: optim.Optimizer, names: Mapping[int, str]) -> Json:
    """Describe a stock optimizer. ``names`` has those of the model's parameters, by their id."""
    groups = []
    count = 0
    for group in optimizer.param_groups:
        numbered = enumerate(group["params"], count)
        groups.append([names.get(id(param), f"parameter{n}") for n, param in numbered])
        count += len(group["params"])
    return {"kind": type(optimizer).__name__, "groups": groups}


def check_settings(state: State, optimizer: optim.Optimizer) -> None:
    """Refuse a state without a layout, if its settings are those of another kind of optimizer."""
    for saved, present in zip(state["param_groups"], optimizer.param_groups, strict=False):
        if _TELLING & saved.keys() != _TELLING & present.keys():
            raise _other_kind("another kind of optimizer", type(optimizer).__name__)


def _other_kind(saved: str, present: str) -> ValueError:
    return ValueError(
        f"it is of {saved}, but this one is {present}. Resume with the same "
        "kind, or load only the model"
    )


def saved_places(saved: Json, present: Json) -> list[list[int]]:
    """Return, for each parameter of each group, its place in the saved group of that number.

    Parameters that have all kept their places may have other names, as for a stock optimizer.
    """
    if saved["kind"] != present["kind"]:
        raise _other_kind(saved["kind"], present["kind"])
    saved_names = [name for group in saved["groups"] for name in group]
    names = [name for group in present["groups"] for name in group]
    if list(map(sorted, saved["groups"])) == list(map(sorted, present["groups"])):
        return [_places_in(*pair) for pair in zip(saved["groups"], present["groups"], strict=True)]
    same_sizes = list(map(len, saved["groups"])) == list(map(len, present["groups"]))
    common = set(saved_names) & set(names)
    pairs = zip(saved_names, names, strict=False)
    moved = [new for old, new in pairs if new != old and new in common]
    if same_sizes and not moved:
        return [list(range(len(group))) for group in present["groups"]]
    found = [f"{name!r} is new" for name in names if name not in common]
    found += [f"{name!r} is missing" for name in saved_names if name not in common]
    raise ValueError(
        "it does not fit the optimizer's parameters: "
        f"{'; '.join(found[:10]) or 'they are in other groups'}. Give it those that it had, in "
        "the same groups, or load only the model"
    )


def _places_in(saved_names: Sequence[str], names: Sequence[str]) -> list[int]:
    place_of = {name: place for place, name in enumerate(saved_names)}
    return [place_of[name] for name in names]


def reordered(state: State, places: Sequence[Sequence[int]]) -> State:
    """List a state's parameters in the order that `saved_places` has found."""
    groups = []
    for group, group_places in zip(state["param_groups"], places, strict=True):
        lists = {key: group[key] for key in ("params", "param_names") if key in group}
        in_order = {key: [items[place] for place in group_places] for key, items in lists.items()}
        groups.append({**group, **in_order})
    return {**state, "param_groups": groups}


def in_present_order(
    items: Sequence[T], numbers: Sequence[int], places: Sequence[Sequence[int]]
) -> list[T]:
    """Reorder what was saved for some parameters, given their ``numbers`` among all now."""
    saved_numbers: list[int] = []
    for group_places in places:
        first = len(saved_numbers)
        saved_numbers += [first + place for place in group_places]
    theirs = [saved_numbers[number] for number in numbers]
    by_saved_number = dict(zip(sorted(theirs), items, strict=True))
    return [by_saved_number[number] for number in theirs]
