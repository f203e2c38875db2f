"""Where a run's results go: into the output as they come, with a record to resume from."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from quantd import _native
from quantd._errors import InvalidInputError, warn
from quantd._options import Options
from quantd._report import Artifact
from quantd._service import Service, native_model
from quantd._tensors import LazyTensor, as_tensor
from quantd._torch.model.devices import CPU
from quantd._torch.sequential.findings import Findings
from quantd._torch.sequential.plan import Plan
from quantd._torch.sequential.spill import Spill


@dataclass
class Progress(Findings):
    """The first stage is the layers in no block, and each block is another."""

    plan: Plan | None = None
    stages: int = 0
    # Of the results that are kept for training their scales: the files, and the encodings.
    kept_in: list[str] = field(default_factory=list)
    encodings: list[dict[str, Any]] = field(default_factory=list)
    no_gradients: str = ""  # Why a recipe that wants the model's has gone without.

    def add(self, later: Progress) -> None:
        self.plan, self.stages = self.plan or later.plan, later.stages
        self.add_findings(later)
        self.kept_in += later.kept_in
        self.encodings += later.encodings
        self.no_gradients = self.no_gradients or later.no_gradients


class PartialOutput:
    """An output in its work folder. Only rank 0 has one."""

    def __init__(self, options: Options, identity: Mapping[str, str], restart: bool) -> None:
        """StateError if the folder has the work of a run with another identity."""
        self._options = options
        self._native = _native.PartialOutput(options.to_native(), identity, restart)
        self.scratch = Path(self._native.folder)
        self.earlier = Progress()
        for fields in map(json.loads, self._native.notes):
            plan = fields["plan"] and Plan.of_json(fields["plan"])
            self.earlier.add(Progress(**{**fields, "plan": plan}))
        self._has_work = self.earlier.plan is not None
        self._plan: Plan | None = None  # Until it is recorded.
        self._kept = self._spill_after(self.earlier.stages)

    def begin(
        self, service: Service, tensors: Mapping[str, LazyTensor], plan: Plan, scratch_bytes: int
    ) -> None:
        """Lays out the files, if there is room for them and for the scratch."""
        if not self._has_work:
            needed = scratch_bytes + int(plan.report["model_bytes_after"])
            _native.check_room(str(self.scratch), needed)
            self._plan = replace(plan, report={**plan.report, "layers": []})
        session = None if service.session is None else service.session._native
        settled = plan.settled(self._options).to_native()
        model = native_model(tensors, self._options.source_files)
        self._native.begin(service.client, session, model, settled)

    def write(self, artifact: Artifact) -> None:
        self._native.write(native_model(artifact))

    def keep(self, artifact: Artifact) -> None:
        """For `kept`, since the output's files are in its own format."""
        for name, tensor in artifact.tensors.items():
            self._kept[name] = tensor.torch()

    def kept(self, progress: Progress) -> Artifact:
        """By all the finished stages."""
        spills = (Spill.saved_at(self.scratch / name) for name in progress.kept_in)
        tensors = {name: as_tensor(x.get(name, CPU), name) for x in spills for name in x}
        return Artifact(tensors, progress.encodings)

    def checkpoint(self, stage: Progress) -> None:
        """A later run goes on after this stage."""
        if any(self._kept):
            self._kept.save()
            stage.kept_in.append(self._kept.path.name)
        self._kept = self._spill_after(stage.stages)
        self._native.checkpoint(json.dumps(asdict(replace(stage, plan=self._plan))))
        self._plan, self._has_work = None, True

    def _spill_after(self, stages: int) -> Spill:
        return Spill(self.scratch / f"results-after-{stages}", 0)

    def commit(self) -> None:
        self._native.commit()

    def close(self, keep: bool) -> None:
        self._native.close(keep)
        if keep and self._has_work:
            warn(
                f'the finished work is kept in "{self.scratch.parent}"; the same call goes on '
                "from it"
            )
        self._has_work = False

    @contextmanager
    def closing(self) -> Iterator[None]:
        """After bad input something must change, which no later run could go on from."""
        try:
            yield
        except BaseException as error:
            is_bad_input = isinstance(error, InvalidInputError)
            self.close(keep=not is_bad_input or self.earlier.plan is not None)
            raise
        self.close(keep=False)
