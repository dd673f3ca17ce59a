"""Hard inputs through the C entry point, against float64, for each build of the kernels."""

import ctypes
import mmap

import extra_builds
import numpy as np
import pytest
from library_calls import FMHA, Library, attention, tensor
from program_runs import BIN

EXTRA = {"standin": extra_builds.standin_library, "16-lanes": extra_builds.sixteen_lane_library}


@pytest.fixture(
    params=[
        "portable",
        "avx2",
        "avx512",
        *(pytest.param(name, marks=pytest.mark.toolchain) for name in EXTRA),
    ]
)
def library(request, instruction_sets, monkeypatch):
    name = request.param
    if name not in (*EXTRA, *instruction_sets):
        pytest.skip(f"this CPU has no {name}")
    monkeypatch.setenv("FMHA_ISA", "portable" if name in EXTRA else name)
    library = Library(EXTRA[name]() if name in EXTRA else BIN / "libfmha.so")
    # The CUDA kernel rounds each weight to fp16. The CPU kernel's error is a few dozen roundings of fp32.
    library.weight_error = 2.0**-11 * (name == "standin") + 2.0**-18
    return library


def inputs(s_q=70, s_kv=300, d=24, dv=20, batch=1, heads=2):
    random = np.random.default_rng(0)
    shapes = ((batch, heads, s_q, d), (batch, 1, s_kv, d), (batch, 1, s_kv, dv))
    return [random.integers(-8, 9, shape).astype(np.float16) / 4 for shape in shapes]


def assert_matches(library, q, k, v, *features, scale=0.2, visible=True, **fields):
    lse = np.zeros((*q.shape[:3], 1), np.float32)
    out = library.attend(q, k, v, "FP16_FP32", "LSE", *features, scale=scale, lse=tensor(lse), **fields)
    expected, expected_lse = attention(q, k, v, scale, visible, fields.get("softcap"))
    np.testing.assert_allclose(out, expected, rtol=0, atol=library.weight_error * float(abs(v).max()))
    np.testing.assert_allclose(lse[..., 0], expected_lse, rtol=2.0**-23, atol=2.0**-18)


def causal(s_q, s_kv):
    return np.tri(s_q, s_kv, s_kv - s_q, dtype=bool)


@pytest.mark.parametrize("shift", [-60000, 60000])
def test_scores_shifted_far(library, shift):
    q, k, v = inputs()
    q[..., 0], k[..., 0] = 8, shift
    assert_matches(library, q, k, v)


@pytest.mark.parametrize("slope", [-4, 4])
def test_scores_that_climb_or_fall_across_tiles(library, slope):
    q, k, v = inputs()
    q[..., 0], k[..., 0] = slope, np.arange(300)
    assert_matches(library, q, k, v, "CAUSAL", visible=causal(70, 300))


@pytest.mark.parametrize("scale", [0, -0.3, 1e-35])
def test_odd_scales_with_empty_rows(library, scale):
    assert_matches(library, *inputs(90, 50), "CAUSAL", scale=scale, visible=causal(90, 50))


@pytest.mark.parametrize("softcap", [0.01, 2, 50, 1e6])
def test_softcaps(library, softcap):
    assert_matches(library, *inputs(), "SOFTCAP", softcap=softcap)


def test_a_mask_hides_a_huge_score_and_whole_rows(library):
    q, k, v = inputs(batch=2)
    mask = np.random.default_rng(1).random((2, 2, 70, 300)) < 0.5
    k[:, :, 131], mask[..., 131], mask[:, :, 5], mask[:, :, 6, :200] = 60000, False, False, False
    assert_matches(library, q, k, v, "MASK", visible=mask, mask=tensor(mask))


def test_chunks_floor_negative_positions(library):
    position, key = np.arange(90)[:, None] - 40, np.arange(50)
    assert_matches(library, *inputs(90, 50), "CHUNKS", chunk_size=7, visible=position // 7 == key // 7)


def test_windows_as_wide_as_an_int64(library):
    widest = {"window_left": 2**63 - 1, "window_right": 2**63 - 1}
    assert_matches(library, *inputs(90, 50), "WINDOW_LEFT", "WINDOW_RIGHT", **widest)


def test_decoding_scales(library):
    q, k, v = inputs()
    out = library.attend(
        q, k, v, "FP16_FP32", "DECODE_SCALES", scale=0.25, q_scale=2, k_scale=0.25, v_scale=3
    )
    np.testing.assert_allclose(out, 3 * attention(q, k, v, 0.125)[0], rtol=0, atol=6 * library.weight_error)


@pytest.mark.parametrize("precision", ["FP16", "FP16_FP32"])
@pytest.mark.parametrize("features", [(), ("SOFTCAP",)])
def test_nan_in_a_query_reaches_its_row_and_no_other(library, precision, features):
    q, k, v = inputs()
    q.view(np.uint16)[0, 1, 33, 7] = 0xFFFF
    expected = np.zeros((1, 2, 70, 20), bool)
    expected[0, 1, 33] = True
    assert np.array_equal(np.isnan(library.attend(q, k, v, precision, *features, softcap=5)), expected)


def test_offsets_past_two_to_the_31(library):
    far = 2**31 + 1001
    memory = np.frombuffer(mmap.mmap(-1, 2 * far + 10**6, flags=mmap.MAP_PRIVATE), np.float16)
    spread = []
    for n, array in enumerate(inputs(2, 2, batch=2)):
        strides = list(array.strides)
        strides[(0, 2, 2)[n]] = 2 * far
        spread.append(np.lib.stride_tricks.as_strided(memory[n * 10001 :], array.shape, strides))
        spread[-1][...] = array
    assert_matches(library, *spread)


def test_nothing_past_the_last_element_is_touched(library):
    def before_a_wall(array):
        size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
        wall = ctypes.c_void_p(memory.ctypes.data + size)
        assert ctypes.CDLL(None).mprotect(wall, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        moved = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
        moved[...] = array
        return moved

    assert_matches(library, *map(before_a_wall, inputs(19, 37, 21, 13)))


def test_results_do_not_depend_on_the_threads(library, monkeypatch):
    q, k, v = inputs(600, 600, heads=1)
    results = set()
    for threads in ("1", "2", "7"):
        monkeypatch.setenv("FMHA_THREADS", threads)
        results.add(library.attend(q, k, v, "FP16", "CAUSAL", "WINDOW_LEFT", window_left=200).tobytes())
    assert len(results) == 1


def through_one_key(library, values, precision, **fields):
    """With a single key the output is V, so it shows the conversions alone. 37 leaves each row a tail."""
    v = np.resize(values, (-(-values.size // 37), 1, 1, 37))
    zeros = np.zeros_like(v[..., :1])
    return library.attend(zeros, zeros, v, precision, **fields).ravel()[: values.size]


def number_formats():
    torch = pytest.importorskip("torch")
    types = {
        "FP16_FP32": torch.float16,
        "BF16": torch.bfloat16,
        "E4M3": torch.float8_e4m3fn,
        "INT8": torch.int8,
    }
    for precision, dtype in types.items():
        codes = np.arange(256**dtype.itemsize).astype(f"i{dtype.itemsize}")
        yield torch, precision, dtype, codes, torch.from_numpy(codes).view(dtype).float().numpy()


def test_every_code_of_every_format_decodes(isa):
    library = Library(BIN / "libfmha.so")
    for _, precision, _, codes, values in number_formats():
        np.testing.assert_array_equal(through_one_key(library, codes, precision), values)


def test_every_tie_of_every_format_rounds_to_even(isa):
    library = Library(BIN / "libfmha.so")
    for torch, precision, dtype, codes, values in number_formats():
        finite = np.unique(values[np.isfinite(values)])
        ties = finite[:-1] / 2 + finite[1:] / 2
        beyond = np.float32([-3.4e38, -65520, 65519, 3.4e38])
        x = np.concatenate([finite, ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf), beyond])
        stored = through_one_key(library, x, "FP32", out_precision=FMHA[precision], out_type=codes.dtype)
        exact = torch.from_numpy(x.clip(finite[0], finite[-1]) if dtype.itemsize == 1 else x)
        expected = (exact.round() if precision == "INT8" else exact).to(dtype)
        np.testing.assert_array_equal(torch.from_numpy(stored).view(dtype).float(), expected.float())
