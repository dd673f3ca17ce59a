"""What Triton's interpreter gets wrong or lacks, held to torch; and the checks of each access."""

import inspect
import math

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

from fmha_harness.simulator.errors import BadAccess, NotSimulated

pytestmark = pytest.mark.usefixtures("simulated")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def place_of(kernel, words):
    lines, first = inspect.getsourcelines(kernel.fn)
    return f"test_executor.py:{first + next(at for at, line in enumerate(lines) if words in line)}"


@triton.jit
def convert(source, target, ROUNDING: tl.constexpr):
    at = tl.arange(0, 4096)
    tl.store(target + at, tl.load(source + at).to(target.dtype.element_ty, fp_downcast_rounding=ROUNDING))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_narrow_floats_round_and_only_8_bits_saturate(dtype):
    values = randn(4096) * torch.logspace(-9, 6, 4096)
    nearest, cut = torch.empty(4096, dtype=dtype), torch.empty(4096, dtype=dtype)
    convert[(1,)](values, nearest, "rtne")
    largest = torch.finfo(dtype).max if dtype.itemsize == 1 else math.inf
    assert torch.equal(nearest.float(), values.clamp(-largest, largest).to(dtype).float())
    convert[(1,)](values, cut, "rtz")
    every = (
        torch.arange(1 << 8 * dtype.itemsize - 1)
        .to([torch.int8, torch.int16][dtype.itemsize - 1])
        .view(dtype)
        .float()
    )
    every = every[every.isfinite()]
    assert torch.equal(
        cut.float(), every[torch.bucketize(values.abs(), every, right=True) - 1] * values.sign()
    )


def test_each_step_in_bf16_is_rounded():
    @triton.jit
    def kernel(x):
        at = x + tl.arange(0, 256)
        tl.store(at, tl.load(at) * tl.load(at) + tl.load(at))

    values = randn(256, dtype=torch.bfloat16)
    kernel[(1,)](found := values.clone())
    assert torch.equal(found, values * values + values)


@pytest.mark.parametrize(("precision", "kept_bits"), [("tf32", 10), ("ieee", 23), ("tf32x3", 23)])
def test_tf32_cuts_the_operands(precision, kept_bits):
    @triton.jit
    def kernel(a, b, PRECISION: tl.constexpr):
        at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        tl.store(a + at, tl.dot(tl.load(a + at), tl.load(b + at), input_precision=PRECISION))

    values = randn(16, 16)
    kernel[(1,)](found := values.clone(), torch.eye(16), precision)
    assert torch.equal(found, (values.view(torch.int32) & -1 << 23 - kept_bits).view(torch.float32))


def test_programs_that_compute_one_row_at_different_places_in_their_tiles_agree():
    @triton.jit
    def kernel(a, b, out):
        rows, columns = tl.program_id(0) * 5 + tl.arange(0, 16)[:, None], tl.arange(0, 64)
        product = tl.dot(
            tl.load(a + rows * 64 + columns[None, :]), tl.load(b + columns[:, None] * 64 + columns[None, :])
        )
        tl.store(out + rows * 64 + columns[None, :], product / tl.sum(product, 1, keep_dims=True))

    kernel[(20,)](randn(111, 64), randn(64, 64), found := torch.full((111, 64), math.nan))
    assert found.isfinite().all()


def test_libdevice():
    @triton.jit
    def kernel(x, out):
        at = tl.arange(0, 64)
        a = tl.load(x + at)
        results = (
            libdevice.tanh(a), libdevice.fast_expf(a), libdevice.exp2(a), libdevice.log1p(a * a), libdevice.erf(a),
            libdevice.pow(a * a, a), libdevice.rsqrt(a * a), libdevice.fast_dividef(a, a + 9), libdevice.rint(a),
            libdevice.isnan(a).to(tl.float32),
        )  # fmt: skip
        for i in tl.static_range(10):
            tl.store(out + i * 64 + at, results[i])

    a, found = randn(64), torch.empty(10, 64)
    kernel[(1,)](a, found)
    wanted = [a.tanh(), a.exp(), a.exp2(), (a * a).log1p(), a.erf(), (a * a) ** a, 1 / a.abs(), a / (a + 9)]
    torch.testing.assert_close(found, torch.stack([*wanted, a.round(), 0 * a]))


def test_descriptors_pad_and_clip_at_the_edges():
    @triton.jit
    def kernel(source, target, rows):
        made = tl.make_tensor_descriptor(target, [rows, 32], [32, 1], [16, 32])
        tile = source.load([tl.program_id(0) * 16, 0])
        made.store([tl.program_id(0) * 16, 0], tile + tl.sum(tile, 0)[None, :])

    values, found = randn(20, 32), torch.empty(20, 32)
    kernel[(2,)](TensorDescriptor.from_tensor(values, [16, 32]), found, 20)
    torch.testing.assert_close(found, torch.cat([part + part.sum(0) for part in values.split(16)]))


@pytest.mark.skipif(triton.__version__ >= "3.9", reason="it has no block pointers")
def test_block_pointers_are_checked_only_where_they_say_so():
    @triton.jit
    def kernel(x, out, rows, CHECK: tl.constexpr):
        block = tl.make_block_ptr(x, (rows, 32), (32, 1), (0, 0), (16, 32), (1, 0))
        total = tl.zeros((32,), tl.float32)
        for _ in range(0, rows, 16):
            total += tl.sum(
                tl.load(block, boundary_check=(0,), padding_option="zero") if CHECK else tl.load(block), 0
            )
            block = tl.advance(block, (16, 0))
        tl.store(out + tl.arange(0, 32), total)

    values, found = randn(20, 32), torch.empty(32)
    kernel[(1,)](values, found, 20, True)
    torch.testing.assert_close(found, values.sum(0))
    with pytest.raises(BadAccess, match="reads past the end of `x`"):
        kernel[(1,)](values, found, 20, False)


def test_atomics_take_turns():
    @triton.jit
    def kernel(x, sums, peaks, counter, tickets):
        values = tl.load(x + tl.program_id(0) * 8 + tl.arange(0, 8))
        tl.atomic_add(sums + tl.arange(0, 8) % 2, values)
        tl.atomic_max(peaks + tl.arange(0, 8), values)
        tl.store(tickets + tl.program_id(0), tl.atomic_add(counter, 1))

    values, sums, peaks, tickets = randn(50, 8), torch.zeros(2), torch.full((8,), -9.0), torch.empty(50).int()
    kernel[(50,)](values, sums, peaks, torch.zeros(1).int(), tickets)
    torch.testing.assert_close(sums, values.view(-1, 2).sum(0))
    assert torch.equal(peaks, values.amax(0))
    assert sorted(tickets.tolist()) == list(range(50))


def test_inline_assembly_is_refused_by_name_and_line_only_if_it_is_reached():
    @triton.jit
    def kernel(x, n):
        if n > 2:
            a = tl.load(x)
            a = tl.inline_asm_elementwise("ex2.approx.f32 $0, $1;", "=r,r", [a], tl.float32, True, 1)
            tl.store(x, a)

    kernel[(1,)](randn(1), 2)
    with pytest.raises(
        NotSimulated, match=f"{place_of(kernel, 'inline_asm')}: the simulator lacks inline assembly"
    ):
        kernel[(1,)](randn(1), 3)


@triton.jit
def copy(source, target, shift, count):
    at = tl.program_id(0) * 256 + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    values = tl.load(source + shift + at, at < count)
    tl.store(target + at, values, at < count)


def test_an_access_is_held_to_its_tensor_to_the_element(gpu):
    whole = randn(700)
    with gpu.running({"k": whole[100:600]}, as_cuda=False):
        copy[(2,)](whole[100:600], torch.empty(500), 0, 500)
        for shift, words in ((1, r"\(1\) reads past the end"), (-1, r"\(0\) reads before the start")):
            with pytest.raises(
                BadAccess, match=rf"{place_of(copy, 'tl.load')}: program {words} of `source` \(from k,"
            ):
                copy[(2,)](whole[100:600], torch.empty(500), shift, 500)


def test_a_slice_may_be_read_beyond_but_not_written_beyond():
    whole = randn(500)
    copy[(2,)](whole[:10], found := torch.empty(500), 0, 500)
    assert torch.equal(found, whole)
    with pytest.raises(BadAccess, match=r"writes past the end of `target`.* at the offset 499"):
        copy[(2,)](whole, found[:499], 0, 500)


def test_a_table_of_pointers_is_followed(gpu):
    @triton.jit
    def kernel(table, out, at):
        tl.store(
            out + tl.program_id(0),
            tl.load(tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32)) + at),
        )

    parts, found = [randn(4), randn(4) + 1], torch.empty(2)
    with gpu.running({}):
        table = torch.tensor([part.data_ptr() for part in parts], device="cuda")
    kernel[(2,)](table, found, 3)
    assert found.tolist() == [part[3] for part in parts]
    with pytest.raises(BadAccess, match="an address that is in no tensor"):
        kernel[(2,)](table, found, 4)


@pytest.mark.parametrize("row", [2, 4])
def test_an_offset_that_wraps_is_named_even_if_it_lands_within_the_tensor(row):
    @triton.jit
    def kernel(x, out, stride, row, WIDE: tl.constexpr):
        rows = tl.arange(0, 8).to(tl.int64) if WIDE else tl.arange(0, 8)
        tl.store(out + tl.arange(0, 8), tl.load(x + rows * stride, rows == row))

    huge, found = torch.empty((4 << 30) + 1, dtype=torch.int8), torch.empty(8, dtype=torch.int8)
    huge[row << 30] = 5
    kernel[(1,)](huge, found, 1 << 30, row, True)
    assert found[row] == 5
    kernel[(1,)](huge, found, 1 << 30, 0, False)  # only lanes that are off wrap
    with pytest.raises(BadAccess, match=f"wrapped in 32 bits from {row << 30}"):
        kernel[(1,)](huge, found, 1 << 30, row, False)


@triton.jit
def neighbours(x, read_from, write_to, value, PADDING: tl.constexpr):
    """A large tile makes the programs run one after the other."""
    program = tl.program_id(0)
    seen = tl.sum(tl.load(x + tl.load(read_from + program) + tl.zeros((PADDING,), tl.int32)))
    tl.store(x + tl.load(write_to + program), tl.load(value + program) + 0 * seen)


@pytest.mark.parametrize("padding", [1, 1 << 17])
@pytest.mark.parametrize(
    ("reads", "writes", "values", "race"),
    [
        ([0, 1], [0, 1], [1, 2], None),
        ([2, 2], [0, 0], [1, 1], None),
        ([2, 2], [0, 0], [1, 2], "writes [12] there"),
        ([1, 2], [0, 1], [1, 2], "reads it"),
        ([2, 0], [0, 1], [1, 2], "(reads|writes) it"),
    ],
)
def test_a_race_is_found_whichever_program_runs_first(reads, writes, values, race, padding):
    arguments = (
        torch.zeros(3),
        torch.tensor(reads),
        torch.tensor(writes),
        torch.tensor(values).float(),
        padding,
    )
    if race is None:
        neighbours[(2,)](*arguments)
        assert arguments[0][writes].tolist() == values
    else:
        with pytest.raises(BadAccess, match=rf"a race: program \(\d\) .*`x`.* program \(\d\) .*{race}"):
            neighbours[(2,)](*arguments)


@triton.jit
def pass_around(x, out, arrived, target, SEM: tl.constexpr):
    program, count = tl.program_id(0), tl.num_programs(0)
    tl.store(x + program, program)
    tl.atomic_add(arrived, 1, sem=SEM)
    while tl.atomic_add(arrived, 0, sem=SEM) < target:
        pass
    tl.store(out + program, tl.load(x + (program + 1) % count))


def test_a_barrier_of_atomics_orders_unless_it_is_relaxed_or_never_opens():
    def run(target, sem):
        pass_around[(9,)](torch.full((9,), -1), found := torch.empty(9), torch.zeros(1).int(), target, sem)
        return found.tolist()

    assert run(9, "acq_rel") == [*range(1, 9), 0]
    with pytest.raises(BadAccess, match="a race"):
        run(9, "relaxed")
    with pytest.raises(BadAccess, match=f"{place_of(pass_around, 'while')}: a deadlock"):
        run(10, "acq_rel")


def test_a_flag_that_is_read_as_volatile_orders():
    @triton.jit
    def kernel(sums, flags):
        program, before = tl.program_id(0), 0
        if program > 0:
            while tl.load(flags + program - 1, volatile=True) == 0:
                pass
            before = tl.load(sums + program - 1)
        tl.store(sums + program, before + program)
        tl.atomic_xchg(flags + program, 1)

    kernel[(5,)](found := torch.empty(5, dtype=torch.int32), torch.zeros(5, dtype=torch.int32))
    assert found.tolist() == [0, 1, 3, 6, 10]


def test_only_a_loop_whose_condition_is_polled_waits_for_others():
    @triton.jit
    def kernel(peak, flag, tries):
        i = 0
        while i < 2100:
            tl.atomic_max(peak, 1)
            i += 1
        if tl.program_id(0) == 0:
            while tl.atomic_add(flag, 0) == 0:
                tl.store(tries, 1)
        else:
            tl.atomic_xchg(flag, 1)

    kernel[(2,)](*(found := torch.zeros(3, 4, dtype=torch.int32)))
    assert found[:, 0].tolist() == [1, 1, 1]


def test_a_barrier_needs_all_programs_on_the_gpu_at_once():
    with pytest.raises(BadAccess, match="the 264 programs that the GPU holds at once"):
        pass_around[(265,)](
            torch.zeros(265), torch.zeros(265), torch.zeros(1).int(), 265, "acq_rel", num_warps=32
        )


def test_only_those_that_wrote_a_shared_value_may_read_it():
    @triton.jit
    def kernel(x, out, writers):
        if tl.program_id(0) < writers:
            tl.store(x, 5.0)
        tl.store(out + tl.program_id(0), tl.load(x))

    kernel[(3,)](torch.zeros(1), torch.zeros(3), 3)
    with pytest.raises(BadAccess, match=r"a race: program \(2\) reads `x`"):
        kernel[(3,)](torch.zeros(1), torch.zeros(3), 2)


def test_a_store_through_a_chosen_pointer_stays_within_the_choices():
    @triton.jit
    def kernel(first, second, read, shift):
        tl.store(tl.where(tl.arange(0, 2) == 0, first, second) + shift, tl.load(read))

    parts = torch.zeros(4), torch.zeros(4), torch.ones(4)
    kernel[(1,)](*parts, 3)
    assert parts[0][3] == parts[1][3] == 1
    with pytest.raises(BadAccess, match="writes an address that is in no tensor"):
        kernel[(1,)](*parts, (parts[2].data_ptr() - parts[0].data_ptr()) // 4)


def test_a_compiled_kernel_is_launched_without_its_last_constexprs():
    @triton.jit
    def kernel(x, VALUE: tl.constexpr):
        tl.extra.cuda.gdc_wait()
        tl.store(x, VALUE)

    compiled = kernel[(1,)](torch.zeros(1), 4)
    compiled[(1, 1, 1)](found := torch.zeros(1))
    assert found == 4
    with pytest.raises(TypeError, match="takes 2 arguments"):
        compiled[(1, 1, 1)]()
