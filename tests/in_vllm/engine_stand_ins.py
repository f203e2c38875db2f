"""PyTorch in the place of the compiled operations that vLLM's CPU engine needs.

vLLM's makers publish no wheel for CPUs, and the one for GPUs has all of its Python. These serve
one prompt, computed in one step, so they keep no cache.
"""

import torch
from torch.nn import functional
from vllm import _cpu_ops, _custom_ops
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors_embedding
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl


def gather_block_table_cpu(table, output, requests, *rest):
    output[0] = table[requests[0]]


def compute_slot_mapping_cpu(table, slots, requests, starts, positions, block_size, enabled, none):
    slots.fill_(none)
    if enabled:
        places = positions[: starts[1]]
        blocks = table[requests[0], places // block_size]
        slots[: len(places)] = blocks * block_size + places % block_size


def prepare_prefill_inputs_cpu(ids, next_tokens, requests, starts, tokens, lengths, computed):
    assert len(requests) == 1 and starts[1] == lengths[requests[0]] and not computed[requests[0]]
    ids[: starts[1]] = tokens[requests[0], : starts[1]]


def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    positions[: starts[1]] = torch.arange(starts[1])
    lengths.zero_()[0] = starts[1]


def prepare_mrope_positions_cpu(positions, prepared, deltas, requests, starts, *rest):
    positions[:, : starts[1]] = torch.arange(starts[1])


def combine_sampled_and_draft_tokens_cpu(ids, requests, sampled, starts, *rest):
    return starts[1:2].long() - 1


def gumbel_sample_cpu(logits, *rest):
    return logits.argmax(-1)


def nothing(*args, **kwargs):
    return None


def in_fp8(states, scale):
    return (states / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def embedding(ids, words, scales, width, bits):
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    codes = (words[ids][..., None] >> shifts & (1 << bits) - 1).flatten(1) - (1 << bits - 1)
    return codes * scales[ids].repeat_interleave(width // scales.shape[1], 1)


def attention(self, layer, query, key, value, cache, metadata, output, **options):
    assert self.alibi_slopes is None and not self.logits_soft_cap
    q, k, v = (each.transpose(0, 1).float() for each in (query, key, value))
    if self.kv_cache_dtype == "fp8":
        k, v = in_fp8(k, layer._k_scale_float), in_fp8(v, layer._v_scale_float)
    k, v = (each.repeat_interleave(self.num_queries_per_kv, 0) for each in (k, v))
    distance = torch.arange(len(query))[:, None] - torch.arange(len(query))
    hidden = (distance < 0) | (distance >= self.sliding_window) & (self.sliding_window > 0)
    scores = (q @ k.mT * self.scale).masked_fill(hidden, -torch.inf)
    if self.sinks is not None:
        scores = torch.cat(
            [scores, self.sinks.float()[:, None, None].expand(-1, len(query), 1)], -1
        )
    return output.copy_((scores.softmax(-1)[..., : len(query)] @ v).transpose(0, 1))


def gated_delta_rule(layer, metadata, mixed, b, a, output):
    """Yang et al., "Gated Delta Networks" (2024), a token at a time."""
    weight = layer.conv1d.weight.float()
    padded = functional.pad(mixed.float().T, (weight.shape[-1] - 1, 0))
    mixed = functional.silu(functional.conv1d(padded, weight, groups=len(weight))).T.contiguous()
    q, k, v = (each[0] for each in layer.rearrange_mixed_qkv(mixed))
    q, k = (
        functional.normalize(x, dim=-1).repeat_interleave(v.shape[1] // x.shape[1], 1)
        for x in (q, k)
    )
    decay = (-layer.A_log.float().exp() * functional.softplus(a.float() + layer.dt_bias)).exp()
    state = torch.zeros(v.shape[1], k.shape[2], v.shape[2])
    for token, rate in enumerate(b.float().sigmoid()):
        state *= decay[token, :, None, None]
        error = v[token] - torch.einsum("hk,hkv->hv", k[token], state)
        state += torch.einsum("hk,hv,h->hkv", k[token], error, rate)
        output[token] = torch.einsum("hk,hkv->hv", q[token], state) / q.shape[-1] ** 0.5


def topk_softmax(weights, experts, places, logits, renormalize, *rest, **options):
    values, indices = logits.float().softmax(-1).topk(weights.shape[1])
    weights.copy_(values / values.sum(-1, keepdim=True) if renormalize else values)
    experts.copy_(indices)


def install():
    # On x86 it wants a build of Triton that is not published, and elsewhere it goes without.
    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    registry._run_in_subprocess = lambda function: function()  # That would import vLLM again.
    torch.ops._C.init_cpu_memory_env = nothing
    for name, function in list(globals().items()):
        if name.endswith("_cpu"):
            setattr(_cpu_ops, name, function)
    _cpu_ops.post_update_cpu = _cpu_ops.cpu_attn_get_scheduler_metadata = nothing
    _custom_ops.topk_softmax = topk_softmax
    compressed_tensors_embedding._dequant_gather_triton = embedding
    # Its own kernels would want AVX-512 for a cache in FP8.
    cpu_attn._get_attn_isa = lambda *args: "vec"
    cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = lambda dtype: True
    CPUAttentionBackendImpl.forward = attention
    CPUAttentionBackendImpl.do_kv_cache_update = nothing
    gdn_attention._cpu_gdn_attention_nonspec = gated_delta_rule
    # With AVX-512 BF16 it would pack that convolution's weight for a kernel of its own.
    _cpu_ops.causal_conv1d_weight_pack = lambda weight: weight[:, None]
