"""The graphs that OpenVINO's CPU plugin turns into its fused attention nodes.

In a chain, each attention's output is the next one's queries. A model's first output is the first
attention's.
"""

from collections.abc import Callable

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino._offline_transformations import paged_attention_transformation
from openvino.op.util import Variable, VariableInfo

from workloads import Workload

CACHES = ["keys", "values"]


class Graph:
    def __init__(self, workload: Workload, real: ov.Type) -> None:
        self.workload = workload
        self.real = real
        self.parameters: list[ov.Node] = []
        self.sinks: list[ov.Node] = []

    def input(self, name: str, shape: list[int], element: ov.Type | None = None) -> ov.Node:
        """An extent of -1 is dynamic."""
        parameter = ops.parameter(shape, self.real if element is None else element, name=name)
        parameter.output(0).set_names({name})
        self.parameters.append(parameter)
        return parameter

    def cached(self, name: str, initial: ov.Node, new: ov.Node, beams: ov.Node) -> ov.Node:
        """Appends to a state and repeats its heads, in the pattern of an exported model."""
        work = self.workload
        info = VariableInfo()
        info.variable_id, info.data_type = name, self.real
        info.data_shape = ov.PartialShape([-1, work.kv_heads, -1, work.dim])
        variable = Variable(info)
        past = ops.gather(ops.read_value(initial, variable), beams, np.int32(0))
        present = ops.concat([past, new], axis=2)
        self.sinks.append(ops.assign(present, variable))
        if work.group == 1:
            return present
        repeats = np.array([1, 1, work.group, 1, 1], np.int32)
        repeated = ops.broadcast(
            ops.unsqueeze(present, np.int32(2)), repeats, None, "BIDIRECTIONAL"
        )
        return ops.reshape(repeated, np.array([0, work.query_heads, -1, work.dim], np.int32), True)

    def model(self, queries: ov.Node, attend: Callable[[ov.Node, int], ov.Node]) -> ov.Model:
        chain = self.workload.chain
        results = []
        for i in range(chain):
            queries = attend(queries, i)
            if i in (0, chain - 1):
                results.append(ops.result(queries))
        return ov.Model(results, self.sinks, self.parameters)


def stateless(work: Workload, real: ov.Type) -> ov.Model:
    """Takes [sequence][head][token][dim], with folded queries."""
    graph = Graph(work, real)
    queries, keys, values = (
        graph.input(name, [work.sequences, work.kv_heads, rows, work.dim])
        for name, rows in [("queries", work.group), ("keys", work.tokens), ("values", work.tokens)]
    )
    return graph.model(queries, lambda x, _: ops.scaled_dot_product_attention(x, keys, values))


def stateful(work: Workload, real: ov.Type) -> ov.Model:
    """Takes [sequence][head][token][dim]: the new tokens, and a past that fills a fresh state."""
    graph = Graph(work, real)
    queries = graph.input("queries", [-1, work.query_heads, -1, work.dim])
    shape = [-1, work.kv_heads, -1, work.dim]
    rows = {name: (graph.input(f"past_{name}", shape), graph.input(name, shape)) for name in CACHES}
    beams = graph.input("beam_idx", [-1], ov.Type.i32)

    def attend(queries: ov.Node, i: int) -> ov.Node:
        keys, values = (graph.cached(f"{name}.{i}", *rows[name], beams) for name in CACHES)
        return ops.scaled_dot_product_attention(queries, keys, values, causal=True)

    return graph.model(queries, attend)


def paged(work: Workload, real: ov.Type) -> ov.Model:
    """Takes the new tokens as [token][1][head][dim], pools of pages, and block tables."""
    graph = Graph(work, real)
    queries = graph.input("queries", [-1, 1, work.query_heads, work.dim])
    new = {name: graph.input(name, [-1, 1, work.kv_heads, work.dim]) for name in CACHES}
    empty = ov.op.Constant(ov.Tensor(real, [1, work.kv_heads, 0, work.dim]))
    beams = graph.input("beam_idx", [-1], ov.Type.i32)
    # The transformation expects a language model's inputs.
    mask = graph.input("attention_mask", [-1, 1, -1, -1])
    for name in ("input_ids", "position_ids"):
        graph.input(name, [-1, -1], ov.Type.i64)

    def swap(rows: ov.Node) -> ov.Node:
        """The transformation adds the inverse, so that nothing is transposed in the end."""
        return ops.transpose(rows, np.array([0, 2, 1, 3], np.int32))

    def attend(queries: ov.Node, i: int) -> ov.Node:
        keys, values = (
            graph.cached(f"{name}.{i}", empty, swap(new[name]), beams) for name in CACHES
        )
        return swap(ops.scaled_dot_product_attention(swap(queries), keys, values, mask))

    model = graph.model(queries, attend)
    paged_attention_transformation(model)
    return model
