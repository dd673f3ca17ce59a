"""Small Triton kernels, one for each operation. As a script, it saves what Triton's interpreter makes of them."""

import importlib.util
import sys
from pathlib import Path

import torch

PROGRAMS, ROWS, COLUMNS = 5, 16, 32
FLOATS, INTEGERS = ("float32", "float16", "float64"), ("int8", "int16", "int32", "int64", "uint8", "uint32")

# `a` and `b` are tiles of the type, `n` is a count that differs between programs, and `p` points to `a`'s tile.
EXACT = {
    **dict.fromkeys(("a + b", "a - b", "a * b", "tl.maximum(a, b)", "tl.minimum(a, b)"), FLOATS + INTEGERS),
    **dict.fromkeys(
        (f"a {relation} b" for relation in ("<", "<=", ">", ">=", "==", "!=")), ("float32", "int32", "uint8")
    ),
    **dict.fromkeys(("a & b", "a | b", "a ^ b", "a // (b | 1)", "a % (b | 1)"), INTEGERS),
    **dict.fromkeys(
        ("a << (b & 7)", "a >> (b & 7)", "a.to(tl.float32)", "a.to(tl.int64)", "a.to(tl.int8)"), INTEGERS
    ),
    **dict.fromkeys(
        ("a / b", "a % b", "tl.abs(a)", "-a", "tl.floor(a)", "tl.ceil(a)"), ("float32", "float64")
    ),
    **dict.fromkeys(
        ("a.to(tl.float16)", "a.to(tl.float64)", "(a * 9).to(tl.int32)", "tl.clamp(a, -0.5, 1.0)"), FLOATS
    ),
    **dict.fromkeys(
        ("tl.where(a > b, a, b * 2)", "tl.max(a, 0)", "tl.min(a, 1)", "tl.max(a)"), ("float32", "int32")
    ),
    **dict.fromkeys(
        ("tl.argmax(a, 1)", "tl.argmin(a, 0)", "tl.trans(a)", "tl.reshape(a, 8, 64)"), ("float32", "int32")
    ),
    **dict.fromkeys(
        ("tl.sum(a, 1)", "tl.cumsum(a, 1)", "tl.cumsum(a, 0, reverse=True)", "tl.xor_sum(a, 1)"), ("int32",)
    ),
    **dict.fromkeys(
        ("tl.flip(a, 1)", "tl.sort(a)", "tl.gather(a, b & 31, 1)", "tl.interleave(a, b)"), ("int32",)
    ),
    "tl.reshape(rows * 32 + columns, 512) < n * 40": ("int32",),
    "tl.split(tl.arange(0, 256)[:, None] * 2 + tl.arange(0, 2)[None, :])[1] % 7": ("int32",),
    "tl.umulhi(a, b)": ("uint32",),
    "tl.randint(7, a)": ("int32",),
    "tl.rand(7, a)": ("int32",),
    "a.to(tl.int32, bitcast=True)": ("float32",),
    "a.to(tl.int16, bitcast=True)": ("float16",),
    "tl.split(tl.reshape(a, 16, 16, 2))[1]": ("float32",),
    "tl.permute(tl.join(a, b), 2, 0, 1)": ("float16",),
    "tl.dot(a, tl.trans(b), out_dtype=tl.int32)": ("int8",),
    "(a > 0) & ~(b > 0) | (a == b)": ("int32",),
    "tl.load(p, (rows < n) & (columns % 3 > 0), -2)": ("float16", "int8"),
    "tl.load(p - columns + columns // 2, rows >= n, 1)": ("float32",),
    "tl.load(first + tl.arange(0, 16)[None, :] * 32 + tl.arange(0, 32)[:, None])": ("float16",),
    "tl.load(p.to(tl.pointer_type(tl.int8)) + 1)": ("int32",),
    "tl.load(p.to(tl.int64).to(tl.pointer_type(tl.float32)))": ("float32",),
    "tl.load(tl.where(rows < n, p, other + rows * 32 + columns))": ("float32",),
    "loop(a, b, n)": ("float32", "int32"),
    "backwards(a, n)": ("int32",),
    "nested(a, p, n)": ("int32",),
    "until(a, n)": ("int32",),
    "early(a, b, n)": ("float32",),
    "early_in_a_loop(a, b, n)": ("float32",),
}
CLOSE = {
    **dict.fromkeys(
        (f"tl.{name}(a)" for name in ("exp", "exp2", "sin", "cos", "erf", "sigmoid")), ("float32", "float64")
    ),
    **dict.fromkeys(
        (f"tl.{name}(a * a)" for name in ("log", "log2", "sqrt", "rsqrt", "sqrt_rn")), ("float32",)
    ),
    **dict.fromkeys(("tl.fma(a, b, a)", "tl.div_rn(a, b)", "tl.sum(a, 0)", "tl.cumsum(a, 1)"), ("float32",)),
    "tl.softmax(a)": ("float32",),
    "tl.associative_scan((tl.sigmoid(a), b), 1, recurrence)[1]": ("float32",),
    'tl.dot(a, tl.trans(b), input_precision="ieee")': ("float32", "float16"),
    'tl.dot(tl.reshape(a, 1, 16, 32), tl.reshape(b, 1, 32, 16), input_precision="ieee")': ("float32",),
}
_HELPERS = """
import triton
import triton.language as tl

@triton.jit
def recurrence(decay, value, next_decay, next_value):
    return decay * next_decay, value * next_decay + next_value

@triton.jit
def loop(a, b, n):
    for i in range(2, n, 3):
        a, b = b + i, a
    return a - b

@triton.jit
def backwards(a, n):
    for i in range(n, 1, -2):
        a = a * 3 + i
    return a

@triton.jit
def nested(a, p, n):
    for i in range(n):
        for j in range(i % 3):
            if (i + n) % 2 == 0:
                a += tl.load(p) * j
            else:
                a ^= i
    return a

@triton.jit
def until(a, n):
    while n > 1:
        a += n
        n = n // 2 if n % 2 == 0 else 3 * n + 1
    return a

@triton.jit
def early(a, b, n):
    if n > 8:
        return a
    if n % 2 == 0:
        return b
    return a + b

@triton.jit
def early_in_a_loop(a, b, n):
    for i in range(3):
        a = early(a, b, n + i)
    return a
"""
_KERNEL = """
@triton.jit
def kernel_{number}(left, right, counts, floats, integers):
    program = tl.program_id(0)
    rows, columns = tl.arange(0, 16)[:, None], tl.arange(0, 32)[None, :]
    first, other = left + program * 512, right + program * 512
    p = first + rows * 32 + columns
    a, b, n = tl.load(p), tl.load(other + rows * 32 + columns), tl.load(counts + program)
    result = {expression}
    flat = tl.ravel(result + tl.zeros((1,), result.dtype)) if len(result.shape) == 0 else tl.ravel(result)
    at = program * 1024 + tl.arange(0, flat.shape[0])
    tl.store((floats if flat.dtype.is_floating() else integers) + at, flat)
"""
CASES = [(expression, dtype) for expression, dtypes in (EXACT | CLOSE).items() for dtype in dtypes]


def kernels(folder):
    expressions = list(EXACT | CLOSE)
    path = Path(folder, "one_for_each.py")
    path.write_text(
        _HELPERS + "".join(_KERNEL.format(number=n, expression=e) for n, e in enumerate(expressions))
    )
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return {expression: getattr(module, f"kernel_{n}") for n, expression in enumerate(expressions)}


def result_of(kernel, dtype):
    """On seeded tiles. Integers have their whole range, so that sums and products wrap."""
    seeded, shape = torch.Generator().manual_seed(0), (2, PROGRAMS, ROWS, COLUMNS)
    values = torch.randn(shape, generator=seeded, dtype=torch.float64)
    if dtype in INTEGERS:
        values = torch.randint(-(2**62), 2**62, shape, generator=seeded)
    values[1, :, 0] = values[0, :, 0]
    left, right = (part.to(getattr(torch, dtype)) for part in values)
    results = torch.zeros(PROGRAMS, 1024, dtype=torch.float64), torch.zeros(PROGRAMS, 1024, dtype=torch.int64)
    kernel[(PROGRAMS,)](left, right, torch.tensor([7, 0, 12, 3, 6], dtype=torch.int32), *results)
    return results


if __name__ == "__main__":
    interpreted = kernels(sys.argv[1])
    results = {case: result_of(interpreted[case[0]], case[1]) for case in CASES}
    torch.save(results, Path(sys.argv[1], "interpreted.pt"))
