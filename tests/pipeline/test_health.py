"""Seeing what happens: health(), its picture and TensorBoard's events."""

import numpy as np
import pytest
from rig import close, make, zeros_table
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gradpipe as gp
from gradpipe.pipeline.history import Trace


@pytest.mark.slow
def test_health_names_what_is_wrong(front, tmp_path):
    parts = {name: [2, 2] for name in ("fine", "faint", "wild", "still")} | {"t": zeros_table(2)}
    processors = [gp.SkipNonFinite(), gp.SummaryGradient(), gp.ValueClip(5)]
    rig = make(front, processors, parts, lr=0.0)
    for number in range(9):
        wild, row = [10.0**number] * 2, [np.nan if number == 4 else 1, 0]
        rig.step(fine=[1, -1], faint=[1e-6, 1e-6], wild=wild, still=[0, 0], t=([7], row))
    health = rig.optimizer.health()
    verdicts = [health[rig.name(name)].verdict for name in parts]
    assert verdicts == [None, "vanishing", "exploding", "dead", None]
    fine, table = health[rig.name("fine")], health[rig.name("t")]
    close([fine.rms, fine.ratio, fine.clipped, table.zeros], [1, 0.5, 0, 0.5])
    assert (health[rig.name("wild")].clipped, health.updates, health.skipped) == (7 / 8, 8, 1)
    assert f"Not finite: {rig.name('t')} caused 1 of the skips (latest: after update 4)" in str(
        health
    )
    assert f"Vanishing: {rig.name('faint')}." in str(health)
    health.plot(tmp_path / "health.png")
    assert (tmp_path / "health.png").read_bytes().startswith(b"\x89PNG")


def test_health_without_a_summary_says_how_to_get_one(framework):
    rig = make(framework, [gp.GlobalNormClip(1)])
    rig.step(w=[3])
    assert rig.optimizer.health().parameters[0].clipped == 1
    assert "List gp.SummaryGradient()" in str(rig.optimizer.health())
    with pytest.raises(ValueError, match="nothing to plot"):
        rig.optimizer.health().plot("unused.png")


def test_tensorboard_reads_the_events(front, tmp_path):
    rig = make(front, [gp.SummaryGradient("w.*", tmp_path, every=2)], {"w": [0, 0], "b": [0]})
    for size in (1, 9, 3):
        rig.step(w=[size, -size], b=[1])
    events = EventAccumulator(str(tmp_path), {"histograms": 0}).Reload()
    assert events.Tags()["scalars"] == [f"{rig.name('w')}/gradient_rms"]
    scalars = events.Scalars(f"{rig.name('w')}/gradient_rms")
    close([(s.step, s.value) for s in scalars], [(0, 1), (2, (0.95 * 1 + 3) / 1.95)])
    last = events.Histograms(f"{rig.name('w')}/gradient")[-1].histogram_value
    assert (last.min, last.max, last.num, sum(last.bucket)) == (-3, 3, 2, 2)


def test_history_stays_the_same_size_over_a_million_steps():
    trace = Trace()
    size = trace.data.nbytes
    for update in range(0, 1_000_000, 64):
        trace.record(update, np.array([float(update)]), np.ones(1))
    assert trace.data.nbytes == size
    close(trace.series(trace.width)[:244], np.arange(244) * 4096 + 2016)
