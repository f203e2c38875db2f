"""Writes models of transformers as GGUF files that llama.cpp runs."""

import json
import re

import gguf
import tokenizers
import torch
import transformers

CONTEXT = 64
ARCHITECTURES = {
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "gemma": gguf.MODEL_ARCH.GEMMA,
    "phi3": gguf.MODEL_ARCH.PHI3,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}


def byte_tokenizer():
    """With one merge, since llama.cpp wants some."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: i for i, token in enumerate([*letters, "th", "<|endoftext|>"])}
    return transformers.GPT2Tokenizer(vocab=vocabulary, merges=[("t", "h")])


def small(kind, width=256, blocks=2, **changes):
    torch.manual_seed(0)
    ends = {"vocab_size": 258, "bos_token_id": 257, "eos_token_id": 257, "initializer_range": 0.04}
    if kind == "gpt2":
        sizes = {"n_embd": width, "n_inner": 256, "n_layer": blocks, "n_head": 4}
        sizes |= {"n_positions": CONTEXT}
        config = transformers.GPT2Config(**ends | sizes | changes)
    else:
        sizes = {"hidden_size": width, "intermediate_size": 256, "num_hidden_layers": blocks}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": width // 4}
        if kind in ("mixtral", "qwen3_moe"):
            sizes |= {
                "num_local_experts": 4,
                "num_experts_per_tok": 2,
                "moe_intermediate_size": 256,
            }
        sizes |= (
            {"pad_token_id": None, "original_max_position_embeddings": CONTEXT}
            if kind == "phi3"
            else {}
        )
        sizes |= {"max_position_embeddings": CONTEXT}
        config = transformers.AutoConfig.for_model(kind, **ends | sizes | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if re.search(r"(norm|ln_\w)\.weight", name):
            parameter.data = torch.randn_like(parameter).mul(0.5).exp() - int(kind == "gemma")
        elif name.endswith("bias"):
            parameter.data = torch.randn_like(parameter) / 10
    return model


def _interleaved(weight, heads):
    """llama.cpp rotates neighbouring channels, and transformers those half a head apart."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def _tensors(model, architecture):
    config = model.config
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        weight, block = weight.detach(), re.search(r"\.(\d+)\.", name)
        if name.endswith("experts.gate_up_proj"):
            for part, stack in zip(("gate", "up"), weight.chunk(2, 1), strict=True):
                yield f"blk.{block[1]}.ffn_{part}_exps.weight", stack
            continue
        if name.endswith("experts.down_proj"):
            yield f"blk.{block[1]}.ffn_down_exps.weight", weight
            continue
        if re.search(r"\.c_\w+\.weight", name):
            weight = weight.T
        if config.model_type == "gemma" and "norm" in name:
            weight = weight + 1
        if architecture == gguf.MODEL_ARCH.LLAMA and (projection := re.search("([qk])_proj", name)):
            is_query = projection[1] == "q"
            weight = _interleaved(
                weight, config.num_attention_heads if is_query else config.num_key_value_heads
            )
        yield names.get_name(name, try_suffixes=(".weight", ".bias")), weight


def _add_keys(writer, config, tokenizer):
    writer.add_name("a test's model")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        writer.add_rope_dimension_count(config.hidden_size // config.num_attention_heads)
        writer.add_vocab_size(config.vocab_size)
    if config.model_type == "phi3":
        writer.add_sliding_window(0)
    if config.model_type in ("mixtral", "qwen3_moe"):
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    known = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    tokens = [token or f"[PAD{number}]" for number, token in enumerate(known)]
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    special = set(tokenizer.all_special_tokens)
    kinds = (gguf.TokenType.NORMAL, gguf.TokenType.CONTROL)
    writer.add_token_types([kinds[token in special] for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write(model, path, tokenizer=None, dtype=torch.float16, alignment=None):
    architecture = ARCHITECTURES[model.config.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    if alignment:
        writer.add_custom_alignment(alignment)
    _add_keys(writer, model.config, tokenizer or byte_tokenizer())
    for name, weight in _tensors(model, architecture):
        if weight.ndim == 1 or "gate_inp" in name or "position" in name:
            writer.add_tensor(name, weight.float().contiguous().numpy())
        elif dtype == torch.bfloat16:
            data = weight.to(dtype).contiguous().view(torch.uint8).numpy()
            writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, weight.to(dtype).contiguous().numpy())
    finish(writer)
    return path


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def keys_in(path):
    fields = gguf.GGUFReader(path).fields.values()
    return {each.name: each.contents() for each in fields if not each.name.startswith("GGUF.")}


def values_in(path):
    tensors = gguf.GGUFReader(path).tensors
    return {each.name: gguf.dequantize(each.data, each.tensor_type) for each in tensors}
