"""Listing, ranking and drawing a live table's ids, for any front end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from gradpipe.common import checks
from gradpipe.common.signals import held
from gradpipe.engine.listing import Listing
from gradpipe.ids.batch import MAX_IDS
from gradpipe.ids.column import Column
from gradpipe.ids.keys import NO_IDS, Id, check_kind
from gradpipe.ids.reading import padding_key
from gradpipe.kernels.runtime.threads import Threads
from gradpipe.tables.base_table import nothing_to_sample
from gradpipe.tables.stores.protocol import Store

from .frozen import refuse_shards

# A block of rows and its scores should stay in the processor's cache.
_BLOCK_FLOATS = 2**20
_BLOCK_SCORES = 2**22
_QUERIES_AT_ONCE = 256
_FEW_QUERIES = 16  # For more, a library's matrix product is worth a copy of each block.
_GROWTH = 3

Product = Callable[[ndarray, ndarray], ndarray]  # From queries and rows to ``queries @ rows.T``.


class Catalog(NamedTuple):
    """The ids that a layer offers: all of its table's, but for its padding."""

    store: Store
    padding_id: Id | None
    max_norm: float | None

    def padding_keys(self) -> ndarray:
        kind = self.store.space.kind
        if self.padding_id is None or kind is None:
            return NO_IDS
        return padding_key(self.padding_id, kind)

    def without_padding(self, keys: ndarray) -> ndarray:
        padding = self.padding_keys()
        return keys[keys != padding] if len(padding) else keys

    def handles_of(self, keys: ndarray) -> ndarray:
        with held, self.store.lock:
            return self.store.space.handles(keys)


def sorted_keys(catalog: Catalog) -> ndarray:
    """List the keys in the order of ``table.keys()``."""
    store = catalog.store
    refuse_shards(store)
    keys = catalog.without_padding(store.keys())
    if store.space.kind == "uint64":
        return np.sort(keys.view(np.uint64)).view(np.int64)
    return np.sort(keys)


# Drawing


def check_sample(catalog: Catalog, n: int, by: str) -> None:
    checks.integer("sample's n", n, 0, MAX_IDS)
    checks.choice("by", by, ("uniform", "frequency"))
    store = catalog.store
    if store.peers is not None and store.peers.size > 1:
        raise TypeError(
            "A ShardedTable's ids are on several ranks. Call table.all_shards.sample(n) on all of "
            "them, outside any graph."
        )
    if by == "frequency" and store.options.eviction != "lfu":
        raise ValueError(
            "by='frequency' draws by the counts that LFU eviction keeps, and this table has none. "
            "Create it with eviction='lfu'."
        )


def sample(catalog: Catalog, count: int, by: str, seed: int) -> ndarray:
    """Draw keys with replacement. The same table and seed give the same ones."""
    rng = np.random.default_rng(seed)
    if by == "frequency":
        return _by_frequency(catalog, count, rng)
    store = catalog.store
    keys = store.sample(0, 0)
    while len(keys) < count:  # The padding, if it has a row, is drawn again.
        drawn = catalog.without_padding(store.sample(count - len(keys), int(rng.integers(2**63))))
        if not len(drawn) and store.count() < 2:
            raise nothing_to_sample()
        keys = np.concatenate([keys, drawn]) if len(keys) else drawn
    return keys


def _by_frequency(catalog: Catalog, count: int, rng: np.random.Generator) -> ndarray:
    table = catalog.store.local
    assert table is not None
    listing = table.listing()
    order = listing.by_handle
    weights = table.lfu_scores(listing).astype(np.float64)
    weights[np.isin(listing.handles, catalog.handles_of(catalog.padding_keys()))] = 0
    totals = np.cumsum(weights[order])
    if count and not totals[-1:].any():
        raise nothing_to_sample()
    places = np.searchsorted(totals, rng.random(count) * totals[-1:].sum(), side="right")
    return listing.keys(order[places])


# Ranking


class Exclusions(NamedTuple):
    """Flat ids, with the query that each is excluded from, or with None if from all."""

    ids: Column
    queries: ndarray | None


def check_top_k(queries_shape: Sequence[int | None], dim: int, k: int) -> None:
    checks.integer("top_k's k", k, 0, MAX_IDS)
    if not len(queries_shape) or queries_shape[-1] not in (dim, None):
        raise ValueError(
            f"queries have shape {tuple(queries_shape)}, but the rows have dim {dim}. "
            f"Pass [batch, {dim}]."
        )


def exclusions_of(column: Column, queries: int) -> Exclusions:
    """Take a vector of ids for all queries, or a row or a list for each."""
    if column.offsets is None and len(column.shape) < 2:
        return Exclusions(column.flat(), None)
    sizes = column.sizes if column.offsets is not None else None
    if sizes is None:
        sizes = np.full(np.prod(column.shape[:-1]), column.shape[-1])
    if len(sizes) != queries:
        raise ValueError(
            f"exclude has {len(sizes)} lists of ids, but there are {queries} queries. Pass one "
            "list for each, or a flat one for all."
        )
    return Exclusions(column.flat(), np.repeat(np.arange(queries), sizes))


class _Barred:
    """Says which pairs of a query and a handle are excluded."""

    def __init__(self, catalog: Catalog, exclusions: Exclusions | None) -> None:
        self._from_all = catalog.handles_of(catalog.padding_keys())
        self._handles = NO_IDS
        self._pairs = NO_IDS
        if exclusions is None:
            return
        space = catalog.store.space
        column = space.converted(exclusions.ids)
        check_kind(column.values[column.mask], column.kind, space.kind)
        handles = catalog.handles_of(column.keys())
        if exclusions.queries is None:
            self._from_all = np.append(self._from_all, handles)
        else:
            self._handles, ranks = np.unique(handles, return_inverse=True)
            self._pairs = np.sort(exclusions.queries[column.mask] * len(self._handles) + ranks)

    def among(self, queries: ndarray, handles: ndarray) -> ndarray:
        barred = np.isin(handles, self._from_all)
        if not len(self._pairs):
            return barred
        ranks, is_named = _find(self._handles, handles)
        return barred | (is_named & _find(self._pairs, queries * len(self._handles) + ranks)[1])


def _find(sorted_values: ndarray, sought: ndarray) -> tuple[ndarray, ndarray]:
    """Give the place of each sought value, and whether it is there."""
    places = np.searchsorted(sorted_values, sought).clip(max=len(sorted_values) - 1)
    return places, sorted_values[places] == sought


class Best(NamedTuple):
    """Each query's highest scores in falling order, and their ids' keys: both ``[queries, k]``."""

    scores: ndarray
    keys: ndarray


def product(queries: ndarray, rows: ndarray) -> ndarray:
    return queries @ rows.T


def top_k(
    catalog: Catalog,
    queries: ndarray,
    k: int,
    exclusions: Exclusions | None,
    product: Product,
    threads: Threads,
) -> Best:
    """Rank the rows block by block. Equal scores go by their handles, and NaN comes last."""
    store = catalog.store
    refuse_shards(store)
    listing = store.listing()
    barred = _Barred(catalog, exclusions)
    padding = catalog.padding_keys()
    padding_rows = int(store.get(padding)[0].present.sum()) if len(padding) else 0
    k = max(min(k, len(listing) - padding_rows), 0)
    scores = np.empty((len(queries), k), np.float32)
    numbers = np.empty((len(queries), k), np.int64)
    for first in range(0, len(queries) if k else 0, _QUERIES_AT_ONCE):
        some = slice(first, first + _QUERIES_AT_ONCE)
        leaders = _Leaders(listing, barred, np.arange(len(queries))[some], k)
        ranking = _Ranking(catalog, listing, queries[some], product, threads)
        start = 0
        while start < len(listing):  # Blocks grow, so that only a few times k scores are of use.
            span = slice(start, start + max(min(_GROWTH * start, ranking.most_rows), k))
            leaders.offer(ranking.scores(span), start)
            start = span.stop
        scores[some] = leaders.scores
        numbers[some] = leaders.numbers
    return Best(scores, listing.keys(numbers.reshape(-1)).reshape(numbers.shape))


class _Ranking:
    """Gives some queries' scores. An id that has lost its row since the listing scores -inf."""

    def __init__(
        self,
        catalog: Catalog,
        listing: Listing,
        queries: ndarray,
        product: Product,
        threads: Threads,
    ) -> None:
        self._catalog = catalog
        self._listing = listing
        self._queries = queries
        self._product = product
        self._threads = threads
        self._table = catalog.store.local if len(queries) <= _FEW_QUERIES else None
        self._rows_to_copy = max(_BLOCK_FLOATS // catalog.store.dim, 1)
        self.most_rows = _BLOCK_SCORES // len(queries)

    def scores(self, span: slice) -> ndarray:
        if self._table is not None:
            max_norm = self._catalog.max_norm or 0
            scores = self._table.products(
                self._listing, span, self._queries, max_norm, self._threads
            )
            if scores is not None:
                return scores
        stop = min(span.stop, len(self._listing))
        blocks = []
        for start in range(span.start, stop, self._rows_to_copy):
            blocks.append(self._of_copied_rows(slice(start, min(start + self._rows_to_copy, stop))))
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, 1)

    def _of_copied_rows(self, span: slice) -> ndarray:
        store, _, max_norm = self._catalog
        with held:  # Other threads' lookups can then go on meanwhile.
            rows, present = store.read_listed(self._listing, span, self._threads)
        if max_norm is not None:
            rows *= max_norm / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), max_norm)
        scores = self._product(self._queries, rows)
        scores[:, ~present] = -np.inf
        return scores


class _Leaders:
    """Some queries' ``k`` best scores so far, and the numbers of their ids in the listing."""

    def __init__(self, listing: Listing, barred: _Barred, queries: ndarray, k: int) -> None:
        self._handles = listing.handles
        self._barred = barred
        self._k = k
        self.queries = queries
        self.scores = np.empty((len(queries), 0), np.float32)
        self.numbers = np.empty((len(queries), 0), np.int64)

    def offer(self, block: ndarray, start: int) -> None:
        """Take the scores of the ids from ``start`` on. The first block has at least ``k``."""
        is_first = not self.scores.size
        lowest = np.full((len(block), 1), -np.inf, "f4") if is_first else self.scores[:, -1:]
        places, columns = np.divmod(np.flatnonzero(~(block < lowest)), block.shape[1])
        scores = block[places, columns]
        numbers = start + columns
        if not is_first:  # A query of zeros ties with every row.
            last_handles = self._handles[self.numbers[:, -1]]
            is_tied = scores == lowest[places, 0]
            kept = ~(is_tied & (self._handles[numbers] > last_handles[places]))
            places, scores, numbers = places[kept], scores[kept], numbers[kept]
        if not len(scores):
            return
        is_barred = self._barred.among(self.queries[places], self._handles[numbers])
        scores[is_barred] = -np.inf
        self._merge(places, scores, numbers)

    def _merge(self, places: ndarray, scores: ndarray, numbers: ndarray) -> None:
        all_places = np.arange(len(self.queries))
        places = np.append(all_places.repeat(self.scores.shape[1]), places)
        scores = np.append(self.scores, scores)
        numbers = np.append(self.numbers, numbers)
        order = np.lexsort((self._handles[numbers], -scores, places))
        firsts = np.searchsorted(places[order], all_places)
        chosen = order[firsts[:, None] + np.arange(self._k)]
        self.scores = scores[chosen]
        self.numbers = numbers[chosen]
