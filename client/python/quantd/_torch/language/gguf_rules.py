"""The rule that each layer of a GGUF file gets from a recipe, and recipes that say just that."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from quantd._options import Options
from quantd._service import calls_of
from quantd._torch.language.gguf_twin import GgufTwin
from quantd._torch.sequential.steps import consumers_of
from quantd._torch.units.units import find_units

Rule = dict[str, Any]
_FITTING = ("transforms", "rounding", "guard")


def unfitted_rule(rule: Rule) -> Rule:
    """It gives the same types, and needs no statistics."""
    return {k: v for k, v in rule.items() if k not in _FITTING} | {"allow_missing_gram": True}


def without_fitting(options: Options) -> Options:
    rules = options.loaded_recipe().get("rules", ())
    return replace(options, recipe={"rules": list(map(unfitted_rule, rules))}, group_size=None)


def rules_by_layer(path: str, options: Options, unfitted: Options) -> dict[str, Rule]:
    """With the types that `unfitted` gives, which may have been chosen for a size."""
    wanted, typed = (
        {each["layer"]: call.rule for call in calls_of(path, given) for each in call.consumers}
        for given in (options, unfitted)
    )
    return {name: wanted[name] | {"method": rule["method"]} for name, rule in typed.items()}


def smoothed_once(twin: GgufTwin, rules: Mapping[str, Rule], batch: Any) -> dict[str, Rule]:
    """Only one rule may smooth an input, so the one with the most weights does."""
    smoothed: set[str] = set()
    if not twin.unpaired:  # A fold might reach one of those.
        for unit in find_units(twin.layout, (), batch, producers=False):
            keys = {n: repr(rules[n]) for n in sorted(consumers_of([unit])) if n in rules}
            weights: Counter[str] = Counter()
            for name, key in keys.items():
                weights[key] += twin.pairs[f"{name}.weight"].values.numel()
            heaviest = max(weights, key=weights.__getitem__, default=None)
            smoothed |= {name for name, key in keys.items() if key == heaviest}
    return {n: rule if n in smoothed else rule | {"transforms": []} for n, rule in rules.items()}


def recipe_of(rules: Mapping[str, Rule]) -> dict[str, Any]:
    """A block's layers with equal rules share one, as those that are smoothed together must."""
    alike = defaultdict(list)
    for name, rule in rules.items():
        alike[(repr(rule), *re.findall(r"\d+", name)[:1])].append(name)
    patterns = {names[0]: "|".join(map(re.escape, names)) for names in alike.values()}
    return {"rules": [rules[name] | {"match": match} for name, match in patterns.items()]}
