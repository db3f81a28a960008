"""The plain records that calls take and return. The extension module reads their fields."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from ._tensors import Tensor

if TYPE_CHECKING:
    from ._config import CacheConfig

Integers = Sequence[int] | Tensor

PAGE_SIZES = tuple(1 << bits for bits in range(4, 17))  # in tokens: all that a view's page may have


@dataclass(slots=True, eq=False)
class Selection:
    """The only keys that each query reads, such as `select_keys` chooses.

    Attributes:
        entries: Integers as [query][count] or [query][KV head][count], in any order; -1 pads.
        block: Entry i stands for so many keys, from i * block on.
    """

    entries: Sequence[Integers] | Sequence[Sequence[Integers]] | Tensor
    block: int = 1


@dataclass(slots=True, eq=False)
class Weights:
    """Where to write the attention weights of some query heads.

    Attributes:
        out: Contiguous float32, as [query][chosen head][key]. It must cover every visible key.
        heads: The chosen query heads.
        first_key: The position of the first key in `out`.
    """

    out: Tensor
    heads: Integers
    first_key: int = 0


@dataclass(slots=True, eq=False)
class Request:
    """The work that a batch asks for on one sequence. Appending reads only the first two fields.

    Attributes:
        sequence: The sequence's id.
        queries: How many of the call's rows it takes. By default, an equal share of those left.
        position: The first query's position. The default is the sequence's length - queries.
        first_key: No query sees an earlier key.
        end_key: No query sees this key, or a later one.
        causal: Overrides the call's setting.
        bias: Floats or bools, as [query][head][key]. An axis of length 1 broadcasts.
        bias_first_key: The position of the first key in its bias, or in the call's.
        weights: Where to write its attention weights.
        parents: Makes the queries a draft tree: for each, an earlier query, or -1 for a root.
        selection: The only keys to read.
    """

    sequence: int = 0
    queries: int | None = None
    _: KW_ONLY
    position: int | None = None
    first_key: int = 0
    end_key: int | None = None
    causal: bool | None = None
    bias: Tensor | None = None
    bias_first_key: int = 0
    weights: Weights | None = None
    parents: Integers | None = None
    selection: Selection | None = None


@dataclass(slots=True, eq=False)
class Batch:
    """A request for each of the sequences 0, 1, 2 and so on, in place of a list of them.

    Attributes:
        query_starts: Each sequence's first row, and then the number of all rows.
        key_starts: The same for keys, if the sequences are packed one after another in a View of
            [token][head][dim]. A sequence's queries then see only its own keys.
    """

    query_starts: Integers
    key_starts: Integers | None = None


@dataclass(slots=True, eq=False)
class View:
    """Your own keys and values, which `attend` reads in place of a cache.

    Attributes:
        keys: [token][head][dim] for one sequence, or [sequence][head][token][dim].
        values: The same. Leave them out if they are the first `value_dim` dims of the keys (MLA),
            or if the keys are an indexer's.
        lengths: The tokens in each sequence. By default, all are as long as the token axis.
        tables: Page numbers as [sequence][page]. The tensors' first axis then counts pages.
    """

    keys: Tensor
    values: Tensor | None = None
    _: KW_ONLY
    value_dim: int | None = None
    lengths: Integers | None = None
    tables: Sequence[Integers] | Tensor | None = None


@dataclass(frozen=True, slots=True)
class PageBytes:
    """The bytes in one page of one layer. Each size is a multiple of `alignment`."""

    keys: int
    values: int
    alignment: int


@dataclass(slots=True, eq=False)
class PagedView:
    """Your own pages, in kvattn's formats. `paged_view` makes it, and has the other attributes.

    Attributes:
        lengths: The tokens in each sequence, with those of the step. Set it for each step.
        tables: Page numbers as [sequence][page], likewise. Those that no request reaches may hold
            anything.
    """

    _config_text: str
    keys: Tensor
    values: Tensor | None
    heads: int
    key_dim: int
    value_dim: int | None
    page_size: int
    lengths: Integers | None = None
    tables: Sequence[Integers] | Tensor | None = None

    @property
    def config(self) -> "CacheConfig":
        """The formats and layouts of its pages, with every choice spelled out."""
        from ._config import CacheConfig  # which needs the extension module, as that needs this

        return CacheConfig.parse(self._config_text)


@dataclass(frozen=True, slots=True)
class TokenMark:
    """Tokens whose keys depend on more than their ids, such as an image's.

    A reused prefix has all of them or none.

    Attributes:
        first: The position of the first of them.
        end: The position after the last.
        key: A 64-bit hash of what else they depend on. With 0, they and all later tokens are never
            reused.
    """

    first: int
    end: int
    key: int = 0


@dataclass(frozen=True)
class PromptInfo:
    """What `load_prompt` found.

    Attributes:
        length: The number of tokens that were loaded.
        model: The saved name of the model.
        tokens: All the saved ids, whether they matched or not.
        fingerprint: The saved hash of the model's weights, or 0 for none.
    """

    length: int
    model: str
    tokens: list[int]
    fingerprint: int = 0
