"""Calibrates a language model on a text, and writes a checkpoint that transformers loads.

python one_process.py HuggingFaceTB/SmolLM2-135M-Instruct text.txt out/
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the hub, or a folder")
    parser.add_argument("text", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--recipe", default="w8a8")
    parser.add_argument("--server", help="HOST:PORT; by default, one in this process")
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--length", type=int, default=256, help="tokens in a sample")
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.text.read_text("utf-8"), return_tensors="pt", verbose=False).input_ids
    if tokens.numel() < (args.samples + 1) * args.length:
        parser.error(f"the text has only {tokens.numel()} tokens; lower --samples or --length")
    held_out, *samples = tokens.split(args.length, dim=1)[: args.samples + 1]

    session = quantd.connect(args.server).session()
    with torch.no_grad(), session.calibrate(model):
        for sample in samples:
            model(input_ids=sample)
    report = session.quantize(model, args.recipe, output=args.output)
    print(report)

    with torch.no_grad():
        before = model(input_ids=held_out, labels=held_out).loss.exp()
        with report.emulate(model):
            after = model(input_ids=held_out, labels=held_out).loss.exp()
    print(f"perplexity of a held-out sample: {before:.2f} before, {after:.2f} after")
    session.delete()


if __name__ == "__main__":
    main()
