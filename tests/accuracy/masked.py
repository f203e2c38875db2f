"""Windows and scores for an encoder, which is judged on the tokens that are masked."""

import math

import torch
from job import DEVICE, load_to_score

SHARE = 0.15  # As in BERT's training.


def masked(windows, tokenizer):
    """Returns the inputs, and the true tokens."""
    truth = windows.clone()
    truth[:, 0], truth[:, -1] = tokenizer.cls_token_id, tokenizer.sep_token_id
    hidden = torch.rand(truth.shape, generator=torch.Generator().manual_seed(0)) < SHARE
    hidden[:, [0, -1]] = False
    return truth.masked_fill(hidden, tokenizer.mask_token_id), truth


class MaskedScorer:
    """Gives the figures that `quantd.Evaluator` gives for a decoder."""

    def __init__(self, original, windows, tokenizer):
        self.inputs, truth = masked(windows, tokenizer)
        self.places = self.inputs == tokenizer.mask_token_id
        self.truth = truth[self.places]
        self.wanted = self.predictions(original)

    @torch.no_grad()
    def predictions(self, folder):
        model = load_to_score(folder)
        return [
            model(ids[None].to(DEVICE)).logits[0, places].log_softmax(1).cpu()
            for ids, places in zip(self.inputs, self.places, strict=True)
        ]

    def perplexity(self, predictions):
        return math.exp(torch.nn.functional.nll_loss(torch.cat(predictions), self.truth))

    def __call__(self, folder):
        got = self.predictions(folder)
        pairs = zip(self.wanted, got, strict=True)
        divergences = torch.stack([(a.exp() * (a - b)).sum(1).mean() for a, b in pairs])
        return {
            "kl": float(divergences.mean()),
            "kl_standard_error": float(divergences.std()) / math.sqrt(len(divergences)),
            "perplexity": self.perplexity(got),
            "float_perplexity": self.perplexity(self.wanted),
        }
