import pytest
import tensorflow as tf
from graphs import Graph
from rig import zeros_table


@pytest.fixture
def graph_mode():
    with tf.Graph().as_default():
        yield


@pytest.fixture(params=["resource", "reference", "table"])
def graph(request, graph_mode):
    if request.param == "table":
        return Graph(zeros_table())
    return Graph(use_resource=request.param == "resource")
