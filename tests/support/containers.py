"""The same ids, in each of the ways that users hold a column. None is a missing value."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import tensorflow as tf
import torch

POOLS = {
    "int64": [-(2**63), -1, 0, 1, 2, 7, 2**40, 2**63 - 1],
    "small": [-1, 0, 1, 2, 7, 99, 2**40],
    "uint64": [0, 1, 7, 2**63, 2**64 - 1],
    "string": ["", "a", "a\0", "é", "68fd1e64", "twelve bytes", "thirteen byte", "long" * 40],
}


def random_ids(rng, kind, count, blanks=0):
    pool = POOLS[kind]
    return [None if rng.random() < blanks else pool[rng.integers(len(pool))] for _ in range(count)]


def arrow_type(kind):
    return pa.string() if kind == "string" else pa.uint64() if kind == "uint64" else pa.int64()


def objects(items):
    return np.fromiter(items, object, len(items))


def in_arrow(items, dtype):
    """Whole, as a slice that starts within a byte of flags, and in chunks."""
    cut = len(items) // 3
    return {
        f"{dtype}": pa.array(items, dtype),
        f"sliced {dtype}": pa.array([None, *items[:2], *items, None], dtype)[
            1 + len(items[:2]) : -1
        ],
        f"chunked {dtype}": pa.chunked_array([items[:cut], [], items[cut:]], dtype),
    }


def for_scalars(ids, kind):
    dtype, there = arrow_type(kind), np.array([id is not None for id in ids], bool)
    arrow, filler = pa.array(ids, dtype), "" if kind == "string" else 0
    plain = [filler if id is None else id for id in ids]
    pool = pa.array([*POOLS[kind], None], dtype)
    codes = [(*POOLS[kind], None).index(id) for id in ids]
    dense = objects(plain) if kind == "string" else np.array(plain, dtype.to_pandas_dtype())
    found = {
        "list": ids,
        "tuple": tuple(ids),
        "with NaN": [np.nan if id is None else id for id in ids],
        "with NA": pd.Series(objects([pd.NA if id is None else id for id in ids]), dtype=object),
        "NumPy objects": objects(ids),
        "masked": np.ma.array(dense, mask=~there),
        "pandas objects": pd.Series(objects(ids), np.arange(len(ids))[::-1], object),
        "pandas on Arrow": pd.Series(ids, dtype=pd.ArrowDtype(dtype)),
        "categorical": pd.Series(
            pd.Categorical.from_codes(
                np.where(there, codes, -1).astype(int), pd.Index(POOLS[kind], object)
            )
        ),
        "polars": pl.from_arrow(arrow),
        "polars objects": pl.Series(ids, dtype=pl.Object),
        "dictionary": arrow.dictionary_encode(),
        "a null in the dictionary": pa.DictionaryArray.from_arrays(pa.array(codes, "i1"), pool),
        "two dictionaries": pa.chunked_array(
            [a.dictionary_encode() for a in (arrow[:5], arrow[5:])]
        ),
        **in_arrow(ids, dtype),
    }
    if kind == "string":
        for other in (pa.large_string(), pa.string_view(), pa.binary(), pa.binary_view()):
            found |= in_arrow(ids, other)
        found["bytes"] = [None if id is None else id.encode() for id in ids]
        found["polars categorical"] = pl.Series(ids, dtype=pl.Categorical)
        found["polars enum"] = pl.Series(ids, dtype=pl.Enum(POOLS[kind]))
        found["NumPy strings"] = np.array(ids, np.dtypes.StringDType(na_object=None))
        return found | {name: pd.Series(ids, dtype=name) for name in ("str", "string[python]")}
    found["nullable"] = pd.Series(pd.arrays.IntegerArray(dense, ~there))
    if kind == "small":
        found["float64"] = pd.Series(ids, dtype="float64")
        found["polars float64"] = pl.Series(ids, dtype=pl.Float64)
    return found | ({"NumPy": dense, "pandas": pd.Series(dense)} if there.all() else {})


def for_lists(bags, kind):
    dtype = arrow_type(kind)
    arrow = pa.array(bags, pa.list_(dtype))
    found = {
        "list": bags,
        "pandas": pd.Series(objects(bags), dtype=object),
        "tuples": pd.Series(
            objects([np.nan if b is None else tuple(b) for b in bags]), dtype=object
        ),
        "pandas on Arrow": pd.Series(bags, dtype=pd.ArrowDtype(arrow.type)),
        "polars": pl.from_arrow(arrow),
        "polars objects": pl.Series(bags, dtype=pl.Object),
        "of a dictionary": pa.ListArray.from_arrays(
            arrow.offsets, arrow.values.dictionary_encode(), mask=arrow.is_null()
        ),
        "views out of order": pa.array(bags[::-1], pa.list_view(dtype)).take(
            pa.array(range(len(bags))[::-1], "i8")
        ),
    }
    for of in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view):
        found |= in_arrow(bags, of(dtype))
    if not any(None in bag for bag in bags if bag):
        found["arrays"] = arrow.to_pandas()
    return found


class Jagged:
    """The methods of TorchRec's ``JaggedTensor``. TorchRec needs another FBGEMM than ours."""

    def __init__(self, bags, weights=None):
        self.bags, self.weights = bags, weights

    def values(self):
        return torch.tensor([id for bag in self.bags for id in bag], dtype=torch.int64)

    def lengths(self):
        return torch.tensor(list(map(len, self.bags)), dtype=torch.int32)

    def weights_or_none(self):
        return self.weights and torch.tensor(self.weights)


class KeyedJagged:
    def __init__(self, **fields):
        self.to_dict, self.weights_or_none = lambda: fields, lambda: None


def in_tensors(front, ids, kind, lists):
    """Those of a framework's own containers that can hold these ids."""
    bags = ids if lists else [[] if id is None else [id] for id in ids]
    flat, sizes = [id for bag in bags for id in bag], list(map(len, bags))
    if None in flat or (front == "torch" and kind == "string"):
        return []
    whole = not lists and len(flat) == len(ids)
    if front == "torch":
        values = torch.tensor(flat, dtype=torch.uint64 if kind == "uint64" else torch.int64)
        nested = torch.nested.nested_tensor_from_jagged(
            values, torch.tensor(np.cumsum([0, *sizes]))
        )
        return [nested, *[Jagged(bags)] * (kind != "uint64"), *[values, values[:, None]] * whole]
    values = tf.constant(flat, {"small": "int64"}.get(kind, kind))
    ragged = tf.RaggedTensor.from_row_lengths(values, sizes)
    places = [(row, n) for row, size in enumerate(sizes) for n in range(size)]
    sparse = tf.SparseTensor(np.int64(places).reshape(-1, 2), values, [len(bags), max(sizes)])
    return [ragged, sparse, *[values, values[:, None]] * whole]
