"""How a case is run and checked, apart from what it computes."""

from __future__ import annotations

from fmha_harness.attention.claims import ASSUMPTIONS, Claims
from fmha_harness.attention.feature import Feature, Role
from fmha_harness.attention.features.paging import is_paged
from fmha_harness.attention.parts import (
    Field,
    Fields,
    Parameter,
    first_reason,
)
from fmha_harness.attention.spelling import (
    Commands,
    Integer,
    Name,
    PassThrough,
    Real,
    Switch,
)
from fmha_harness.errors import suggest

GUARDS = "guards"
"""As a value of `-x-skip-probe`, it leaves out the checks for stray writes and changed inputs."""
FAR_PROBES = {"far": 1 << 31, "farther": 1 << 32}
"""The offset, in elements, that each goes past: where a signed and an unsigned 32-bit index end."""


def _known_assumptions(case: Fields) -> str | None:
    unknown = (name for name in case.assume if name not in ASSUMPTIONS)
    return next((f"-x-assume {name} is not known; {suggest(name, ASSUMPTIONS)}" for name in unknown), None)


class Run(Feature):
    name, stage, role = "run", 80, Role.RUN
    fields = (
        Field(54, "runs", Integer("-runs", "runs")),
        Field(55, "warm_up_runs", Integer("-warm-up-runs", "warm", least=0)),
        Field(56, "epsilon", Real("-epsilon", "eps", least=0)),
        Field(57, "skip_checks", Switch("-skip-checks", "unchecked"), False),
        Field(64, "seed", Integer("-x-seed", "seed", least=0)),
        Field(65, "probe", Name("-x-probe", "probe_")),
        Field(66, "force_cpu", Switch("-x-cpu", "cpu"), False, one_of=("device",)),
        Field(67, "torch_device", Name("-x-device", "on_"), one_of=("device",)),
        Field(73, "extra_flags", PassThrough(), ()),
        Field(74, "after", Commands("-x-after", "after"), ()),
        Field(88, "autotune", Commands("-x-autotune", "autotune"), ()),
        Field(89, "assume", Commands("-x-assume", "assume"), (), check=_known_assumptions),
        Field(90, "skipped_probes", Commands("-x-skip-probe", "skip"), ()),
    )
    parameters = (Parameter("out", "A buffer to fill. Return it, or `None`", spellings=("output",)),)

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        device = "cpu" if case.force_cpu else case.torch_device
        return first_reason(
            (
                device and claims.devices and device not in claims.devices,
                f"it does not declare the device {device}",
            ),
            (
                case.probe == "nan_query" and not claims.propagates_nan,
                "NaN in q is tried only if it declares propagates_nan",
            ),
            (
                case.probe == "masked_nan" and not claims.ignores_masked_nan,
                "NaN in hidden keys is tried only if it declares ignores_masked_nan",
            ),
            (
                case.probe in FAR_PROBES and claims.contiguous and not is_paged(case, claims),
                "it takes only contiguous tensors",
            ),
        )
