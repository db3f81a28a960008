"""ONNX Runtime: GroupQueryAttention on a cache that it updates in place, or MultiHeadAttention."""

import os
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np
import onnxruntime
from onnx import helper

from inputs import Array, swap_heads
from side import Job, Side

CACHES = ["keys", "values"]


class Operator(NamedTuple):
    name: str
    inputs: list[str]  # after the queries; an empty name is an input that is left out
    attributes: dict[str, int | str]
    arrays: dict[str, Array]


def quantize(array: Array, bits: int) -> tuple[Array, Array]:
    """Codes, and a scale for each channel that is fitted to these very values."""
    largest = np.maximum(array.max(axis=(0, 1)), -array.min(axis=(0, 1)))
    scales = largest / np.float32(2 ** (bits - 1) - 1)
    codes = np.stack([np.rint(sequence / scales).astype(np.int8) for sequence in array])
    if bits == 4:
        nibbles = (codes + 8).view(np.uint8)
        codes = nibbles[..., ::2] | (nibbles[..., 1::2] << 4)
    return codes, scales[None, :, None]


def group_query_attention(job: Job) -> Operator:
    work, bits = job.workload, job.config.bits
    real = np.float16 if bits == 16 else np.float32
    past = work.tokens - work.queries

    def new_rows(array: Array) -> Array:
        return array[:, -work.queries :].reshape(work.sequences, work.queries, -1).astype(real)

    arrays = {
        "queries": new_rows(job.inputs.queries),
        "last_positions": np.full(work.sequences, work.tokens - 1, np.int32),
        "length": np.array([work.tokens], np.int32),
    }
    for name, array in zip(CACHES, job.inputs[1:], strict=True):
        arrays[f"new_{name}"] = new_rows(array)
        if bits < 16:
            array, arrays[f"{name}_scales"] = quantize(array, bits)
        shape = (work.sequences, work.kv_heads, work.capacity, array.shape[-1])
        arrays[name] = np.zeros(shape, array.dtype if bits < 16 else real)
        arrays[name][:, :, :past] = swap_heads(array[:, :past])

    inputs = ["new_keys", "new_values", *CACHES, "last_positions", "length"]
    attributes: dict[str, int | str] = {
        "num_heads": work.query_heads,
        "kv_num_heads": work.kv_heads,
    }
    if bits < 16:
        inputs += [""] * 5 + ["keys_scales", "values_scales"]
        attributes |= dict.fromkeys(["k_quant_type", "v_quant_type"], "PER_CHANNEL")
        attributes["kv_cache_bit_width"] = bits
    return Operator("GroupQueryAttention", inputs, attributes, arrays)


def multi_head_attention(job: Job) -> Operator:
    """Always folded: the queries are [sequence][head of the group][KV head and dim]."""
    work = job.workload
    queries = job.inputs.queries.reshape(work.sequences, work.kv_heads, work.group, work.dim)
    arrays = {
        "queries": swap_heads(queries).reshape(work.sequences, work.group, -1),
        "keys": swap_heads(job.inputs.keys),
        "values": swap_heads(job.inputs.values),
    }
    return Operator("MultiHeadAttention", CACHES, {"num_heads": work.kv_heads}, arrays)


def make_session(
    job: Job, operator: Operator, outputs: dict[str, str]
) -> onnxruntime.InferenceSession:
    def describe(name: str, like: str) -> object:
        array = operator.arrays[like]
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, element, [None] * array.ndim)

    nodes = [
        helper.make_node(
            operator.name,
            [f"output.{i - 1}" if i else "queries", *operator.inputs],
            [f"output.{i}", *(f"{name}.{i}" for name in CACHES if job.config.appends)],
            domain="com.microsoft",
            **operator.attributes,
        )
        for i in range(job.workload.chain)
    ]
    graph = helper.make_graph(
        nodes,
        "attention",
        [describe(name, name) for name in operator.arrays],
        [describe(name, like) for name, like in outputs.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)

    os.environ["ORT_GQA_DISABLE_FLASH_ATTENTION"] = str(int(job.config.method == "gqa-no-flash"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def owned_copy(array: Array) -> onnxruntime.OrtValue:
    """ONNX Runtime aligns its own memory to cache lines, and NumPy does not."""
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type)
    value.update_inplace(np.ascontiguousarray(array))
    return value


def prepare(job: Job) -> Side:
    onnxruntime.disable_telemetry_events()
    work, appends = job.workload, job.config.appends
    operator = group_query_attention(job) if appends else multi_head_attention(job)
    # Each output, with the input whose shape it has.
    outputs = {f"output.{i}": "queries" for i in (0, work.chain - 1)}
    if appends:
        outputs |= {f"{name}.{i}": name for name in CACHES for i in range(work.chain)}
    session = make_session(job, operator, outputs)

    layers = []
    for _ in range(job.layers):
        binding = session.io_binding()
        values = {name: owned_copy(array) for name, array in operator.arrays.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for name, like in outputs.items():
            # Past and present are one buffer, or each call would copy the cache.
            values[name] = values[like] if like in CACHES else owned_copy(operator.arrays[like])
            binding.bind_ortvalue_output(name, values[name])
        layers.append(partial(session.run_with_iobinding, binding))

    layers[-1]()
    output = values["output.0"].numpy().copy()
    if not appends:
        output = swap_heads(output.reshape(work.sequences, work.group, work.kv_heads, work.dim))
    return Side(onnxruntime.__version__, output, cycle(layers), work.chain)
