"""What the C entry point accepts and refuses, and the example that the docs show."""

import ctypes
import subprocess

import extra_builds
import numpy as np
import pytest
from library_calls import FMHA, Library, Tensor, attention, dense
from program_runs import BIN

from fmha_harness.bundled import CSRC
from fmha_harness.bundled.toolchain import find_toolchain

NOWHERE = 8  # not NULL, and fatal to read


@pytest.fixture(scope="module")
def library():
    return Library(BIN / "libfmha.so")


def unreadable(*features, **fields):
    array = np.zeros((2, 4, 8, 16), np.float16)
    tensors = dict.fromkeys(("q", "k", "v", "out"), Tensor(NOWHERE))
    params = dense(array, array, array, array, "FP16", *features)
    for name, value in {**tensors, **fields}.items():
        setattr(params, name, value)
    return params


def test_supports_reads_no_data(library):
    pointers = ("alibi_slopes", "sinks", "cu_seqlens_q", "q_lens", "kv_lens", "block_table")
    features = ("ALIBI", "SINKS", "PACKED_Q", "Q_LENS", "KV_LENS", "PAGED_KV", "MASK", "LSE")
    fields = {"mask": Tensor(NOWHERE), "lse": Tensor(NOWHERE), **dict.fromkeys(pointers, NOWHERE)}
    assert library.call("fmha_supports", unreadable(*features, page_size=3, **fields)) == (0, "")


@pytest.mark.parametrize("function", ["fmha_supports", "fmha_forward"])
@pytest.mark.parametrize(
    ("params", "status", "reason"),
    [
        (unreadable(version=2), "UNSUPPORTED", "version"),
        (unreadable(features=1 << 30), "UNSUPPORTED", "unknown bit"),
        (unreadable(precision=9), "UNSUPPORTED", "precision"),
        (unreadable(s_kv=2**40), "UNSUPPORTED", "longer than"),
        (unreadable(d=5000), "UNSUPPORTED", "above 4096"),
        (unreadable(batch=2**62), "UNSUPPORTED", "query rows"),
        (unreadable(memory=FMHA["DEVICE"], precision=FMHA["FP32"]), "UNSUPPORTED", ""),
        (unreadable(kv_heads=3), "INVALID", "divide"),
        (unreadable(kv_heads=0), "INVALID", "divide"),
        (unreadable(s_q=-1), "INVALID", "negative"),
        (unreadable(scale=float("nan")), "INVALID", "finite"),
        (unreadable(v=Tensor()), "INVALID", "NULL"),
        (unreadable("SINKS"), "INVALID", "sinks is NULL"),
        (unreadable("SOFTCAP"), "INVALID", "softcap"),
        (unreadable("CHUNKS"), "INVALID", "chunk_size"),
        (unreadable("PAGED_KV"), "INVALID", "page_size"),
    ],
)
def test_refusals(library, function, params, status, reason):
    code, said = library.call(function, params)
    assert code == FMHA[status]
    assert said
    assert reason in said


def test_a_length_past_the_tensor_is_refused(library):
    lengths = np.int32([8, 9])
    code, reason = library.call("fmha_forward", unreadable("KV_LENS", kv_lens=lengths.ctypes.data))
    assert code == FMHA["INVALID"]
    assert "sequence 1 has 8 queries and 9 keys" in reason


@pytest.mark.parametrize("empty", ["batch", "s_q"])
def test_no_rows_is_no_work(library, empty):
    assert library.call("fmha_forward", unreadable(q=Tensor(), **{empty: 0})) == (0, "")


def test_a_reason_stays_within_its_buffer(library):
    buffer = ctypes.create_string_buffer(b"#" * 8)
    assert library.dll.fmha_supports(None, buffer, ctypes.c_size_t(4)) == FMHA["INVALID"]
    assert buffer.raw == b"par\0####\0"
    assert library.dll.fmha_supports(None, None, ctypes.c_size_t(0)) == FMHA["INVALID"]


def test_the_header_is_plain_c():
    strict = ["-x", "c", "-std=c99", "-pedantic", "-Wall", "-Werror", "-fsyntax-only"]
    subprocess.run([*find_toolchain(cuda=False).cxx, *strict, CSRC / "fmha.h"], check=True)


@pytest.mark.toolchain
def test_the_example_computes_attention_and_refuses_the_rest():
    example = Library(extra_builds.example_library("my_kernel"))
    random = np.random.default_rng(0)
    shapes = ((2, 4, 9, 8), (2, 2, 7, 8), (2, 2, 7, 5))
    q, k, v = (random.standard_normal(shape, np.float32) for shape in shapes)
    for features, visible in (((), True), (("CAUSAL",), np.tri(9, 7, -2, dtype=bool))):
        expected, _ = attention(q, k, v, 8**-0.5, visible)
        np.testing.assert_allclose(example.attend(q, k, v, "FP32", *features), expected, rtol=2.0**-23)
    assert example.call("fmha_forward", unreadable()) == (FMHA["UNSUPPORTED"], "only fp32")
