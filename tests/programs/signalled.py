"""Send signals at many moments of steps, edits and saves, and require a whole state each time.

signalled.py CHECK FOLDER [ARGUMENT]
"""

import faulthandler
import functools
import inspect
import itertools
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import rig
from bare import train
from rig import Stock, contents, same

import gradpipe as gp
from gradpipe.optim import formulas
from gradpipe.saving.format import chunks

chunks.CHUNK_BYTES = 512
WATCHED = str(Path(gp.__file__).parent), "torch/optim/", "keras/src/optimizers/"
ADAM = formulas.adam(0.1, 0.9, 0.99, eps=1e-8)
rng = np.random.default_rng(0)


def run_with_signal(action, number=None, moment=-1, counts=lambda: True):
    """Send a signal at the ``moment``-th point that ``counts``, where Python would look for one.

    Returns how many such points passed, and whether the action was interrupted.
    """
    moments = itertools.count()

    def watch(frame, event, _):
        watched = any(part in frame.f_code.co_filename for part in WATCHED)
        # Closing a generator counts as a call too, but Python does not look there.
        called = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if watched and (called or event == "c_return") and counts() and next(moments) == moment:
            signal.raise_signal(number)

    sys.setprofile(watch)
    try:
        action()
    except KeyboardInterrupt:
        return next(moments), True
    finally:
        sys.setprofile(None)
    return next(moments), False


def equal(a, b):
    """Which strings wait for a row is no part of the state: a backward pass changes that."""
    if isinstance(a, dict):
        keys = [key for key in a if not str(key).startswith("waiting")]
        return a.keys() == b.keys() and all(equal(a[key], b[key]) for key in keys)
    return np.array_equal(a, b)


def new_job(front):
    limits = {"min_count": 2, "max_rows": 12, "sketch_size": 64}
    parts = {
        "w": np.zeros(2),
        "e": Stock(np.zeros((30, 2))),
        "t": gp.Table(2, seed=1, eviction="lfu", ttl=6, **limits),
        "s": gp.Table(2, seed=2, rule=gp.rules.RowwiseAdagrad(0.1), **limits),
    }
    return rig.make(front, [gp.SkipNonFinite(), gp.GlobalNormClip(1)], parts, "Adam", 0.1)


def random_action(kind):
    ids, rows = rng.integers(30, size=10), rng.normal(size=(10, 2))
    words, name = ids.astype(str).tolist(), rng.choice(["t", "s"])
    own = ids if name == "t" else words
    return [
        lambda job: job.step(w=rows[0], e=(ids, rows), t=(ids, rows), s=(words, rows)),
        lambda job: job[name].upsert(own, rows),
        lambda job: job[name].remove(own),
        lambda job: job[name].restrict(5),
    ][kind]


def state_of(job):
    return {**job.everything(), "updates": job.optimizer.updates}


def steps_and_edits(folder, front):
    """One job is left alone. Its twin gets a Ctrl-C, or a SIGTERM whose handler saves."""
    calm, victim, seen, outcomes = new_job(front), new_job(front), [], set()

    def look_and_save(*_):
        victim["t"].save(folder, incremental=True)
        seen.append({**state_of(victim), "t": contents(gp.Table.load(folder))})

    signal.signal(signal.SIGTERM, look_and_save)
    for kind in (0, 0, 0, 1, 2, 3):
        action = random_action(kind)
        action(calm), action(victim)
    for trial in range(300 if front == "torch" else 120):
        kind = rng.choice(4, p=[0.7, 0.1, 0.1, 0.1])
        action, before = random_action(kind), state_of(calm)
        moments, _ = run_with_signal(lambda: action(calm))  # noqa: B023
        after, number = state_of(calm), (signal.SIGINT, signal.SIGTERM)[trial % 2]
        seen.clear()
        moment = rng.integers(moments)
        passed, interrupted = run_with_signal(lambda: action(victim), number, moment)  # noqa: B023
        if passed > moment:  # The signal was sent, so it must have arrived, once.
            assert interrupted + len(seen) == 1, (trial, interrupted, len(seen))
        for found in [*seen, state_of(victim)]:
            assert equal(found, before) or equal(found, after), trial
        if not equal(state_of(victim), after):
            action(victim)
        assert equal(state_of(victim), after), trial
        outcomes |= {(int(kind), equal(found, after)) for found in seen}
    assert {(0, False), (0, True), (1, True), (2, True)} <= outcomes
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) is look_and_save


def saves(folder):
    """The handler raises, saves to the same folder, or first changes the table."""
    table, states, reactions = gp.Table(4, seed=1, max_rows=40), [], itertools.cycle(range(4))

    def advance():
        train(table, rng.integers(60, size=25), formula=ADAM)
        states.append(contents(table))

    def handler(*_):
        reaction = next(reactions)
        if reaction == 3:
            advance()
        if reaction:
            table.save(folder, incremental=bool(rng.integers(2)))
        if reaction < 2:
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, handler)
    advance()
    table.save(folder / "warm")
    moments, _ = run_with_signal(lambda: table.save(folder))
    old_survived = 0
    for trial in range(200):
        states[:] = [contents(gp.Table.load(folder))]
        advance()
        save = lambda: table.save(folder, incremental=trial % 3 > 0)  # noqa: B023, E731
        _, interrupted = run_with_signal(save, signal.SIGTERM, rng.integers(moments))
        found = contents(gp.Table.load(folder))
        assert any(equal(found, state) for state in (states if interrupted else states[-1:])), trial
        old_survived += equal(found, states[0])
    assert old_survived > 10  # So saves really were cut short.
    table.save(folder)
    assert len({file.name[:16] for file in folder.glob("chunks/*.safetensors")}) == 1


def versions(folder, front):
    """The handler saves a version, in a lookup, a step or another save. A hang ends the program."""
    faulthandler.dump_traceback_later(200, exit=True)
    calm, victim, reader = new_job(front), new_job(front), new_job(front)
    checkpoints, second = victim.checkpoints(folder), victim.checkpoints(folder)
    steps, saved, under_lock = itertools.count(), [], []
    ids = np.arange(30)
    locks = [victim[name].store.lock for name in "ts"]

    def is_locked():
        return any(lock._is_owned() for lock in locks)

    def save(*_):
        under_lock.append(is_locked())
        saver = second if rng.random() < 0.2 else checkpoints
        saved.append(next(steps))
        saver.save(saved[-1], wait=bool(rng.integers(2)))
        if rng.integers(2):
            saver.wait()

    def look_up(job):
        same(job.read("t", ids, False), calm["t"].lookup(ids))
        same(job.read("s", ids.astype(str), False), calm["s"].lookup(ids.astype(str)))

    def save_version(job):
        saver = checkpoints if job is victim else calm.checkpoints(folder / "calm")
        saver.save(next(steps), wait=trial % 2 == 0)

    def save_table(job):
        job["t"].save(folder / "table")

    signal.signal(signal.SIGTERM, save)
    for _ in range(3):
        action = random_action(0)
        action(calm), action(victim), action(reader)
    for trial in range(100 if front == "torch" else 40):
        action = rng.choice(
            [look_up, random_action(0), save_version, save_table], p=[0.5, 0.3, 0.1, 0.1]
        )
        before = state_of(calm)
        moments, _ = run_with_signal(functools.partial(action, calm))
        if trial % 3 == 0:  # Its writer may still be at work when the signal comes.
            checkpoints.save(next(steps), wait=False)
        saved.clear()
        run_with_signal(functools.partial(action, victim), signal.SIGTERM, rng.integers(moments))
        checkpoints.wait(), second.wait()
        after = state_of(calm)
        assert equal(state_of(victim), after), trial
        for step in saved:
            reader.checkpoints(folder).restore(step)
            assert equal(state_of(reader), before) or equal(state_of(reader), after), trial
    locked_moments, _ = run_with_signal(functools.partial(look_up, victim), counts=is_locked)
    for moment in rng.integers(locked_moments, size=5):
        run_with_signal(functools.partial(look_up, victim), signal.SIGTERM, moment, is_locked)
        checkpoints.wait(), second.wait()
        reader.checkpoints(folder).restore(saved[-1])
        assert under_lock[-1] == (front == "torch")  # Keras's lookup holds the signal back.
        assert equal(state_of(reader), state_of(calm))


def lookups_on_disk(folder):
    """A handler's save reads all rows through a cache that has no room for the lookup's."""
    table = gp.Table(64, storage=gp.OnDisk(folder, cache_bytes=4096))
    rows, ids = np.arange(120 * 64, dtype=np.float32).reshape(120, 64), np.arange(0, 120, 3)
    table.upsert(range(120), rows)
    job = rig.make("torch", [], {"t": table})
    signal.signal(signal.SIGTERM, lambda *_: table.save(folder / "saved"))

    def look_up():
        same(job.read("t", ids, False), rows[ids])

    look_up()
    for moment in range(0, run_with_signal(look_up)[0], 10):
        run_with_signal(look_up, signal.SIGTERM, moment)


def large_first_steps(folder):
    """Real Ctrl-Cs from another thread, while kernels run and records move to Adam's layout."""
    ids, rows = np.arange(300_000), np.ones((300_000, 16), np.float32)

    def filled():
        table = gp.Table(16, seed=1)
        table.upsert(ids, rows)
        return table

    def step(table):
        train(table, ids[::3] + 150_000, formula=ADAM)

    step(filled())
    before, start = contents(table := filled()), time.perf_counter()
    step(table)
    seconds, after = time.perf_counter() - start, contents(table)
    for share in np.linspace(0.05, 1, 10):
        table = filled()
        timer = threading.Timer(share * seconds, os.kill, (os.getpid(), signal.SIGINT))
        try:
            timer.start()
            step(table)
            time.sleep(30)
        except KeyboardInterrupt:
            if equal(contents(table), before):
                step(table)
            same(contents(table), after)
        else:
            raise AssertionError("The signal was lost.")


def a_hung_server(folder, url, pid):
    job = rig.make("torch", [], {"w": [0], "t": gp.RedisTable(url, "t", 1, timeout=100)})
    job.step(w=[1], t=([1], [1]))
    job.backward({"w": [1], "t": ([1], [1])})
    os.kill(int(pid), signal.SIGSTOP)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        job.optimizer.step()
    except KeyboardInterrupt:
        same(job["w"], [-1])
    else:
        raise AssertionError("The signal was lost.")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may have set it to ignore.
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
    print("whole")
