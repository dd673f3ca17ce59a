"""`--isolate`: the kernel in a process of its own, which holds neither the oracle nor the answer."""
