"""Times a model's forward passes with and without calibration, in turn."""

import argparse
import statistics
import sys
import tempfile
import time

import torch
import transformers

import quantd

GOAL = 0.05


def seconds(model, batch):
    start = time.perf_counter()
    model(**batch, use_cache=False)
    if model.device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def make_batch(model, sequences, tokens):
    """Random tokens. The last sequence is padded, since removing padding costs a copy."""
    ids = torch.randint(model.config.vocab_size, (sequences, tokens))
    mask = torch.ones_like(ids)
    mask[-1, tokens - tokens // 8 :] = 0
    return {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=15, help="pairs of passes")
    parser.add_argument("--sequences", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=256, help="in each sequence")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-trace", action="store_true", help="do not time the trace")
    parser.add_argument("--check", action="store_true", help="fail if the goal is missed")
    options = parser.parse_args()
    if min(options.rounds, options.sequences, options.tokens) < 1:
        parser.error("--rounds, --sequences and --tokens must be at least 1")

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    model.to(options.device).eval()
    batch = make_batch(model, options.sequences, options.tokens)
    # The same tensors under other modules, so that plain passes can run while the hooks are on.
    with torch.device("meta"):
        plain = type(model)(model.config).eval()
    for ours, theirs in zip(plain.modules(), model.modules(), strict=True):
        ours._parameters, ours._buffers = theirs._parameters, theirs._buffers

    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        session = quantd.connect(store=f"sqlite:{folder}/sessions.db").session()
        seconds(plain, batch)
        pairs = []
        with session.calibrate(model, units=not options.no_trace):
            first = seconds(model, batch)
            for turn in range(options.rounds):
                order = (plain, model) if turn % 2 else (model, plain)
                times = {each: seconds(each, batch) for each in order}
                pairs.append((times[plain], times[model]))
            leaving = time.perf_counter()
        finish = time.perf_counter() - leaving

    without, within = (statistics.median(times) for times in zip(*pairs, strict=True))
    overheads = sorted(calibrated / bare - 1 for bare, calibrated in pairs)
    overhead = statistics.median(overheads)
    print(
        f"{options.model}, {options.dtype} on {options.device}, {torch.get_num_threads()} threads, "
        f"{options.sequences} x {options.tokens} tokens, medians of {options.rounds} pairs"
    )
    print(f"plain pass       {without * 1e3:9.1f} ms")
    print(f"calibrated pass  {within * 1e3:9.1f} ms")
    setup = "first pass" if options.no_trace else "trace and first pass"
    print(f"once: {setup} {first - within:+.2f} s, finishing {finish:.2f} s")
    print(
        f"overhead {overhead:.1%} (from {overheads[0]:.1%} to {overheads[-1]:.1%}); "
        f"goal at most {GOAL:.0%}: {'met' if overhead <= GOAL else 'MISSED'}"
    )
    return int(options.check and overhead > GOAL)


if __name__ == "__main__":
    sys.exit(main())
