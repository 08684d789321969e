"""The history by which absent rows catch up, and which optimizers can have one.

`gradpipe.kernels.history` explains the terms: stamp, span, era and form.
"""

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

# By the names of the first slots. AMSGrad's begin with Adam's, so they are tried first.
_FORMS = {
    ("m", "v", "v_max"): kernels.AMSGRAD,
    ("m", "v"): kernels.ADAM,
    ("momentum",): kernels.MOMENTUM,
    ("velocity",): kernels.MOMENTUM,
}
ORIGIN_STAMP = -1  # In `History.coefficients`, the stamp of a row that still has its first value.
_AT_REST = 1e-7  # A row with a smaller share of its motion still to come counts as only shrinking.
_SMALLEST_DIVISOR = 1e-20
_ROUNDING_ERROR = 1e-9
_LARGEST_STEP = 2**53  # The step is stored as a float64.


def form_of(slots: Slots) -> int:
    """Tell from an optimizer's slots in which way it moves a row that has no gradient."""
    for names, form in _FORMS.items():
        if shapes(slots[: len(names)]) == [(name, True) for name in names]:
            return form
    return kernels.SHRINK


def check_closed_form(formula: Formula | None) -> None:
    """Refuse an optimizer by which rows cannot catch up. None stands for one without a kernel."""
    if formula is None:
        raise _no_closed_form(
            "an optimizer that gradpipe has no kernel for",
            "Use Adam, AdamW, SGD or Adagrad, or a rule such as rule=gp.rules.Adam(1e-3)",
        )
    if formula.rule is rules.ftrl:
        raise _no_closed_form("FTRL", "Use Adam, SGD or Adagrad")
    if formula.settings.l2 and formula.rule not in (rules.sgd, rules.momentum):
        raise _no_closed_form(
            "a weight_decay that is added to the gradient of Adam or Adagrad",
            "Use AdamW, whose decay is decoupled, or weight_decay=0 for the table",
        )
    beta1, beta2 = formula.settings.beta1, formula.settings.beta2
    if formula.rule is rules.adam and beta1**2 > 0 and beta2 <= beta1**2:
        raise _no_closed_form(
            f"Adam with betas {beta1:g} and {beta2:g}, whose steps grow while a row is absent",
            "Raise the second above the square of the first",
        )


def _no_closed_form(optimizer: str, remedy: str) -> ValueError:
    return ValueError(
        f"A table with catch_up=True cannot train by {optimizer}: its effect on an absent row has "
        f"no closed form. {remedy}, or for lazy updates pass catch_up=False, also to convert()."
    )


class Reference(NamedTuple):
    """A mark from which `History.shrink_since` later measures how much resting rows have shrunk."""

    stamp: int
    kept: float  # The share of a row with that stamp that was left when the mark was made.


class History:
    """What one table's updates would have done to a row with no gradient.

    Its methods take stamps as int64, or as the low 32 bits that rows hold.
    """

    def __init__(self, form: int = kernels.SHRINK) -> None:
        self.array = memory.zeros(kernels.SHAPE, np.float64)
        self.restart(form, 1.0)

    def restart(self, form: int, kept: float) -> None:
        """Go back to step 0, at which first values have been multiplied by ``kept``."""
        self.array[0, kernels.NOW] = 0
        self.array[0, kernels.FORM] = form
        self.array[1 : FIRST_RECENT + 1] = kernels.NOTHING
        self.array[FIRST_ERA] = kernels.NOTHING
        self.array[kernels.ORIGIN, 0] = kept

    @property
    def now(self) -> int:
        """The number of updates that have been recorded."""
        return int(self.array[0, kernels.NOW])

    @property
    def form(self) -> int:
        return int(self.array[0, kernels.FORM])

    @property
    def kept(self) -> float:
        """The share of its first value that is left of a row which has never had a gradient."""
        return float(self.array[kernels.ORIGIN, 0])

    @property
    def bytes(self) -> int:
        return len(self._spans_in_use()) * self.array.strides[0]

    def catch_up_copies(self, records: ndarray, stamps: ndarray, dim: int) -> None:
        """Bring a C-contiguous float32 matrix of records up to date, in place."""
        assert records.shape[1] >= dim * (1 + self.form)
        catch_up.copied_rows(self.array, memory.plain(stamps, np.int64), records, dim)

    def coefficients(self, stamps: ndarray) -> tuple[ndarray, ndarray]:
        """Compute the numbers with which a device can catch rows up by itself.

        Returns a matrix with a row for each distinct stamp, and each given stamp's row in it.
        """
        distinct_stamps, row_numbers = np.unique(stamps, return_inverse=True)
        matrix = np.empty((len(distinct_stamps), catch_up.COEFFICIENTS), np.float32)
        catch_up.coefficients(self.array, distinct_stamps.astype(np.int64), matrix)
        return matrix, row_numbers

    def expiring(self, stamps: ndarray) -> ndarray:
        """Return the indices of the uint32 stamps that will be forgotten before the next era.

        Call it when an era begins, and catch those rows up while that is still possible.
        """
        expires = np.empty(len(stamps), bool)
        kernels.expiring(self.now, stamps, expires)
        return np.flatnonzero(expires).astype(np.int32)

    def _spans_since(self, stamps: ndarray) -> Span:
        """Return the spans from these stamps until now, as one `Span` whose fields are arrays."""
        spans = np.empty((len(stamps), kernels.FIELDS))
        kernels.spans(self.array, stamps, spans)
        return Span(*spans.T)

    def _kept_since(self, stamp: int) -> float:
        """Return the factor by which weight decay has multiplied a row since this stamp."""
        span = self._spans_since(np.array([stamp]))
        return np.asarray(span.keep).item()

    def _era_stamps(self) -> ndarray:
        """List the steps at which the eras that are still remembered began, oldest first."""
        newest = self.now // ERA
        oldest = max(newest - ERAS + 1, 0)
        return ERA * np.arange(oldest, newest + 1)

    def _spans_in_use(self) -> ndarray:
        """List the rows of the array that hold a span. A young history has not filled them all."""
        recent_steps = min(self.now + 1, RECENT)
        eras = min(self.now // ERA + 1, ERAS)
        return np.r_[1 : FIRST_RECENT + recent_steps, FIRST_ERA : FIRST_ERA + eras]

    # For followers. A follower serves a trainer's rows, but has no moments to catch them up with.
    # So it is sent the rows that are still moving, and multiplies all others by one number.

    def at_rest_before(self) -> int:
        """Return the oldest stamp whose rows still move. Older rows only shrink, at one rate."""
        recent_stamps = np.arange(max(self.now - RECENT + 1, 0), self.now + 1)
        stamps = np.append(self._era_stamps(), recent_stamps)
        at_rest = self._spans_since(stamps).tail <= _AT_REST
        return int(np.delete(stamps, at_rest).min(initial=self.now))

    @property
    def moves_all(self) -> bool:
        """Whether decay feeds the momentum, so that even a row which had none moves."""
        pulls = self.array[self._spans_in_use(), Span._fields.index("pull")]
        return bool(pulls.any())

    def reference(self) -> Reference:
        """Mark the present, by the newest era whose rows are at rest, or else by the oldest."""
        era_stamps = self._era_stamps()
        at_rest = era_stamps[era_stamps < self.at_rest_before()]
        stamp = at_rest.max(initial=era_stamps[0])
        return Reference(int(stamp), self._kept_since(stamp))

    def shrink_since(self, earlier: Reference) -> float | None:
        """Return the factor by which resting rows have shrunk since `reference` made that mark.

        Returns None if that can no longer be told.
        """
        is_remembered = earlier.stamp in self._era_stamps()
        can_divide = abs(earlier.kept) > _SMALLEST_DIVISOR
        if not (is_remembered and can_divide):
            return None
        factor = self._kept_since(earlier.stamp) / earlier.kept
        return factor if 0 <= factor <= 1 + _ROUNDING_ERROR else None

    def array_after_decay(self, factor: float) -> ndarray:
        """Return a follower's ``array`` as it is once all rows have been multiplied by a factor."""
        array = self.array.copy()
        if factor != 1:
            kernels.record_update(array, np.array(rules.Settings(0.0, shrink=factor)))
        return array

    # Saving

    def header(self) -> Json:
        return {"now": self.now, "form": self.form}

    def saved(self) -> ndarray:
        """Return a copy of the spans that are in use."""
        return self.array[self._spans_in_use()]

    @classmethod
    def loaded(cls, header: Json, saved: ndarray) -> History:
        """Rebuild a history from what `header` and `saved` gave, refusing what does not fit."""
        checks.integer("its history's step", header["now"], 0, _LARGEST_STEP)
        checks.integer("its history's form", header["form"], 0, kernels.AMSGRAD)
        history = cls(header["form"])
        history.array[0, kernels.NOW] = header["now"]
        in_use = history._spans_in_use()
        if len(saved) != len(in_use):
            raise ValueError(f"its history has {len(saved)} entries, not {len(in_use)}")
        history.array[in_use] = saved
        return history
