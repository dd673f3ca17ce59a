"""A numerical model of a right kernel and of NVIDIA's check, on the data that a case's flags describe.

It shares no code with the harness. Where the real arithmetic is not known, it takes the less accurate
of the usual choices. Run it to print the figures in docs/binaries.md.
"""

import numpy as np
import torch

TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn}
EPSILONS = {"fp16": 0.015, "bf16": 0.025, "e4m3": 0.15}
KEYS_A_TILE, KEYS_A_PRODUCT = 64, 16


def rounded(values, name):
    return torch.from_numpy(np.asarray(values, np.float32)).to(TYPES[name]).float().numpy()


class Simulation:
    """`rows` queries that each see all of the case's keys."""

    def __init__(self, case, rows=64, seed=0):
        self.case, self.type = case, case.precision[:4]
        self.epsilon = EPSILONS[self.type] if case.epsilon is None else case.epsilon
        self._random = np.random.default_rng(seed)
        self._sums_in_fp16 = case.precision in ("fp16", "e4m3_fp16")
        d, keys = case.head_dim, case.seq_len
        self._products = self._draw("q", 5, (rows, d)) @ self._draw("k", 3, (d, keys))
        self._v = self._draw("v", 5, (keys, case.head_dim_v or d))
        self._scale = np.float32(case.scale_bmm1 or d**-0.5)
        self._out_scale = (case.scale_bmm2 or 0.25) if self.type == "e4m3" else 1

    def kernel(self, keys=None):
        """Online softmax over the first `keys`. It scales the scores in the accumulator's type."""
        scores = self._capped(self._summed(self._summed(self._products) * self._summed(self._scale)), 2**-11)
        top, total = np.full((len(scores), 1), -np.inf, np.float32), 0
        out = np.zeros((len(scores), self._v.shape[1]), np.float32)
        for start in range(0, keys or self.case.seq_len, KEYS_A_TILE):
            tile = slice(start, start + KEYS_A_TILE)
            new_top = np.maximum(top, scores[:, tile].max(1, keepdims=True))
            decay, weights, top = np.exp(top - new_top), np.exp(scores[:, tile] - new_top), new_top
            total = total * decay + weights.sum(1, keepdims=True)
            out = self._add_products(self._summed(out * decay), weights, self._v[tile])
        return rounded(out / total * self._out_scale, self.type)

    def reference(self):
        """Not fused: the scores, the normalised weights and the sums are each rounded."""
        scores = self._capped(self._summed(self._products * self._scale), 0)
        weights = np.exp(scores - scores.max(1, keepdims=True))
        out = self._add_products(0, weights / weights.sum(1, keepdims=True), self._v)
        return rounded(out * self._out_scale, self.type)

    def errors(self, found, expected):
        """In units of epsilon, so that an element fails above 1."""
        size = abs(found) + abs(expected)
        return abs(found - expected) / np.where(size <= self.epsilon, 1, size) / self.epsilon

    def _draw(self, name, usual_range, shape):
        if self.case.ones or getattr(self.case, f"ones_{name}"):
            return np.ones(shape, np.float32)
        count, scale = getattr(self.case, f"range_{name}") or usual_range, getattr(self.case, f"scale_{name}")
        if scale is None:
            scale = 0.125 if name == "v" and self.type != "e4m3" else 1
        return rounded((self._random.integers(count, size=shape) - count // 2) * scale, self.type)

    def _summed(self, values):
        return np.float32(np.float16(values)) if self._sums_in_fp16 else values

    def _capped(self, scores, tanh_error):
        if not (cap := self.case.softcap):
            return scores
        noise = 1 + self._random.uniform(-tanh_error, tanh_error, scores.shape)
        return np.float32(cap * np.tanh(scores / cap) * noise)

    def _add_products(self, out, weights, v):
        weights = rounded(weights, self.type)
        if not self._sums_in_fp16:
            return out + weights @ v
        for at in range(0, len(v), KEYS_A_PRODUCT):
            out = self._summed(out + weights[:, at : at + KEYS_A_PRODUCT] @ v[at : at + KEYS_A_PRODUCT])
        return out


if __name__ == "__main__":
    from fmha_harness import FmhaArgs
    from fmha_harness.kernels.binaries.decisive_data import blind_spot

    print("A right kernel's worst error, in units of epsilon, over 256 rows at d = 128")
    for precision in ("fp16", "fp16_fp32", "bf16", "e4m3"):
        for keys in (1024, 16384, 65536):
            own = FmhaArgs(keys, keys, 128, precision=precision)
            cases = {
                "-range-v 4": own._replace(range_v=4, scale_v=4.0 if precision == "e4m3" else None),
                "second launch": blind_spot(own).decisive,
                "with a softcap": blind_spot(own._replace(softcap=2.0)).decisive,
            }
            runs = {name: Simulation(case, rows=256) for name, case in cases.items()}
            worst = (f"{name}: {s.errors(s.kernel(), s.reference()).max():.2f}" for name, s in runs.items())
            print(f"{precision:10}{keys:6} keys", *worst, sep="   ")
