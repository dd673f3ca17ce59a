"""What --isolate adds to the smoke tier of a correct kernel. `python isolation.py KERNEL` takes another."""

import sys

from _measure import HARNESS, judge, seconds

if __name__ == "__main__":
    kernel = sys.argv[1] if sys.argv[1:] else "torch-sdpa"
    plain, isolated = (seconds([*HARNESS, "check", kernel, *more]) for more in ((), ["--isolate"]))
    print(f"check {kernel}: {plain:.1f} s, and {isolated:.1f} s isolated")
    sys.exit(not judge("isolated / plain", isolated / plain, at_most=1.5))
