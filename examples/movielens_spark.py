"""Train the MovieLens model from a Spark DataFrame's partitions (data: GroupLens Research).

Each Spark task is one worker. The first returns the trained model's state to the driver.
PySpark marks its two calls that hand partitions to a TorchDistributor as internal, so pin it.
"""

import argparse
import io
import os
import sys
from pathlib import Path

import movielens
import ratings
import torch
import torch.distributed as dist
from pyspark.ml.torch.distributor import TorchDistributor
from pyspark.sql import SparkSession


def train_partition(mean, steps):
    from pyspark.ml.torch.distributor import _get_spark_partition_data_loader

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    # The loader repeats a partition for ever, and each worker must take the same number of steps.
    count = steps * movielens.BATCH // dist.get_world_size()
    columns = next(iter(_get_spark_partition_data_loader(count, count, num_workers=0)))
    model = movielens.RatingModel(mean)
    movielens.train(model, *columns, steps, quiet=True)
    dist.destroy_process_group()
    torch.save(model.state_dict(), state := io.BytesIO())
    return state.getvalue()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--master", default="local-cluster[2,1,1024]")
parser.add_argument("--workers", default=2, type=int)
arguments = parser.parse_args()

os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
spark = (
    SparkSession.builder.master(arguments.master)
    .config("spark.ui.enabled", False)
    .config("spark.executorEnv.PYTHONPATH", str(Path(__file__).parent))
    .getOrCreate()
)
training, held_out = ratings.split()
frame = spark.createDataFrame(training[["userId", "movieId", "rating"]])
distributor = TorchDistributor(num_processes=arguments.workers, local_mode=False, use_gpu=False)
mean, steps = training.rating.mean(), len(training) // movielens.BATCH
state = distributor._train_on_dataframe(
    train_partition, frame.repartition(arguments.workers), mean, steps
)
spark.stop()

model = movielens.RatingModel(mean)
model.load_state_dict(torch.load(io.BytesIO(state), weights_only=True))
movielens.report(model, held_out)
