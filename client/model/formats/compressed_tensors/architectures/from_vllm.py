"""Writes vllm.jsonl: for each of vLLM's architectures, what it fuses, permutes or keeps in float.

    from_vllm.py PACKAGE VERSION     PACKAGE is the folder `vllm` of that release

It reads the source, since most of these models can be built only on a GPU.
"""

from __future__ import annotations

import ast
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

TABLE = Path(__file__).with_name("vllm.jsonl")
_MODELS = "vllm.model_executor.models"
# Where models, and the layers that only some of them have, are defined.
_LAYERS = "vllm.model_executor.layers"
_FOLLOWED = (_MODELS, "vllm.models", f"{_LAYERS}.mamba", f"{_LAYERS}.sparse_attn_indexer")
# These are quantized or not as a whole, whatever names they share with the language model.
_TOWER_WORDS = ("Vision", "Visual", "Audio", "Projector", "Siglip", "CLIP", "Resampler", "Merger")


class Source:
    def __init__(self, package: Path) -> None:
        self._root = package.parent
        self.module = cache(self._module)

    def _module(self, name: str) -> dict[str, list[ast.AST | tuple[str, str]]]:
        """What each of its names stands for: a definition, or a name in another module."""
        path = self._root / name.replace(".", "/")
        file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        names: dict[str, list[ast.AST | tuple[str, str]]] = defaultdict(list)
        if not name.startswith(_FOLLOWED) or not file.exists():
            return names
        tree = ast.parse(file.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                package = name.split(".") + [""] * path.is_dir()
                origin = [*package[: -node.level], node.module] if node.level else [node.module]
                for alias in node.names:
                    place = ".".join(filter(None, origin))
                    names[alias.asname or alias.name].append((place, alias.name))
        for node in tree.body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                names[node.name].append(node)
            elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                names[node.targets[0].id].append(node)
        return names

    def reached_from(self, module: str, name: str) -> Iterator[ast.AST]:
        """The definition, and all those that it names, directly or not."""
        seen, waiting = set(), [(module, name)]
        while waiting:
            if (place := waiting.pop()) in seen:
                continue
            seen.add(place)
            for meaning in self.module(place[0]).get(place[1], ()):
                if isinstance(meaning, tuple):
                    waiting.append(meaning)
                    continue
                yield meaning
                waiting += [(place[0], name) for name in _names_in(meaning)]

    def architectures(self) -> Iterator[tuple[str, str, str]]:
        """From the registry: the name in config.json, and the module and class that serve it."""
        for meanings in self.module(f"{_MODELS}.registry").values():
            for node in meanings:
                if isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict):
                    for key, value in zip(node.value.keys, node.value.values, strict=True):
                        if isinstance(key, ast.Constant) and isinstance(value, ast.Tuple):
                            module, kind = ast.literal_eval(value)
                            full = module if module.startswith("vllm.") else f"{_MODELS}.{module}"
                            yield str(key.value), full, kind


@cache
def _names_in(definition: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}


@cache
def _fused_sets(definition: ast.AST) -> set[tuple[str, ...]]:
    """The lists of names in whatever is assigned to `packed_modules_mapping`, or into it."""
    sets = set()
    for node in ast.walk(definition):
        if not isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) or not node.value:
            continue
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        for names in ast.walk(node.value) if "packed_modules" in ast.unparse(target) else ():
            if isinstance(names, ast.List):
                texts = (str(each.value) for each in names.elts if isinstance(each, ast.Constant))
                sets.add(tuple(dict.fromkeys(texts)))
    return {names for names in sets if len(names) > 1}


@cache
def _attributes(definition: ast.AST) -> list[tuple[str, str, str, ast.Call]]:
    """Each `OWNER.NAME = KIND(...)`."""
    return [
        (ast.unparse(target.value), target.attr, ast.unparse(node.value.func), node.value)
        for node in ast.walk(definition)
        if isinstance(node, ast.Assign)
        and isinstance(node.value, ast.Call)
        and isinstance(target := node.targets[0], ast.Attribute)
    ]


@cache
def _permutes_qk(definition: ast.AST) -> bool:
    """Whether it reorders the rows of queries and keys on loading, for the rotary embedding."""
    methods = (node for node in ast.walk(definition) if isinstance(node, ast.FunctionDef))
    return any(method.name.startswith("permute_qk") for method in methods)


def _is_quantized(call: ast.Call) -> bool:
    given = [*call.args, *(each.value for each in call.keywords if each.arg != "prefix")]
    hidden = any(each.arg is None for each in call.keywords)
    return hidden or any("quant" in ast.unparse(argument) for argument in given)


def _float_layers(definitions: list[ast.AST]) -> list[str]:
    """The ends of names, as "owner.layer", that are built without quantization everywhere."""
    made = [
        (getattr(definition, "name", ""), *attribute)
        for definition in definitions
        if not any(word in getattr(definition, "name", "") for word in _TOWER_WORDS)
        for attribute in _attributes(definition)
    ]
    names_of = defaultdict(set)  # What each class's instances are called.
    for _, _, name, kind, _ in made:
        names_of[kind].add(name)
    floats, quantized = set(), set()
    for within, owner, name, kind, call in made:
        if kind.endswith("Linear") and _is_quantized(call):
            quantized.add(name)
        elif kind.endswith("Linear"):
            # A class that no attribute holds is a member of a list.
            owners = (names_of[within] or {"#"}) if owner == "self" else {owner}
            floats |= {f"{each}.{name}" for each in owners}
    return sorted(name for name in floats if name.rpartition(".")[2] not in quantized)


@cache
def _embeddings(definition: ast.AST) -> list[ast.Call]:
    calls = (node for node in ast.walk(definition) if isinstance(node, ast.Call))
    return [call for call in calls if ast.unparse(call.func) == "VocabParallelEmbedding"]


def _quantizes_embedding(definitions: list[ast.AST]) -> bool:
    calls = [call for definition in definitions for call in _embeddings(definition)]
    return bool(calls) and all(map(_is_quantized, calls))


def table_of(package: Path, version: str) -> str:
    source, lines = Source(package), {}
    for architecture, module, kind in source.architectures():
        definitions = list(source.reached_from(module, kind))
        fused = {names for each in definitions for names in _fused_sets(each)}
        facts: dict[str, Any] = {"fused": sorted(fused), "float": _float_layers(definitions)}
        facts["permuted"] = ["q_proj", "k_proj"] if any(map(_permutes_qk, definitions)) else []
        facts["embedding"] = _quantizes_embedding(definitions)
        line = [architecture, {field: value for field, value in facts.items() if value}]
        lines[architecture] = json.dumps(line, separators=(",", ":"))
    return "\n".join([json.dumps(["vllm", version]), *sorted(lines.values())]) + "\n"


if __name__ == "__main__":
    TABLE.write_text(table_of(Path(sys.argv[1]), sys.argv[2]))
