"""The history by which rows catch up, and which formulas can have one."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.common import checks
from gradpipe.common.saved import Json
from gradpipe.kernels import catch_up, rules
from gradpipe.kernels import history as kernels
from gradpipe.kernels.history import ERA, ERAS, FIRST_ERA, FIRST_RECENT, RECENT, Span
from gradpipe.kernels.runtime import memory

from .formulas import Formula
from .slots import Slots, shapes

_FORMS = {
    ("m", "v", "v_max"): kernels.AMSGRAD,
    ("m", "v"): kernels.ADAM,
    ("momentum",): kernels.MOMENTUM,
    ("velocity",): kernels.MOMENTUM,
}
ORIGIN_STAMP = -1  # For `History.coefficients`: that of a row which still has its first value.
_AT_REST = 1e-7  # A row with less of its motion to come only shrinks from then on.


def form_of(slots: Slots) -> int:
    """How a row with this state moves while it has no gradient."""
    for names, form in _FORMS.items():
        if shapes(slots[: len(names)]) == [(name, True) for name in names]:
            return form
    return kernels.SHRINK


def check_closed_form(formula: Formula | None) -> None:
    """Refuse an optimizer by which rows cannot catch up. None stands for one without a kernel."""
    rule, s = (None, rules.Settings(0)) if formula is None else (formula.rule, formula.settings)
    if rule is None:
        what = "an optimizer that gradpipe has no kernel for"
        remedy = "Use Adam, AdamW, SGD or Adagrad, or a rule such as rule=gp.rules.Adam(1e-3)"
    elif rule is rules.ftrl:
        what, remedy = "FTRL", "Use Adam, SGD or Adagrad"
    elif s.l2 and rule not in (rules.sgd, rules.momentum):
        what = "a weight_decay that is added to the gradient of Adam or Adagrad"
        remedy = "Use AdamW, whose decay is decoupled, or weight_decay=0 for the table"
    elif rule is rules.adam and 0 < s.beta1**2 >= s.beta2:
        what = (
            f"Adam with betas {s.beta1:g} and {s.beta2:g}, whose steps grow while a row is absent"
        )
        remedy = "Raise the second above the square of the first"
    else:
        return
    raise ValueError(
        f"A table with catch_up=True cannot train by {what}: its effect on an absent row has no "
        f"closed form. {remedy}, or leave catch_up out."
    )


class Reference(NamedTuple):
    """A stamp, and the share of a row from then that is left: see `History.shrink_since`."""

    stamp: int
    kept: float


class History:
    """See `gradpipe.kernels.history`. Stamps are int64, or their low 32 bits."""

    def __init__(self, form: int = kernels.SHRINK) -> None:
        self.array = memory.zeros(kernels.SHAPE, np.float64)
        self.restart(form, 1.0)

    def restart(self, form: int, kept: float) -> None:
        """Go back to step 0, at which first values have been multiplied by ``kept``."""
        self.array[0, kernels.NOW], self.array[0, kernels.FORM] = 0, form
        self.array[1 : FIRST_RECENT + 1] = self.array[FIRST_ERA] = kernels.NOTHING
        self.array[kernels.ORIGIN, 0] = kept

    @property
    def now(self) -> int:
        return int(self.array[0, kernels.NOW])

    @property
    def form(self) -> int:
        return int(self.array[0, kernels.FORM])

    @property
    def kept(self) -> float:
        """The share of its first value that a row with no gradient so far has."""
        return float(self.array[kernels.ORIGIN, 0])

    @property
    def bytes(self) -> int:
        return len(self._in_use()) * self.array.strides[0]

    def settle(self, records: ndarray, stamps: ndarray, dim: int) -> None:
        """Bring a C-contiguous float32 matrix of records up to date, in place."""
        assert records.shape[1] >= dim * (1 + self.form)
        catch_up.settle_copies(self.array, memory.plain(stamps, np.int64), records, dim)

    def coefficients(self, stamps: ndarray) -> tuple[ndarray, ndarray]:
        """What `settle` computes with, for each distinct stamp, and which of those each one is."""
        distinct, which = np.unique(stamps, return_inverse=True)
        result = np.empty((len(distinct), catch_up.COEFFICIENTS), np.float32)
        catch_up.coefficients(self.array, distinct.astype(np.int64), result)
        return result, which

    def expiring(self, stamps: ndarray) -> ndarray:
        """As an era begins: where those are, among uint32 stamps, that it is about to forget."""
        kernels.expiring(self.now, stamps, chosen := np.empty(len(stamps), bool))
        return np.flatnonzero(chosen).astype(np.int32)

    # For followers, which have no moments: they are sent the rows that move, and shrink the rest.

    def _spans(self, stamps: ndarray) -> Span:
        """Each field is an array."""
        result = np.empty((len(stamps), kernels.FIELDS))
        kernels.spans(self.array, stamps, result)
        return Span(*result.T)

    def _kept_since(self, stamp: int) -> float:
        return np.asarray(self._spans(np.array([stamp])).keep).item()

    def _eras(self) -> ndarray:
        return ERA * np.arange(max(self.now // ERA - ERAS + 1, 0), self.now // ERA + 1)

    def at_rest_before(self) -> int:
        """Rows with an earlier stamp only shrink from now on, all at one rate."""
        stamps = np.append(self._eras(), np.arange(max(self.now - RECENT + 1, 0), self.now + 1))
        return int(stamps[~(self._spans(stamps).tail <= _AT_REST)].min(initial=self.now))

    @property
    def moves_all(self) -> bool:
        """Whether decay feeds the momentum, so that even a row which had none moves."""
        return bool(self.array[self._in_use(), Span._fields.index("pull")].any())

    def reference(self) -> Reference:
        eras = self._eras()
        stamp = eras[eras < self.at_rest_before()].max(initial=eras[0])
        return Reference(int(stamp), self._kept_since(stamp))

    def shrink_since(self, earlier: Reference) -> float | None:
        """The factor of rows that were at rest when `reference` gave that, if it can be told."""
        if earlier.stamp not in self._eras() or not abs(earlier.kept) > 1e-20:
            return None
        factor = self._kept_since(earlier.stamp) / earlier.kept
        return factor if 0 <= factor <= 1 + 1e-9 else None

    # Saving

    def _in_use(self) -> ndarray:
        recent, eras = min(self.now + 1, RECENT), min(self.now // ERA + 1, ERAS)
        return np.r_[1 : FIRST_RECENT + recent, FIRST_ERA : FIRST_ERA + eras]

    def header(self) -> Json:
        return {"now": self.now, "form": self.form}

    def saved(self) -> ndarray:
        return self.array[self._in_use()]

    @classmethod
    def loaded(cls, header: Json, saved: ndarray) -> History:
        checks.integer("its history's step", header["now"], 0, 2**53)
        checks.integer("its history's form", header["form"], 0, kernels.AMSGRAD)
        history = cls(header["form"])
        history.array[0, kernels.NOW] = header["now"]
        if len(saved) != len(entries := history._in_use()):
            raise ValueError(f"its history has {len(saved)} entries, not {len(entries)}")
        history.array[entries] = saved
        return history
