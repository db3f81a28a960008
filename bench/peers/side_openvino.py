"""OpenVINO's CPU plugin: paged, stateful and stateless attention."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, product

import ml_dtypes
import numpy as np
import openvino as ov

import openvino_models as models
from inputs import Array, Inputs, swap_heads
from side import Job, Side, Step

PAGE = 32  # tokens; the plugin has no other size
VERSION = ov.get_version().split("-")[0]

Tensors = dict[str, ov.Tensor]


class Compiled:
    """A compiled model, which converts arrays to and from the type that it computes in."""

    def __init__(self, job: Job) -> None:
        config = job.config
        self.real = ov.Type.bf16 if config.bf16_compute else ov.Type.f32
        self.dtype = ml_dtypes.bfloat16 if config.bf16_compute else np.float32
        properties = {
            "PERFORMANCE_HINT": "LATENCY",
            "NUM_STREAMS": "1",
            "INFERENCE_NUM_THREADS": str(job.threads),
            "INFERENCE_PRECISION_HINT": self.real.get_type_name(),
            "KEY_CACHE_PRECISION": config.cache,
            "VALUE_CACHE_PRECISION": config.cache,
        }
        if config.by_token:
            properties["KEY_CACHE_QUANT_MODE"] = "BY_TOKEN"
        model = getattr(models, config.method)(job.workload, self.real)
        self.model = ov.Core().compile_model(model, "CPU", properties)

    def require_fused(self, node_type: str) -> None:
        nodes = self.model.get_runtime_model().get_ops()
        types = {node.get_rt_info()["layerType"].astype(str) for node in nodes}
        if node_type not in types or types & {"Concatenation", "Broadcast", "Transpose"}:
            raise RuntimeError(f"attention was not fused: the nodes are {sorted(types)}")

    def tensor(self, array: Array) -> ov.Tensor:
        tensor = ov.Tensor(self.real, array.shape)
        tensor.data.view(self.dtype)[...] = array
        return tensor

    def tensors(self, arrays: list[Array]) -> Tensors:
        return dict(zip(Inputs._fields, map(self.tensor, arrays), strict=True))

    def request(self, tensors: Tensors) -> ov.InferRequest:
        return bind(self.model.create_infer_request(), tensors)

    def output(self, request: ov.InferRequest) -> Array:
        step(request)()
        return np.array(request.get_output_tensor(0).data.view(self.dtype), np.float32)


def bind(request: ov.InferRequest, tensors: Tensors) -> ov.InferRequest:
    for name, tensor in tensors.items():
        request.set_tensor(name, tensor)
    return request


def step(request: ov.InferRequest) -> Step:
    return partial(request.infer, share_outputs=True)


def integers(**arrays: Array | int) -> Tensors:
    return {name: ov.Tensor(np.array(array, np.int32)) for name, array in arrays.items()}


def stateless(job: Job) -> Side:
    work, compiled = job.workload, Compiled(job)
    queries = job.inputs.queries.reshape(work.sequences, work.kv_heads, work.group, work.dim)
    arrays = [queries, *map(swap_heads, job.inputs[1:])]
    requests = [compiled.request(compiled.tensors(arrays)) for _ in range(job.layers)]
    return Side(VERSION, compiled.output(requests[-1]), cycle(map(step, requests)), work.chain)


def stateful(job: Job) -> Side:
    if job.workload.tokens > 64:
        # Each attention in a chain has its own state, and many long ones would not stay hot.
        job = replace(job, workload=replace(job.workload, chain=1))
    work, compiled = job.workload, Compiled(job)
    compiled.require_fused("ScaledDotProductAttention")
    new = compiled.tensors([swap_heads(array[:, -work.queries :]) for array in job.inputs])
    new |= integers(beam_idx=np.arange(work.sequences))
    requests = [compiled.request(new) for _ in range(job.layers)]

    def past(length: int) -> Tensors:
        arrays = {name: getattr(job.inputs, name)[:, :length] for name in models.CACHES}
        return {f"past_{name}": compiled.tensor(swap_heads(x)) for name, x in arrays.items()}

    def restart(request: ov.InferRequest, tensors: Tensors) -> ov.InferRequest:
        """The next call fills the state from its inputs. Setting a 4-bit state directly crashes."""
        request.reset_state()
        return bind(request, tensors)

    def prefill_steps() -> Iterator[Step]:
        while True:
            yield from (step(restart(request, past(0))) for request in requests)

    def decode_steps() -> Iterator[Step]:
        """Each call adds a token, so the lengths sweep a narrow range around the workload's."""
        reach = max(5, work.tokens // 50)
        start = past(work.tokens - reach - 3)
        while True:
            for request in requests:
                step(restart(request, start))()
                step(bind(request, past(0)))()  # may move the state to a larger buffer
            yield from map(step, requests * (2 * reach + 1))

    output = swap_heads(compiled.output(restart(requests[-1], past(work.tokens - work.queries))))
    return Side(VERSION, output, prefill_steps() if work.is_prefill else decode_steps(), work.chain)


def paged(job: Job) -> Side:
    work, compiled = job.workload, Compiled(job)
    compiled.require_fused("PagedAttention")
    past = work.tokens - work.queries
    pages = -(-work.tokens // PAGE)  # of each sequence

    def new_pool(name: str) -> ov.Tensor:
        port = compiled.model.input(f"{name}.0")  # the plugin has chosen its type and shape
        page_shape = [extent.get_length() for extent in list(port.get_partial_shape())[1:]]
        pool = ov.Tensor(port.get_element_type(), [work.sequences * pages, *page_shape])
        pool.data[...] = 0
        return pool

    def make_request(arrays: list[Array], pools: Tensors, tables: Tensors) -> ov.InferRequest:
        rows = compiled.tensors([array.reshape(-1, 1, *array.shape[-2:]) for array in arrays])
        shared = {f"{name}.{i}": pool for name, pool in pools.items() for i in range(work.chain)}
        return compiled.request(rows | shared | tables)

    layers = [
        {name: new_pool(name) for name in ("key_cache", "value_cache")} for _ in range(job.layers)
    ]
    # Only the operator can encode its cache. With each page posing as a sequence, that costs no
    # attention over the past.
    for sequence, first in product(range(work.sequences), range(0, past, 32 * PAGE)):
        keys, values = (x[sequence, first : min(first + 32 * PAGE, past)] for x in job.inputs[1:])
        starts = np.arange(0, len(keys), PAGE)
        tables = integers(
            past_lens=np.zeros_like(starts),
            subsequence_begins=np.append(starts, len(keys)),
            block_indices=sequence * pages + (first + starts) // PAGE,
            block_indices_begins=np.arange(len(starts) + 1),
            max_context_len=PAGE,
        )
        queries = np.zeros((len(keys), work.query_heads, work.dim), np.float32)
        step(make_request([queries, keys, values], layers[0], tables))()
    for layer, name in product(layers[1:], layers[0]):
        layer[name].data[...] = layers[0][name].data

    tables = integers(
        past_lens=np.full(work.sequences, past),
        subsequence_begins=np.arange(work.sequences + 1) * work.queries,
        block_indices=np.arange(work.sequences * pages),
        block_indices_begins=np.arange(work.sequences + 1) * pages,
        max_context_len=work.tokens,
    )
    new = [array[:, -work.queries :] for array in job.inputs]
    requests = [make_request(new, layer, tables) for layer in layers]
    return Side(VERSION, compiled.output(requests[-1]), cycle(map(step, requests)), work.chain)


def prepare(job: Job) -> Side:
    return {"stateless": stateless, "stateful": stateful, "paged": paged}[job.config.method](job)
