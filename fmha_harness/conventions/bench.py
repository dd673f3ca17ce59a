"""Runs a draft wrapper on a case. It says whether the result is right, and if not, how near it came."""

from __future__ import annotations

import hashlib
import inspect
import os
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from fmha_harness.attention.allowances import ALLOWANCES
from fmha_harness.attention.claims import Claims
from fmha_harness.attention.lengths import has_more_queries
from fmha_harness.calling import synchronize
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.conventions.arrays import libraries_of
from fmha_harness.conventions.draft import Draft
from fmha_harness.conventions.entry import backward_of
from fmha_harness.conventions.glossary import IMPORTS
from fmha_harness.conventions.source import decorator, functions
from fmha_harness.errors import SetupError
from fmha_harness.kernels.worker.kernel_gpu import KernelGpu
from fmha_harness.kernels.worker.own_checks import failed_check
from fmha_harness.kernels.worker.ownership import belongs_to_kernel
from fmha_harness.kernels.worker.raised_at import error_text, kernel_line
from fmha_harness.oracle.call import Call
from fmha_harness.oracle.comparison import Output, comparisons
from fmha_harness.oracle.expected import Expected, expect
from fmha_harness.oracle.inputs import Batch, draw_inputs
from fmha_harness.oracle.memory import bits
from fmha_harness.oracle.probes import all_probes
from fmha_harness.oracle.problem import Problem, resolve_case
from fmha_harness.simulator.errors import BadAccess, NotSimulated
from fmha_harness.wording import shortened

PRECISIONS = ("fp16_fp32", "bf16", "fp32")
_ANY_ROUNDING = tuple(ALLOWANCES)
"""A convention is right if any declared rounding would excuse the result. The ones needed are found last."""
_SHAPING = ("cache", "fused_cache", "mask_axes", "alignment", "kv_scales")
"""The declarations that change an experiment's inputs, or its right answer."""
_NOTHING = object()


class StrayAccess(IndexError):
    pass


@dataclass(frozen=True)
class CallResult:
    refused: bool = False
    """By the draft itself."""
    raised: BaseException | None = None
    depth: tuple[int, ...] = ()
    """How far the function had come when it raised."""
    line: str | None = None
    check: str | None = None
    """The function's own check, if that is what raised."""
    died: str | None = None
    """How its process ended."""
    malformed: bool = False
    error: float = 1.0
    """The rows' mean relative error, each counted up to 1. Empty rows are left out."""
    share: float = 0.0
    """Of the rows, those that are right."""
    likeness: float = 0.0
    """The rows' mean cosine. Another scale or mask leaves some, and another layout none."""
    clean_empty_rows: bool = True
    dtype_kept: bool = True

    @property
    def right(self) -> bool:
        return self.share == 1

    @property
    def answered(self) -> bool:
        return not (self.refused or self.raised or self.died or self.malformed)

    @property
    def wrong(self) -> bool:
        return not (self.right or self.refused or self.raised)

    @property
    def complaint(self) -> str:
        text = shortened(error_text(self.raised), 160) if self.raised else ""
        return self.check or (f"{self.line}: {text}" if self.line else text)


def _expect(problem: Problem, batch: Batch) -> Expected:
    """With the worst case as its bound, which holds for any result and needs no costly trials."""
    expected = expect(problem, batch, torch.arange(batch.group.queries, device=batch.q.device), ())
    return replace(expected, bound=expected.worst_bound)


class _Experiment:
    def __init__(self, case: FmhaArgs, claims: Claims, device: torch.device) -> None:
        self.problem = resolve_case(case, claims, device)
        self._inputs = draw_inputs(self.problem, all_probes()[case.probe or "noise"])
        self._call = Call(self.problem, self._inputs, self._inputs.batches, with_out=False)

    def arguments(self) -> dict[str, Any]:
        """Copies, with no poison in unused slots: a stray read is a fault for `check`, and no convention."""
        self._call.prepare()
        given = dict(self._call.arguments)
        for name, value in given.items() if self.problem.case.probe is None else ():
            if name in ("k", "v") and self.problem.claims.declared:  # where they lie matters
                bits(value.detach()).masked_fill_(value.float().isnan(), 0)
            elif isinstance(value, Tensor):
                given[name] = bits(value.detach()).masked_fill(value.float().isnan(), 0).view(value.dtype)
                given[name].requires_grad_(value.requires_grad)
        return given

    @cached_property
    def expected(self) -> list[Expected]:
        return [_expect(self.problem, batch) for batch in self._inputs.batches]

    def compare(self, result: Any) -> CallResult:
        problem, q = self.problem, self._call.arguments["q"]
        output, lse = result if problem.case.save_softmax and isinstance(result, tuple) else (result, None)
        if not isinstance(output, Tensor) or output.shape != (*q.shape[:-1], problem.dv):
            return CallResult(malformed=True)
        like, packed = [batch.q for batch in self._inputs.batches], problem.q_layout == "thd"
        outputs = self._call.unpacked(output.detach().to(problem.oracle_device), problem.q_layout)
        sums: list[Any] = [None] * len(like)
        if problem.case.save_softmax:
            shape = (problem.heads, len(q)) if packed else (len(q), *like[0].shape[1:3])
            if not isinstance(lse, Tensor) or lse.shape != shape:
                return CallResult(malformed=True)
            lse = lse.detach().to(problem.oracle_device)
            sums = self._call.unpacked((lse.T if packed else lse)[..., None], "thd" if packed else "bhsd")
        errors, cosines, right, clean = [], [], 0, True
        for out, sums_of_out, wanted in zip(outputs, sums, self.expected, strict=True):
            found = Output(out.double(), None if sums_of_out is None else sums_of_out[..., 0].double())
            is_empty = wanted.keys_seen[..., 0] == 0
            is_right = torch.stack([c.ratio.amax(-1) <= 1 for c in comparisons(found, wanted)]).all(0)
            right, clean = right + int(is_right[~is_empty].sum()), clean and bool(is_right[is_empty].all())
            error = (found.out - wanted.out).norm(dim=-1) / wanted.out.norm(dim=-1)
            if found.lse is not None:
                error = error.maximum((found.lse - wanted.lse[..., 0]).abs() / 2)
            errors.append(error[~is_empty].nan_to_num(1).clamp(max=1))
            cosines.append(torch.cosine_similarity(found.out, wanted.out, -1)[~is_empty].nan_to_num(0))
        rows = torch.cat(errors)
        return CallResult(
            error=float(rows.sum()) / max(len(rows), 1),
            share=right / len(rows) if len(rows) else 1,
            likeness=float(torch.cat(cosines).sum()) / max(len(rows), 1),
            clean_empty_rows=clean,
            dtype_kept=output.dtype == q.dtype,
        )


class Bench:
    def __init__(
        self,
        function: Callable[..., Any],
        fatal: Mapping[str, str] | None = None,
        announce: Callable[[str, str], None] = lambda key, case: None,
        gpu: KernelGpu | None = None,
    ) -> None:
        """`fatal` has the experiments that ended an earlier process. `announce` hears of each first."""
        self._function, self._fatal, self.announce = function, fatal or {}, announce
        self.device, self._gpu = torch.device("cpu"), gpu
        self.is_simulated = bool(gpu and gpu.simulated)
        self.backward = getattr(backward_of(getattr(function, "__wrapped__", None)), "__name__", None)
        """The name of the function that was paired with it."""
        self.libraries = libraries_of(function)
        self.result: Any = None
        """What the function itself last returned."""
        self.output: Any = None
        """What the wrapper made of that."""
        self.calls = 0
        self._under_way: tuple[str, str] | None = None
        self._experiments = lru_cache(maxsize=24)(_Experiment)
        self._imported: dict[str, Any] = {"__name__": __name__}
        exec("\n".join(IMPORTS.values()), self._imported)

    def sizes(self, draft: Draft, case: FmhaArgs) -> dict[str, int]:
        """Of the output's axes."""
        groups = self._experiment(draft, case).problem.groups
        tokens = sum(group.sequences * group.queries for group in groups)
        width = case.head_dim_v or case.head_dim
        return {"b": case.batch, "h": case.num_head, "s": groups[0].queries, "t": tokens, "d": width}

    def kernel(self, draft: Draft) -> Callable[..., Any]:
        scope = self._define(draft, self._call)
        attention: Callable[..., Any] = eval(f"{decorator(draft)}(attention)", scope)
        return attention

    def refuses(self, draft: Draft, case: FmhaArgs) -> bool:
        has_limits = any(convention.refuses for convention in draft.conventions.values())
        if draft.declares.get("always_causal") and not case.causal:
            return True
        if ((case.append or draft.form.appends) and has_more_queries(case)) or (
            case.backward and case.kv_precision
        ):
            return True  # such a case has no inputs
        return has_limits and bool(self._define(draft, self._function)["refusal"](case))

    def try_simulator(self, complaint: str) -> bool:
        """Returns whether the simulated GPU has now been turned on, since the function asks for CUDA."""
        if is_wanted := bool(self._gpu and self._gpu.would_mend(complaint)):
            assert self._gpu
            self._gpu.simulate()
            self.is_simulated = True
        return is_wanted

    def previous_crash(self, draft: Draft, case: FmhaArgs) -> str | None:
        """None if the experiment may go ahead, or else how it ended a process before."""
        key = hashlib.sha256(f"{functions(draft)}{draft.form}{case.id}{self.device}".encode()).hexdigest()
        if key not in self._fatal:
            self._under_way = key, case.id
            self.announce(*self._under_way)
        return self._fatal.get(key)

    def try_call(
        self,
        draft: Draft,
        case: FmhaArgs,
        *,
        again: bool = False,
        compare: bool = True,
    ) -> CallResult:
        """`again` reads the last result anew, without a call. Without `compare`, any answer is right."""
        returned = [self.result if again else _NOTHING]

        def theirs(*args: Any, **keywords: Any) -> Any:
            if not again:
                self.calls += 1
                result = self._call(*args, **keywords)
                synchronize(self.device)
                self.result = returned[0] = result
            return self.result

        if self.refuses(draft, case):
            return CallResult(refused=True)
        scope = self._define(draft, theirs)
        if not again and (died := self.previous_crash(draft, case)):
            return CallResult(died=died)
        experiment = self._experiment(draft, case)
        given, taken = experiment.arguments(), inspect.signature(scope["attention"]).parameters
        if "out" in taken:
            given["out"] = given["q"].new_full((*given["q"].shape[:-1], experiment.problem.dv), torch.nan)
        given["causal"] = given.get("causal", False)
        given = {name: value for name, value in given.items() if value is not None}
        try:
            self.output = scope["attention"](**{name: given[name] for name in taken if name in given})
        except SetupError:
            raise
        except (Exception, SystemExit) as error:
            self._leave_if_broken()
            if returned[0] is not _NOTHING:
                return CallResult(malformed=True)
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            depth = tuple(frame.f_lasti for frame in frames if belongs_to_kernel(frame.f_globals))[:4]
            line, check = kernel_line(error), failed_check(error)
            return CallResult(
                raised=error.with_traceback(None), depth=depth, line=line and str(line), check=check
            )
        if not compare:
            return CallResult(error=0, share=1)
        return experiment.compare(self.output)

    def _call(self, *args: Any, **keywords: Any) -> Any:
        """A wrong guess may make even a correct kernel access memory that is not its own."""
        if self._under_way:  # the timeout is for one call, and an experiment may make many
            self.announce(*self._under_way)
        try:
            with self._gpu.running({}, FmhaArgs(), as_cuda=self.is_simulated) if self._gpu else nullcontext():
                return self._function(*args, **keywords)
        except BadAccess as error:
            raise StrayAccess(str(error)).with_traceback(error.__traceback__) from None
        except NotSimulated as error:
            raise NotImplementedError(str(error)) from None

    def _experiment(self, draft: Draft, case: FmhaArgs) -> _Experiment:
        names, layouts = draft.form.parameters, (draft.form.layout,)
        declared = tuple((name, value) for name, value in draft.declares.items() if name in _SHAPING)
        claims = Claims(
            features=(*names, *(name for c in draft.conventions.values() for name in c.takes)),
            required=names,
            layouts=layouts,
            precisions=PRECISIONS,
            declared=declared,
            allows=_ANY_ROUNDING,
        )
        return self._experiments(case, claims, self.device)

    def _define(self, draft: Draft, theirs: Callable[..., Any]) -> dict[str, Any]:
        scope = self._imported | {"theirs": theirs}
        exec(functions(draft), scope)
        return scope

    def _leave_if_broken(self) -> None:
        """After an illegal access every call on the device fails, which would read as a refusal."""
        try:
            synchronize(self.device)
        except RuntimeError:
            traceback.print_exc()
            os._exit(1)
