"""Lookups of one table run side by side, and an update waits for them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from rig import same, zeros_table

import gradpipe as gp
from gradpipe.engine import local_tables


def test_a_lookup_does_not_wait_for_another_but_an_edit_does(monkeypatch):
    table = zeros_table()
    table.upsert([1], [[1.0]])
    table.lookup([1])
    entered, may_go_on = threading.Event(), threading.Event()
    gather_rows = local_tables.gather_rows

    def slow_at_first(*arguments):
        if not entered.is_set():
            entered.set()
            assert may_go_on.wait(60)
        return gather_rows(*arguments)

    monkeypatch.setattr(local_tables, "gather_rows", slow_at_first)
    with ThreadPoolExecutor(3) as pool:
        slow = pool.submit(table.lookup, [1])
        assert entered.wait(60)
        same(pool.submit(table.lookup, [1]).result(60), [[1]])
        edit = pool.submit(table.upsert, [1], [[2.0]])
        assert not threading.Event().wait(0.1) and not edit.done()
        may_go_on.set()
        same(slow.result(60), [[1]])
    same(table.lookup([1]), [[2]])


def test_lookups_beside_training_see_whole_updates():
    table = zeros_table(8, rule=gp.rules.SGD(1.0), max_rows=300)
    steady = [f"id {number}" for number in range(100)]
    done = threading.Event()

    def serve():
        while not done.is_set():
            rows = table.lookup(steady)
            assert (rows == rows[0, 0]).all()

    with ThreadPoolExecutor(2) as pool:
        servers = [pool.submit(serve) for _ in range(2)]
        try:
            for step in range(150):
                ids = steady + [f"new {step} {number}" for number in range(100)]
                table.apply_gradients(ids, np.ones((len(ids), 8)))
        finally:
            done.set()
    for server in servers:
        server.result()
    same(table.lookup(steady), np.full((100, 8), -150))
