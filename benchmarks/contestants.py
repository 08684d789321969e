"""PyTorch training steps on a workload: gradpipe through its public API, and its peers."""

import numpy as np
import torch
from measure import THREADS, cycle
from workloads import fill, keys_of

from gradpipe import rules
from gradpipe.torch import (
    DynamicEmbedding,
    DynamicEmbeddingBag,
    DynamicEmbeddingCollection,
    Optimizer,
)

torch.set_num_threads(THREADS)


def layer_for(workload, filled=True, **options):
    if workload.tables > 1:
        layer = DynamicEmbeddingCollection(
            [f"f{i}" for i in range(workload.tables)], workload.dim, **options
        )
    elif workload.pooled:
        layer = DynamicEmbeddingBag(workload.dim, combiner="sum", **options)
    else:
        layer = DynamicEmbedding(workload.dim, **options)
    for table in (
        (layer.tables.values() if workload.tables > 1 else [layer.table]) if filled else ()
    ):
        fill(table, workload.rows)
    return layer


def stepper(forward, optimizer, workload):
    gradient = torch.from_numpy(workload.gradient())

    def step(ids):
        forward(ids).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    return step


def gradpipe_step(workload, layer, optimizer=torch.optim.Adagrad, processors=()):
    wrapper = Optimizer(optimizer(layer.parameters(), lr=0.01), processors, model=layer)
    return stepper(layer, wrapper, workload)


def gradpipe(workload, batches, optimizer=torch.optim.Adagrad, processors=(), **options):
    step = gradpipe_step(workload, layer_for(workload, **options), optimizer, processors)
    return cycle(step, torch.from_numpy(keys_of(batches)))


def rowwise(workload, batches):
    return gradpipe(workload, batches, torch.optim.SGD, rule=rules.RowwiseAdagrad(0.01))


def sparse_adam(workload, batches):
    kind, options = (
        (torch.nn.EmbeddingBag, {"mode": "sum"}) if workload.pooled else (torch.nn.Embedding, {})
    )
    layers = torch.nn.ModuleList(
        kind(workload.rows, workload.dim, sparse=True, **options) for _ in range(workload.tables)
    )

    def forward(ids):
        if workload.tables == 1:
            return layers[0](ids)
        return torch.stack([layer(ids[:, i]) for i, layer in enumerate(layers)], 1)

    optimizer = torch.optim.SparseAdam(layers.parameters(), lr=0.01)
    return cycle(stepper(forward, optimizer, workload), torch.from_numpy(batches))


def dense_adamw(workload, batches):
    """Of one unpooled table, with the fused optimizer, which is PyTorch's fastest on a CPU."""
    layer = torch.nn.Embedding(workload.rows, workload.dim)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.01, fused=True)
    return cycle(stepper(layer, optimizer, workload), torch.from_numpy(batches))


def fbgemm_layer(rows, dims):
    """Row-wise Adagrad, the one rule for which FBGEMM generates vector code.

    Its update is fused into its backward pass, its input is laid out for it beforehand, and its
    bounds checks are off.
    """
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    return ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, dim, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for dim in dims],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.01,
        bounds_check_mode=ops.BoundsCheckMode.NONE,
    )


def fbgemm(workload, batches):
    layer = fbgemm_layer(workload.rows, [workload.dim] * workload.tables)
    by_table = batches.transpose(0, 2, 1) if workload.tables > 1 else batches
    indices = torch.from_numpy(np.ascontiguousarray(by_table).reshape(len(batches), -1))
    offsets = torch.arange(0, indices.shape[1] + 1, workload.shape[1] if workload.pooled else 1)
    gradient = torch.from_numpy(workload.gradient()).flatten(1)
    return cycle(lambda ids: layer(ids, offsets).backward(gradient), indices)
