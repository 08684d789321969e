"""Real columns in PyTorch: strings against integers, and mixed fields against FBGEMM."""

import contestants as c
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from measure import cycle, ms, race, show, spread
from workloads import WORKLOADS, Workload, fill, keys_of, strings_of

import gradpipe as gp
from gradpipe.torch import DynamicEmbeddingCollection, DynamicFeatures, Optimizer

FIELDS = WORKLOADS["fields"]
NAMES = [f"f{i}" for i in range(FIELDS.tables)]
WORDS = strings_of(np.arange(FIELDS.rows))
RULE = gp.rules.RowwiseAdagrad(0.01)


def stepper(layer, ids_of, gradient):
    for table in layer.tables.values():
        fill(table, FIELDS.rows, ids_of)
    optimizer = Optimizer(torch.optim.SGD(layer.parameters()), model=layer)

    def step(frame):
        layer(frame).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    return step


def strings():
    """Each string of a Python list is an object of its own, as a parser would make it."""
    batches, rng = FIELDS.batches(), np.random.default_rng(6)

    def tables(blanks=0.0):
        return [
            pa.table({n: pa.array(WORDS[own], mask=rng.random(len(own)) < blanks)
                      for n, own in zip(NAMES, batch.T, strict=True)})
            for batch in batches
        ]  # fmt: skip

    def categorical(table):
        return pa.table([column.dictionary_encode() for column in table.columns], NAMES)

    containers = {
        "an Arrow table": tables,
        "the same, with a tenth blank": lambda: tables(0.1),
        "the same, as dictionaries": lambda: list(map(categorical, tables())),
        "a pandas frame of `str`": lambda: list(map(pa.Table.to_pandas, tables())),
        "a dict of Python lists": lambda: list(map(pa.Table.to_pydict, tables())),
    }
    layer = DynamicEmbeddingCollection(NAMES, FIELDS.dim, rule=RULE)
    step = stepper(layer, WORDS.__getitem__, torch.from_numpy(FIELDS.gradient()))
    integers = c.rowwise(FIELDS, batches)

    def rows():
        for name, build in containers.items():
            t = race({"strings": cycle(step, build()), "integers": integers})
            ratio = spread(t["strings"] / t["integers"], "{:.1f}")
            yield [name, ms(t["strings"]), ms(t["integers"]), ratio]

    show(["`fields` on strings of 10 bytes, in", "step", "on integers", "times as long"], rows())


def conversions():
    """A step on columns that must be converted, beside one on the same ids as they are needed."""
    rng = np.random.default_rng(8)
    text = np.char.mod("%d", keys_of(np.arange(FIELDS.rows))).astype(object)

    def ratio(field, given, ready):
        layer = DynamicFeatures(dict.fromkeys(NAMES, field), rule=RULE)
        step = stepper(layer, text.__getitem__, torch.randn(len(ready[0]), layer.dim))
        t = race({"given": cycle(step, given), "ready": cycle(step, ready)})
        return ms(t["given"]), ms(t["ready"]), spread(t["given"] / t["ready"])

    def frames(column_of):
        return [pa.table(list(map(column_of, batch.T)), NAMES) for batch in FIELDS.batches()]

    def lists(numbers):
        offsets = np.r_[
            0, np.sort(rng.integers(len(numbers), size=len(numbers) // 8)), len(numbers)
        ]
        return pa.ListArray.from_arrays(offsets, pa.array(text[numbers]))

    strings = frames(lambda numbers: pa.array(text[numbers]))
    bags = frames(lists)
    joined = [pa.table([pc.binary_join(c, "|") for c in frame.columns], NAMES) for frame in bags]
    bag = gp.Field(FIELDS.dim, combiner="sum", separator="|")
    rows = [
        [
            'Integers, for `kind="string"`',
            *ratio(gp.Field(FIELDS.dim, kind="string"), frames(keys_of), strings),
        ],
        ["Text with a `separator`", *ratio(bag, joined, bags)],
    ]
    show(["`fields` from an Arrow table", "step", "on strings, or lists", "times as long"], rows)


def mixed_fields():
    """Widths from 8 to 128. Each fourth field is a bag of 0 to 20 ids, and the rest have one id."""
    dims, rng = np.resize([16, 8, 32, 64, 128], len(NAMES)).tolist(), np.random.default_rng(7)

    def pair(size):
        frames, flat = [], []
        for draws in Workload((26, 20 * size), rows=FIELDS.rows).batches(max(16, 2**16 // size)):
            sizes = np.ones((26, size), np.int64)
            sizes[::4] = rng.integers(21, size=sizes[::4].shape)
            ids = [own[:count] for own, count in zip(draws, sizes.sum(1), strict=True)]
            flat.append(
                tuple(map(torch.from_numpy, (np.concatenate(ids), np.r_[0, sizes.cumsum()])))
            )
            columns = list(map(keys_of, ids))
            for n in range(0, 26, 4):
                columns[n] = pa.LargeListArray.from_arrays(np.r_[0, sizes[n].cumsum()], columns[n])
            frames.append(pa.table(columns, NAMES))
        fields = [gp.Field(d, combiner=None if n % 4 else "sum") for n, d in enumerate(dims)]
        layer = DynamicFeatures(dict(zip(NAMES, fields, strict=True)), rule=RULE)
        peer, gradient = c.fbgemm_layer(FIELDS.rows, dims), torch.randn(size, sum(dims))
        contestants = {
            "ours": cycle(stepper(layer, keys_of, gradient), frames),
            "peer": cycle(lambda ids: peer(*ids).backward(gradient), flat),
        }
        t = race(contestants, steps=5 if size > 1000 else 30)
        return f"{size:,}", ms(t["ours"]), ms(t["peer"]), spread(t["peer"] / t["ours"], "{:.1f}")

    header = ["26 mixed fields from an Arrow table, batch", "gradpipe", "FBGEMM", "times as fast"]
    show(header, map(pair, (4096, 256)))


def field_memory():
    def per_id(ids_of, count):
        fill(table := gp.Table(16), count, ids_of)
        return table.stats().bytes / count

    def admitting(min_count):
        layer = DynamicFeatures(dict.fromkeys(NAMES, 16), rule=RULE, min_count=min_count)
        optimizer = Optimizer(torch.optim.SGD(layer.parameters()), model=layer)
        for batch in FIELDS.batches():
            layer(pd.DataFrame(keys_of(batch), columns=NAMES)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        stats = [table.stats() for table in layer.tables.values()]
        return (
            min_count,
            f"{sum(s.rows for s in stats):,}",
            f"{sum(s.bytes for s in stats) / 1e6:.0f} MB",
        )

    counts = 100_000, 300_000, 1_000_000
    more = [f"{per_id(strings_of, n) - per_id(keys_of, n):.1f}" for n in counts]
    show(["ids", *(f"{n:,}" for n in counts)], [["bytes more for a string of 10 bytes", *more]])
    show(["`min_count`, after 18 batches of `fields`", "rows", "memory"], map(admitting, (1, 2, 5)))
