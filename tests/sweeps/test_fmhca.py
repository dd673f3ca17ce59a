"""Cross attention. Select with `-m fmhca`."""

from fmha_harness import Sweep, combinations_fmhca
from rules import sm80_only

test_fmhca = Sweep(
    combinations_fmhca, rules=[sm80_only], exe_path="bin/fmhca.exe", marks="fmhca", on_request=True
)
