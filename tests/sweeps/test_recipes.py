"""One sweep for each precision recipe, on the `emulated` kernel unless you name yours.

Select with `-m recipes`. `fmha-harness plan -m recipes --gpu all,accelerators` shows where each can run.
"""

from fmha_harness import RECIPES, Sweep, grid

for name in RECIPES:
    cases = grid(
        recipe=name, seq_len=[129, 512], head_dim=[64, 192], batch=2, num_head=2, causal=[False, True]
    )
    globals()[f"test_{name}"] = Sweep(cases, exe_path="emulated", marks="recipes", on_request=True)
