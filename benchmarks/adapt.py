"""`adapt`, then `check`, on functions in others' conventions and on a faulty twin of each.

python benchmarks/adapt.py [NAME ...]

The functions of transformers are left out unless it is installed.
"""

import importlib.util
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FOREIGN = Path(__file__).resolve().parents[1] / "tests/adapt"
OWN = [
    *("flash", "varlen", "kvcache", "paged_decode", "csr_prefill", "tutorial"),
    *("megatron", "flat_top_left", "mistral", "into_a_buffer", "qkv_packed"),
]
LIBRARIES = {
    "torch-sdpa": ("torch.nn.functional:scaled_dot_product_attention", 1),
    "transformers-eager": ("transformers.models.llama.modeling_llama:eager_attention_forward", 2),
    "transformers-sdpa": ("transformers.integrations.sdpa_attention:sdpa_attention_forward", 2),
}
"""Each with the place of K among its arguments."""
OPENING = f"import functools, sys\nsys.path.insert(0, {str(FOREIGN)!r})\nimport foreign_kernels as foreign\n"


def kernels(name: str, folder: Path) -> tuple[str, str]:
    if name in LIBRARIES:
        right, place = LIBRARIES[name]
        module, function = right.split(":")
        twin = (
            f"from {module} import {function} as f\ntwin = functools.wraps(f)(foreign.spoilt(f, {place}))\n"
        )
    else:
        right = f"{FOREIGN}/foreign_kernels.py:{name}"
        twin = f"foreign.attend = foreign.spoilt(foreign.attend)\ntwin = foreign.{name}\n"
    (folder / "faulty.py").write_text(OPENING + twin)
    return right, "faulty.py:twin"


def harness(folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "fmha_harness", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def main() -> int:
    installed = [name for name in LIBRARIES if importlib.util.find_spec(name.partition("-")[0])]
    missed = 0
    for name in sys.argv[1:] or [*OWN, *installed]:
        with tempfile.TemporaryDirectory() as place:
            for wanted, kernel in enumerate(kernels(name, Path(place))):
                start = time.monotonic()
                done = harness(Path(place), "adapt", kernel, "-o", f"wrapper{wanted}.py")
                middle = time.monotonic()
                if was_adapted := not done.returncode:
                    done = harness(Path(place), "check", f"wrapper{wanted}.py:attention", "-x", "--no-shrink")
                is_met = was_adapted and done.returncode == wanted
                missed += not is_met
                print(
                    f"{name:20} {'twin fails' if wanted else 'passes':10} {'yes' if is_met else 'NO':3} "
                    f"adapt {middle - start:.0f} s, check {time.monotonic() - middle:.0f} s",
                    *[done.stdout[-2000:] + done.stderr[-2000:]] * (not is_met),
                    flush=True,
                )
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
