"""Answering requests: against Python's dicts, and on several threads."""

import concurrent.futures
import time

import numpy as np
import pyarrow as pa
import torch
from measure import cycle, ms, race, show, spread
from workloads import Workload, fill, strings_of

from gradpipe.torch import DynamicFeatures, to_static

NAMES = [f"f{i}" for i in range(25)]
ROWS, DIM = 10_000, 16
WORDS = strings_of(np.arange(ROWS))


def live_layer():
    layer = DynamicFeatures(dict.fromkeys(NAMES, DIM)).eval()
    for table in layer.tables.values():
        fill(table, ROWS, WORDS.__getitem__)
    return layer


def tables_of(size, count):
    batches = Workload((size, len(NAMES)), rows=ROWS).batches(count)
    return [pa.table([pa.array(WORDS[ids]) for ids in batch.T], NAMES) for batch in batches]


def with_dicts():
    """One matrix for all fields, and a dict for each from its strings to their rows."""
    matrix = torch.nn.Embedding(1 + ROWS * len(NAMES), DIM)
    getters = {}
    for number, name in enumerate(NAMES):
        words = pa.array(WORDS).to_pylist()  # Each field has strings of its own.
        getters[name] = {word: 1 + number * ROWS + row for row, word in enumerate(words)}.get

    def answer(request):
        rows = [get(word, 0) for name, get in getters.items() for word in request[name]]
        ids = torch.from_numpy(np.array(rows).reshape(len(NAMES), -1).T)
        return matrix(ids).flatten(1)

    return answer


@torch.no_grad()
def requests():
    """Each string of a request is a new object, as a parser makes it, so none has a cached hash."""
    torch.set_num_threads(1)
    live = live_layer()
    servers = {"dicts": with_dicts(), "live": live, "static": to_static(live)}

    def contestant(server, tables):
        answer = cycle(lambda request: server(request.pop()), [fresh := []])
        source = cycle(lambda table: fresh.append(table.to_pydict()), tables)
        return lambda: (source(), answer())[1]

    def rows():
        for size, aim in ((1, 2), (32, 0.7), (256, 0.4)):
            tables = tables_of(size, 200)
            t = race({name: contestant(s, tables) for name, s in servers.items()}, 9, 40)
            ratios = [spread(t[name] / t["dicts"]) for name in ("live", "static")]
            yield [size, ms(t["dicts"]), *ratios, aim]

    header = ["25 string fields from lists, batch", "dicts and `nn.Embedding`"]
    show([*header, "live, times as long", "static", "aim"], rows())


def serving_threads():
    torch.set_num_threads(1)
    layer, tables = live_layer(), tables_of(1024, 40)

    @torch.no_grad()
    def serve(some_tables):
        for table in some_tables:
            layer(table)

    def contestant(threads):
        pool = concurrent.futures.ThreadPoolExecutor(threads)

        def run():
            start = time.perf_counter()
            list(pool.map(serve, [tables[n::threads] for n in range(threads)]))
            return (time.perf_counter() - start) / len(tables)

        return run

    t = race({threads: contestant(threads) for threads in (1, 2)}, 9, 3)
    header = ["Arrow batches of 1,024", "one thread", "two", "times as many requests (aim: 1.6)"]
    show(header, [["time for each", ms(t[1]), ms(t[2]), spread(t[1] / t[2])]])
