"""A table's strings: their hashes, their memory, and how long they are kept."""

import numpy as np
import pyarrow as pa
import pytest
from bare import SGD, first_values, look_up, prepare, train
from rig import contents, same, zeros_table

import gradpipe as gp
from gradpipe.ids import arena
from gradpipe.ids.keys import string_hash
from gradpipe.ids.strings import Strings
from gradpipe.kernels.runtime import memory
from gradpipe.kernels.runtime.threads import DEFAULT_THREADS, Threads
from gradpipe.optim.plan import run_update


def test_the_kernels_hash_is_blake2b():
    rng = np.random.default_rng(0)
    texts = [rng.bytes(size) for size in [*range(270), 384, 5000]]
    assert Strings.from_bytes(texts).hashes().tolist() == list(map(string_hash, texts))


def test_strings_that_differ_in_one_byte_or_in_length_stay_apart():
    texts = {bytes(n) for n in range(30)}
    texts |= {bytes(at) + b"x" + bytes(after) for at in range(30) for after in range(30)}
    table, texts = zeros_table(), sorted(texts)
    table.upsert(texts, np.arange(len(texts))[:, None] + 1)
    same(table.lookup(pa.array(texts))[:, 0], np.arange(len(texts)) + 1)


@pytest.mark.parametrize("bits", [-1, 3])
@pytest.mark.parametrize("threads", [1, 3])
def test_strings_train_as_their_hashes_would(monkeypatch, bits, threads):
    """With two bits of each hash for a handle, almost all collide."""
    monkeypatch.setattr(arena, "HANDLE_BITS", bits)
    count, rng, team = 9000 if bits < 0 else 40, np.random.default_rng(0), Threads(lambda: threads)
    texts = np.array([str(i) * (i % 7) + f"/{i}" for i in range(count)], object)
    numbers = np.array([string_hash(text.encode()) for text in texts])
    of_texts, of_numbers = gp.Table(3, seed=1), gp.Table(3, seed=1)
    for _ in range(6):
        picks, grads = rng.integers(count, size=count // 2), rng.integers(9, size=(count // 2, 3))
        read = train(of_texts, pa.array(texts[picks]), grads, threads=team)
        same(read, train(of_numbers, numbers[picks], grads, threads=team))
        assert of_texts.remove(texts[picks[:9]]) == of_numbers.remove(numbers[picks[:9]])
    same(of_texts.lookup(texts), of_numbers.lookup(numbers))


@pytest.mark.parametrize("length", [7, 10, 40])
def test_a_string_costs_its_bytes_and_32_more(length):
    of_texts, of_numbers = zeros_table(), zeros_table()
    for start in range(0, 120_000, 4000):
        numbers = np.arange(start, start + 4000)
        train(of_texts, [f"{n:0{length}}" for n in numbers])
        train(of_numbers, numbers)
        assert of_texts.stats().bytes - of_numbers.stats().bytes <= (length + 32) * len(of_texts)


def test_strings_that_never_get_a_row_do_not_pile_up():
    table = zeros_table(min_count=9, sketch_size=4096)
    for start in range(0, 200_000, 1000):
        train(table, np.arange(start, start + 1000).astype(str))
    assert table.stats().bytes < 400_000


def test_a_lookup_keeps_no_string():
    table = gp.Table(2, seed=0)
    train(table, ["a"])
    before = contents(table), table.stats().bytes
    first_values(table, [str(i) for i in range(5000)])
    same(contents(table), before[0])
    assert table.stats().bytes == before[1]


def churn(table, steps=8):
    for step in range(steps):
        train(table, [f"{step}/{i}" for i in range(300)])


def test_a_string_that_leaves_between_lookup_and_gradient_comes_back():
    table = zeros_table(ttl=1)
    train(table, ["a"])
    group, plan, _ = look_up([table], [["a", "b"]])
    churn(table)
    gradients = group.gradients(plan, np.float32([[2], [3]]), DEFAULT_THREADS)
    run_update(group.prepare(gradients, [SGD], np.ones(1), DEFAULT_THREADS))
    assert dict(zip(table.keys(), table.lookup(table.keys())[:, 0], strict=True)) == {
        "a": -2,
        "b": -3,
    }


def test_a_gradient_for_forgotten_strings_is_refused():
    table = zeros_table(ttl=1)
    _, transactions = prepare([table], [["a"]])
    churn(table)
    before = contents(table)
    with pytest.raises(RuntimeError, match="no longer knows"):
        run_update(transactions)
    same(contents(table), before)


def test_no_room_for_strings_loses_nothing(monkeypatch):
    table = zeros_table()
    train(table, ["a"])

    def refuse(*_, **__):
        raise MemoryError("none is left")

    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="cannot take more"):
        patch.setattr(memory, "zeros", refuse)
        churn(table)
    train(table, ["a", "b"])
    assert (table.keys().tolist(), table.lookup(["a", "b"]).tolist()) == (["a", "b"], [[-2], [-1]])
