"""Cross attention. Select with `-m fmhca`."""

from fmha_harness import Sweep, combinations_fmhca, rule
from rules import sm80_only

test_fmhca = Sweep(
    combinations_fmhca,
    rules=[rule(kinds="binary")(sm80_only)],
    exe_path="bin/fmhca.exe",
    marks="fmhca",
    on_request=True,
)
