"""Runs in vLLM's environment. For each folder named on a line of its input, it has the engine
compute the tokens in FOLDER.tokens, writes FOLDER.result, and prints a line.
"""

import importlib
import os
import sys
import traceback
from collections import Counter
from contextlib import suppress

# No usage statistics, nothing but loopback, and one process with one thread.
os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CACHE_ROOT": os.getcwd(),
    "VLLM_CONFIG_ROOT": os.getcwd(),
}
replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # vLLM logs to its standard output.

sys.modules["triton"] = None  # PyTorch brings one for GPUs, which vLLM would try to use.

import engine_stand_ins  # noqa: E402
import product_stand_ins  # noqa: E402
import torch  # noqa: E402
from vllm import LLM, SamplingParams  # noqa: E402


def schemes_of(model):
    methods = (
        getattr(m, "scheme", None) or getattr(m, "quant_method", None) for m in model.modules()
    )
    return Counter(type(method).__name__ for method in methods if method is not None)


def compute(folder):
    tokens = torch.load(f"{folder}.tokens")
    engine = LLM(
        folder,
        dtype="bfloat16",
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
        max_model_len=256,
        max_num_seqs=1,
        kv_cache_memory_bytes=64 << 20,
        gpu_memory_utilization=0.02,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        language_model_only=True,
    )
    (model,) = engine.apply_model(lambda model: model)
    states = []
    model.register_forward_hook(lambda module, args, output: states.append(output.clone()))
    one_token = SamplingParams(temperature=0, max_tokens=1)
    engine.generate({"prompt_token_ids": tokens}, one_token, use_tqdm=False)
    with torch.inference_mode():
        logits = model.compute_logits(states[-1][: len(tokens)])
    attentions = engine.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    kv_scales = [
        [each._k_scale_float, each._v_scale_float]
        for each in attentions
        if getattr(each, "kv_cache_dtype", "") == "fp8"
    ]
    return {"logits": logits.float(), "schemes": dict(schemes_of(model)), "kv_scales": kv_scales}


def main():
    engine_stand_ins.install()
    product_stand_ins.install()
    for line in sys.stdin:
        folder = line.removesuffix("\n")
        # An engine leaves state behind, and importing vLLM takes longer than running one.
        if (child := os.fork()) == 0:
            try:
                result = compute(folder)
            except BaseException:
                result = {"error": traceback.format_exc()}
            torch.save(result | {"modules": list(sys.modules)}, f"{folder}.result")
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        for module in torch.load(f"{folder}.result")["modules"] if status == 0 else ():
            with suppress(Exception):  # Later engines then need not import it.
                importlib.import_module(module)
        print(status, file=replies, flush=True)


if __name__ == "__main__":
    main()
