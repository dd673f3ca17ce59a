"""Has Triton's autotuner run a configuration of our choosing, so that each is tested, on any GPU.

Left to itself it times them all and keeps the fastest, which differs from one GPU, size and day to the next.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from fmha_harness.results.triton import Configuration


class Autotuning:
    def __init__(self) -> None:
        self._wanted: Sequence[str] = ()
        self._fits: dict[tuple[Any, ...], bool] = {}
        self._met: dict[str, Configuration] = {}

    @contextmanager
    def choosing(self, wanted: Sequence[str]) -> Iterator[None]:
        """An autotuner takes the configuration that is named, or else the first that fits."""
        self._wanted = wanted
        family = [import_module("triton.runtime.autotuner").Autotuner]
        for parent in family:  # a library's own autotuner may replace `run`
            family += parent.__subclasses__()
        originals = {cls: vars(cls)["run"] for cls in family if "run" in vars(cls)}
        for cls, original in originals.items():
            cls.run = self._in_place_of(original)
        try:
            yield
        finally:
            for cls, original in originals.items():
                cls.run = original

    def _in_place_of(self, original: Callable[..., Any]) -> Callable[..., Any]:
        return lambda tuner, *args, **kwargs: self._run(original, tuner, args, kwargs)

    def take_configurations(self) -> dict[str, Configuration]:
        """What became of each since the last time, which ends a case."""
        met, self._met, self._fits = self._met, {}, {}
        return met

    def _run(self, original: Callable[..., Any], tuner: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if len(configs := tuner.configs) < 2:
            return original(tuner, *args, **kwargs)
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        offered = {_name(tuner, config): config for config in tuner.prune_configs(kwargs)}
        self._met = dict.fromkeys(offered, "offered") | self._met  # type: ignore[assignment]
        in_order = sorted(offered, key=lambda name: name not in self._wanted)
        # If none fits, the launch raises as it would for the user.
        chosen = next(
            (name for name in in_order if self._tries(tuner, name, offered, args, kwargs)), in_order[0]
        )
        tuner.configs = [offered[chosen]]
        try:
            return original(tuner, *args, **kwargs)
        finally:
            tuner.configs = configs

    def _tries(
        self, tuner: Any, name: str, offered: dict[str, Any], args: Any, kwargs: dict[str, Any]
    ) -> bool:
        """Whether it fits. As in real tuning, a trial run comes first, on the caller's own tensors.

        That shows a kernel that adds to a buffer, and lacks `reset_to_zero` or `restore_value` for it.
        """
        arguments = tuner.nargs | kwargs
        key = (
            name,
            *(value for value in map(arguments.get, tuner.keys) if isinstance(value, int | float | str)),
        )
        if key not in self._fits:
            before, timer = self._met[name], vars(tuner).get("do_bench")
            self._met[name] = "ran"  # also if the trial finds a fault
            tuner.do_bench = _run_once
            try:
                self._fits[key] = math.isfinite(tuner._bench(*args, config=offered[name], **kwargs)[0])
            finally:
                del tuner.do_bench
                vars(tuner).update({"do_bench": timer} if timer else {})
            if self._fits[key]:
                tuner.pre_hook(arguments | offered[name].all_kwargs(), reset_only=True)
            elif before != "ran":
                self._met[name] = "too large"
        return self._fits[key]


def _run_once(call: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
    call()
    return [0.0] * len(quantiles)


def _name(tuner: Any, config: Any) -> str:
    settings = {
        name: value for name, value in config.all_kwargs().items() if (name, value) != ("num_ctas", 1)
    }
    text = f"{tuner.base_fn.__name__}:{','.join(f'{name}={value}' for name, value in settings.items())}"
    return "".join(text.split())
