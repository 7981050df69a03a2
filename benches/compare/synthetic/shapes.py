"""Each model's metadata and tensors, as llama.cpp's converter names them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from gguf import GGMLQuantizationType as Format
from gguf import quantize

from .tensors import Tensor, floats
from .weights import DRIFT, Size, Weights, norm

Metadata = dict[str, Any]
TAPS = 4


class Shape(ABC):
    """The first `layers` of a model."""

    name: ClassVar[str]
    architecture: ClassVar[str]
    size: Size

    def __init__(self, layers: int | None, seed: int, mixers_only: bool) -> None:
        if mixers_only:
            self.size = replace(self.size, vocabulary=4096, experts=4, active=1, neurons=256, shared=256)
        self.layers, self.weights = layers or self.size.layers, Weights(self.size, seed)

    def metadata(self) -> Metadata:
        return {
            "block_count": self.layers,
            "context_length": 262_144,
            "embedding_length": self.size.hidden,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "expert_count": self.size.experts,
            "expert_used_count": self.size.active,
            "expert_feed_forward_length": self.size.neurons,
            "expert_shared_feed_forward_length": self.size.shared,
        }

    def tensors(self) -> list[Tensor]:
        layers = [tensor for layer in range(self.layers) for tensor in self.layer(layer, f"blk.{layer}")]
        return [*self.weights.ends(), *self.entrance("output", None), *layers]

    def entrance(self, norm_name: str, streams_name: str | None) -> Iterator[Tensor]:
        """What gives a block its input."""
        yield norm(f"{norm_name}_norm", self.size.hidden)

    @abstractmethod
    def layer(self, layer: int, block: str) -> Iterator[Tensor]: ...


class Qwen35(Shape):
    """Qwen3.6-35B-A3B"""

    name, architecture = "synthetic35b", "qwen35moe"
    size = Size(layers=40, hidden=2048, vocabulary=248_320, experts=256, active=8, neurons=512, shared=512)
    heads, kv_heads, head, interval = 16, 2, 256, 4
    key_heads, value_heads, state = 16, 32, 128

    def metadata(self) -> Metadata:
        return super().metadata() | {
            "full_attention_interval": self.interval,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head,
            "attention.value_length": self.head,
            "rope.freq_base": 1e7,
            "rope.dimension_count": self.head // 4,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": TAPS,
            "ssm.state_size": self.state,
            "ssm.group_count": self.key_heads,
            "ssm.time_step_rank": self.value_heads,
            "ssm.inner_size": self.value_heads * self.state,
        }

    def attention(self, layer: int, block: str) -> Iterator[Tensor]:
        weights, hidden, head = self.weights, self.size.hidden, self.head
        yield weights.matrix(f"{block}.attn_q", 2 * self.heads * head, hidden)
        yield weights.matrix(f"{block}.attn_k", self.kv_heads * head, hidden)
        yield weights.matrix(f"{block}.attn_v", self.kv_heads * head, hidden, format=weights.wide(layer))
        yield floats(f"{block}.attn_q_norm.weight", np.full(head, 2))
        yield norm(f"{block}.attn_k_norm", head)
        yield weights.matrix(f"{block}.attn_output", hidden, self.heads * head, gain=2.5 * weights.gains(layer))

    def delta_net(self, layer: int, block: str) -> Iterator[Tensor]:
        weights, hidden, heads = self.weights, self.size.hidden, self.value_heads
        values, channels = heads * self.state, (2 * self.key_heads + heads) * self.state
        yield weights.matrix(f"{block}.attn_qkv", channels, hidden, format=weights.wide(layer))
        yield weights.matrix(f"{block}.attn_gate", values, hidden)
        yield floats(f"{block}.ssm_conv1d.weight", weights.rng.normal(0, TAPS**-0.5, (channels, TAPS)))
        yield weights.matrix(f"{block}.ssm_alpha", heads, hidden)
        yield weights.matrix(f"{block}.ssm_beta", heads, hidden)
        yield floats(f"{block}.ssm_a", -np.geomspace(0.02, 2, heads))
        yield floats(f"{block}.ssm_dt.bias", np.zeros(heads))
        yield norm(f"{block}.ssm_norm", self.state)
        yield weights.matrix(f"{block}.ssm_out", hidden, values, gain=1.7 * weights.gains(layer))

    def layer(self, layer: int, block: str) -> Iterator[Tensor]:
        hidden = self.size.hidden
        yield from self.entrance(f"{block}.attn", f"{block}.hc_attn")
        yield from (self.delta_net if (layer + 1) % self.interval else self.attention)(layer, block)
        yield from self.entrance(f"{block}.post_attention", f"{block}.hc_ffn")
        yield floats(f"{block}.ffn_gate_inp_shexp.weight", self.weights.rng.normal(0, hidden**-0.5, hidden))
        yield from self.weights.mixture(layer)


class FlashNext(Qwen35):
    """Qwen3.8-Flash-Next"""

    name, architecture = "flash-next", "qwen4exp"
    size = Size(layers=48, hidden=2560, vocabulary=248_320, experts=512, active=10, neurons=640, shared=640)
    heads, value_heads = 24, 48
    streams, rank, index_heads, index_head = 4, 320, 4, 128
    hashes, table_layer = 16, 1

    def rows_of_a_hash(self) -> int:
        """The table shrinks with the layers and the experts."""
        return 20_000_096 * self.layers * self.size.experts // (48 * 512)

    def metadata(self) -> Metadata:
        rows = self.rows_of_a_hash()
        return super().metadata() | {
            "hyper_connection.count": self.streams,
            "hyper_connection.low_rank": self.rank,
            "attention.indexer.head_count": self.index_heads,
            "attention.indexer.key_length": self.index_head,
            "attention.indexer.top_k": 2048,
            "attention.compress_ratios": [0 if (layer + 1) % self.interval else 4 for layer in range(self.layers)],
            "embedding_length_per_layer_input": self.size.hidden // self.hashes,
            "ple.layers": [self.table_layer],
            "ple.ngram_size": 3,
            "ple.heads_per_ngram": self.hashes // 2,
            "ple.conv_kernel": TAPS,
            "ple.eos_token_id": self.weights.words.stop,
            "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071], np.uint64),
            "ple.head_offsets": np.arange(self.hashes, dtype=np.uint64) * rows,
            "ple.head_vocab_sizes": rows - np.arange(self.hashes, dtype=np.uint64),
        }

    def entrance(self, norm_name: str, streams_name: str | None) -> Iterator[Tensor]:
        """The gates stay near their middle values, so that the streams act as one."""
        name, wide = streams_name or "output_hc", self.streams * self.size.hidden
        yield floats(f"{name}_norm.weight", np.full(wide, 2))
        yield self.weights.matrix(f"{name}_down", self.rank, wide)
        yield self.weights.matrix(f"{name}_up", wide, self.rank, gain=0.3)
        if streams_name:
            yield self.weights.matrix(f"{name}_inject", self.streams, wide, gain=0.3)

    def attention(self, layer: int, block: str) -> Iterator[Tensor]:
        yield from super().attention(layer, block)
        for part, heads in (("q", self.index_heads), ("k", 1)):
            yield self.weights.matrix(f"{block}.indexer.{part}_proj", heads * self.index_head, self.size.hidden)
            yield norm(f"{block}.indexer.{part}_norm", self.index_head)

    def layer(self, layer: int, block: str) -> Iterator[Tensor]:
        if layer == self.table_layer:
            weights, hidden, wide = self.weights, self.size.hidden, self.streams * self.size.hidden
            rows, width = self.hashes * self.rows_of_a_hash(), hidden // self.hashes
            yield weights.matrix("per_layer_token_embd", rows, width, gain=width**0.5)
            yield weights.matrix(f"{block}.ple_key", wide, hidden)
            yield weights.matrix(f"{block}.ple_value", hidden, hidden, gain=DRIFT)
            yield from (norm(f"{block}.ple_norm_{part}", wide) for part in ("key", "query", "conv"))
            yield floats(f"{block}.ple_conv1d.weight", weights.rng.normal(0, DRIFT, (wide, TAPS)))
        yield from super().layer(layer, block)


class GlmFlash(Shape):
    """GLM-4.7-Flash"""

    name, architecture = "glm-flash", "deepseek2"
    size = Size(layers=47, hidden=2048, vocabulary=154_880, experts=64, active=4, neurons=1536, shared=1536)
    heads, query_rank, rank, key, rope, value = 20, 768, 512, 192, 64, 256

    def dense(self) -> int:
        return 10240 if self.size.experts == GlmFlash.size.experts else self.size.neurons

    def metadata(self) -> Metadata:
        return super().metadata() | {
            "context_length": 202_752,
            "feed_forward_length": self.dense(),
            "leading_dense_block_count": 1,
            "attention.head_count": self.heads,
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": self.query_rank,
            "attention.kv_lora_rank": self.rank,
            "attention.key_length": self.rank + self.rope,
            "attention.value_length": self.rank,
            "attention.key_length_mla": self.key + self.rope,
            "attention.value_length_mla": self.value,
            "rope.freq_base": 1e6,
            "rope.dimension_count": self.rope,
            "expert_gating_func": 2,
            "expert_shared_count": 1,
            "expert_weights_scale": 1.8,
            "expert_weights_norm": True,
        }

    def layer(self, layer: int, block: str) -> Iterator[Tensor]:
        weights, hidden, heads = self.weights, self.size.hidden, self.heads
        yield norm(f"{block}.attn_norm", hidden)
        yield weights.matrix(f"{block}.attn_q_a", self.query_rank, hidden)
        yield norm(f"{block}.attn_q_a_norm", self.query_rank)
        yield weights.matrix(f"{block}.attn_q_b", heads * (self.key + self.rope), self.query_rank, gain=2)
        yield weights.matrix(f"{block}.attn_kv_a_mqa", self.rank + self.rope, hidden)
        yield norm(f"{block}.attn_kv_a_norm", self.rank)
        yield weights.matrix(f"{block}.attn_k_b", heads, self.rank, self.key, gain=(self.key / self.rank) ** 0.5)
        yield weights.matrix(f"{block}.attn_v_b", heads, self.value, self.rank)
        yield weights.matrix(f"{block}.attn_output", hidden, heads * self.value, gain=1.25 * weights.gains(layer))
        yield norm(f"{block}.ffn_norm", hidden)
        if layer == 0:
            yield from (weights.matrix(f"{block}.ffn_{part}", self.dense(), hidden) for part in ("gate", "up"))
            yield weights.matrix(f"{block}.ffn_down", hidden, self.dense(), gain=DRIFT, format=weights.wide(layer))
        else:
            yield floats(f"{block}.exp_probs_b.bias", np.zeros(self.size.experts))
            yield from weights.mixture(layer)


class GlmFlashWithHead(GlmFlash):
    """GLM-4.7-Flash, with a drafting head that passes an embedding on and so is always right"""

    name = "glm-flash-right-head"

    def metadata(self) -> Metadata:
        return super().metadata() | {"block_count": self.layers + 1, "nextn_predict_layers": 1}

    def projection(self, name: str, hidden: int) -> Tensor:
        rows = quantize(np.eye(hidden, 2 * hidden, dtype=np.float32), Format.Q8_0)
        return Tensor(f"{name}.weight", Format.Q8_0, (hidden, 2 * hidden), lambda indices: rows[indices])

    def tensors(self) -> list[Tensor]:
        block, hidden = f"blk.{self.layers}", self.size.hidden
        norms = [norm(f"{block}.nextn.{part}", hidden) for part in ("enorm", "hnorm", "shared_head_norm")]
        return [
            *super().tensors(),
            *self.layer(self.layers, block),
            *norms,
            self.projection(f"{block}.nextn.eh_proj", hidden),
        ]


class GlmFlashWithWrongHead(GlmFlashWithHead):
    """GLM-4.7-Flash, with a drafting head that is never right"""

    name = "glm-flash-wrong-head"

    def projection(self, name: str, hidden: int) -> Tensor:
        return self.weights.matrix(name, hidden, 2 * hidden)


class NemotronNano(Shape):
    """Nemotron 3 Nano"""

    name, architecture = "nemotron-nano", "nemotron_h_moe"
    size = Size(layers=52, hidden=2688, vocabulary=131_072, experts=128, active=6, neurons=1856, shared=3712)
    pattern = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
    heads, kv_heads, head = 32, 2, 128
    scan_heads, inner, groups, state = 64, 4096, 8, 128

    def metadata(self) -> Metadata:
        pattern = self.pattern[: self.layers]
        return super().metadata() | {
            "feed_forward_length": [self.size.neurons * (kind == "E") for kind in pattern],
            "attention.head_count": self.heads,
            "attention.head_count_kv": [self.kv_heads * (kind == "*") for kind in pattern],
            "attention.key_length": self.head,
            "attention.value_length": self.head,
            "attention.layer_norm_epsilon": 1e-6,
            "rope.scaling.finetuned": False,
            "ssm.conv_kernel": TAPS,
            "ssm.state_size": self.state,
            "ssm.group_count": self.groups,
            "ssm.inner_size": self.inner,
            "ssm.time_step_rank": self.scan_heads,
            "expert_shared_count": 1,
            "expert_weights_scale": 2.5,
            "expert_weights_norm": True,
        }

    def layer(self, layer: int, block: str) -> Iterator[Tensor]:
        weights, hidden, heads = self.weights, self.size.hidden, self.scan_heads
        yield norm(f"{block}.attn_norm", hidden)
        if self.pattern[layer] == "M":
            channels = self.inner + 2 * self.groups * self.state
            yield weights.matrix(f"{block}.ssm_in", self.inner + channels + heads, hidden)
            yield floats(f"{block}.ssm_conv1d.weight", weights.rng.normal(0, TAPS**-0.5, (channels, TAPS)))
            yield floats(f"{block}.ssm_conv1d.bias", np.zeros(channels))
            yield floats(f"{block}.ssm_dt.bias", np.zeros(heads))
            yield floats(f"{block}.ssm_a", -np.geomspace(0.02, 2, heads)[:, None])
            yield floats(f"{block}.ssm_d", np.ones((heads, 1)))
            yield norm(f"{block}.ssm_norm", self.groups, self.inner // self.groups)
            yield weights.matrix(f"{block}.ssm_out", hidden, self.inner, gain=weights.gains(layer))
        elif self.pattern[layer] == "*":
            for part, count in (("q", self.heads), ("k", self.kv_heads), ("v", self.kv_heads)):
                yield weights.matrix(f"{block}.attn_{part}", count * self.head, hidden)
            yield weights.matrix(f"{block}.attn_output", hidden, self.heads * self.head, gain=weights.gains(layer))
        else:
            yield floats(f"{block}.exp_probs_b.bias", np.zeros(self.size.experts))
            yield from weights.mixture(layer, ("up",))


SHAPES = {
    shape.name: shape for shape in (Qwen35, FlashNext, GlmFlash, GlmFlashWithHead, GlmFlashWithWrongHead, NemotronNano)
}
