"""Whether each -best preset is no worse than its plain one, however little data it gets.

The speech model hears sentences of the text, as flite speaks them, and the vision model sees crops
of the photographs in scikit-image and scikit-learn. Each batch is one clip or one crop. Those that
are scored come from the text's other half, and from other photographs.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import scipy.io.wavfile
import skimage.data
import sklearn.datasets
import torch
import transformers
from torchvision.transforms import v2

import quantd

SCORED = 8
BATCHES = (1, 4, 32)
VOICES = ("slt", "rms", "awb")  # Those at 16 kHz.


def clips(text, count):
    name = "openai/whisper-tiny"
    processor = transformers.AutoProcessor.from_pretrained(name)
    sentences = [each.strip() for each in text.split(". ") if 120 < len(each) < 240]

    def clip(number, sentence):
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            voice = VOICES[number % len(VOICES)]
            command = ["flite", "-voice", voice, "-o", file.name]
            subprocess.run(command, input=sentence, text=True, check=True)
            rate, samples = scipy.io.wavfile.read(file.name)
        heard = processor(samples / 32768, sampling_rate=rate, return_tensors="pt")
        said = processor.tokenizer(sentence, return_tensors="pt").input_ids
        return {"input_features": heard.input_features, "decoder_input_ids": said}

    half = len(sentences) // 2
    parts = sentences[:half][:: half // count][:count], sentences[half:][:: half // SCORED][:SCORED]
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    return model, *([clip(*each) for each in enumerate(part)] for part in parts)


def crops(text, count):
    torch.manual_seed(0)
    cut = v2.Compose(
        [v2.ToImage(), v2.RandomResizedCrop(224, (0.2, 1)), v2.ToDtype(torch.float32, scale=True)]
    )

    def of(photographs, total):
        images = (cut(photographs[i % len(photographs)]) for i in range(total))
        return [{"pixel_values": 2 * image.expand(1, 3, -1, -1) - 1} for image in images]

    def of_skimage(names):
        return [getattr(skimage.data, name)() for name in names.split()]

    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    calibration = of(
        of_skimage("astronaut rocket coins retina grass page hubble_deep_field"), count
    )
    others = of_skimage("coffee chelsea camera brick clock moon immunohistochemistry gravel")
    return model, calibration, of([*others, *sklearn.datasets.load_sample_images().images], 30)


MODELS = {"whisper-tiny": clips, "vit": crops}


@torch.no_grad()
def predictions(model, batches):
    return [model(**batch).logits.flatten(0, -2).log_softmax(1) for batch in batches]


def divergences(wanted, got):
    """For each batch, counted by its rows, so that their mean is that of all rows."""
    sums = [(want.exp() * (want - each)).sum() for want, each in zip(wanted, got, strict=True)]
    return torch.stack(sums) * len(wanted) / sum(map(len, wanted))


def main():
    listed = (
        subprocess.check_output(["quantctl", "presets"], text=True).partition("\n\n")[0].split()
    )
    presets = [name.removesuffix("-best") for name in listed if name.endswith("-best")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--presets", nargs="+", choices=presets, default=presets)
    parser.add_argument("--batches", nargs="+", type=int, default=BATCHES)
    parser.add_argument("--check", action="store_true", help="fail if any is worse")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)

    client, worse = quantd.connect(store="sqlite::memory:"), 0

    def divergence(model, batches, preset, scored, wanted):
        options = {} if preset.endswith("-best") else {"correction": 0}
        report = client.quantize_sequentially(
            model, batches, preset, format="compressed-tensors", progress=False, **options
        )
        with report.emulate(model):
            return divergences(wanted, predictions(model, scored))

    print(f"{'':14}{'':14}{'batches':>8}{'plain KL':>10}{'-best KL':>10}{'gap +-':>10}")
    for name in arguments.models:
        text = arguments.text.read_text(encoding="utf-8-sig")
        # So that a run in parts gets the data of a whole one.
        model, calibration, scored = MODELS[name](text, max(*BATCHES, *arguments.batches))
        wanted = predictions(model, scored)
        for preset in arguments.presets:
            for count in arguments.batches:
                plain, best = (
                    divergence(model, calibration[:count], each, scored, wanted)
                    for each in (preset, f"{preset}-best")
                )
                is_worse = not best.mean() <= plain.mean()
                worse += is_worse
                standard_error = (best - plain).std() / len(scored) ** 0.5
                print(
                    f"{name:14}{preset:14}{count:8}{plain.mean():10.5f}{best.mean():10.5f}"
                    f"{standard_error:10.5f}{'  WORSE' if is_worse else ''}",
                    flush=True,
                )
    return int(arguments.check and worse > 0)


if __name__ == "__main__":
    sys.exit(main())
