"""bin/fmha.exe and bin/fmhca.exe, as the harness and a user see them."""

import os
import re
import resource
import signal
import subprocess

import pytest
from program_runs import BIN, FEATURES, PRECISIONS, SHAPE, fmha, fmhca

from fmha_harness.bundled import CSRC

TINY = "-b 2 -h 2 -s 40 -d 16"


@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_feature_passes(isa, precision):
    for feature in FEATURES:
        run = fmha(f"{SHAPE} {precision} {feature}")
        run.assert_passed()
        assert run.fields["Device"].startswith(f"CPU ({isa}, ")


@pytest.mark.parametrize(
    "flags",
    [
        "-b 1 -h 2 -s 130 -d 576 -dv 512 -paged-kv -mqa -bf16",
        "-b 1 -h 1 -s 32768 -s-q 40 -d 16 -contiguous-q-kv -save-softmax",
        "-b 1 -h 1 -s 100000 -s-q 3 -d 8 -contiguous-q-kv -1s -scale-v 1",
        "-b 70000 -h 1 -s 2 -d 4",
        "-b 1 -h 70000 -s 2 -d 4 -alibi",
        "-b 1 -h 8 -s 50 -x-s-q 3000 -x-alibi -x-fp32 -save-softmax",
        "-b 2 -h 2 -s 1024 -d 16 -int8 -1s-q -1s-k",
    ],
)
def test_extreme_shapes_pass(flags):
    fmha(flags).assert_passed()


@pytest.mark.parametrize("precision", ["-fp16", "-int8", "-e4m3"])
def test_cross_attention_passes(precision):
    run = fmhca(f"-b 3 -h 2 -d 40 -s-q 300 -min-s 1 {precision}")
    run.assert_passed()
    assert (run.fields["Seq len Q"], run.fields["Seq len KV"]) == ("300", "77")


def test_an_epsilon_of_zero_is_honoured():
    run = fmha("-b 1 -h 1 -s 512 -d 256 -epsilon 0")
    run.assert_failed()
    assert (
        len(re.findall(r"^\tInvalid result for ni=\d+ \(on 512\) mi=\d+ \(on 256\) ii=", run.out, re.M)) == 8
    )


def test_fp16_accumulation_is_coarser_than_fp32():
    flags = "-b 1 -h 1 -s 1024 -epsilon 0"
    narrow, wide = (int(fmha(f"{flags} {kind}").fields["Failed"]) for kind in ("-fp16", "-fp16-fp32"))
    assert narrow > 10 * wide


def test_the_verbose_report():
    run = fmha(f"{TINY} -mqa -causal-mask -force-non-warp-specialization", FMHA_THREADS="3")
    assert re.fullmatch(r"CPU \(\w+, 3 threads\)", run.fields["Device"])
    for line in (
        "Arch.(sm).....: 0",
        "v1=0 il=0 s_q=40, s=40 b=2 h=2/1 d=16/16 dtype=FP16, output_dtype=FP16, flash_attn=true_tiled, "
        "warp_spec=false, mask=causal, alibi=false, attn=mqa, qkv_layout=packed_qkv, wm=4 wn=1",
        "Epsilon.......: 0.01500000",
        "Rows checked..: 160 of 160",
        "Tested........: 2560",
        "Failed........: 0",
        "Infs..........: 0",
        "Checks........: \x1b[0;32mSUCCESS\x1b[0m",
    ):
        assert line in run.out.splitlines()
    assert re.search(r"^Fused time \.\.\.: [\d.]+ us$", run.out, re.M)


def test_the_short_reports():
    assert re.fullmatch(
        r"v1=0 .*\nChecks\.{8}: \S*SUCCESS\S*\n"
        r"Elapsed \.{6}: [\d.]+ us \([\d.]+x\), [\d.]+ Tflop/s, [\d.]+ GB/s\n",
        fmha(f"{TINY} -v 0").out,
    )
    assert re.fullmatch(
        r"Checks\.{8}: \S*SUCCESS\S*\nElapsed \.{6}: [\d.]+ \([\d.]+x\)\n", fmhca("-b 1 -s-q 9 -v 0").out
    )


def test_skipped_checks_are_not_called_a_success():
    run = fmha(f"{TINY} -skip-checks")
    assert (run.status, run.fields["Checks"], run.fields.get("Tested")) == (0, "DISABLED", None)


def test_a_big_case_says_how_many_rows_it_sampled():
    checked, total = map(int, fmha("-b 1 -h 2 -s 2048 -d 32").fields["Rows checked"].split(" of "))
    assert 16 <= checked < total == 4096


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        ("-b 1 -s 40 -min-s 1", 40),
        ("-b 3 -s 40 -min-s 7 -fix-s", 21),
        ("-b 3 -s 40 -min-s 99", 120),
        ("-x-kv-lens 0,5,30 -s 30 -s-q 8 -paged-kv", 13),
        ("-x-kv-lens 0,5,30 -x-s-q 50", 150),
        ("-b 2 -x-q-lens 3,0", 3),
        ("-b 9 -s 99 -b 1 -s 5", 5),
    ],
)
def test_lengths(flags, rows):
    assert fmha(f"-h 1 -d 4 {flags}").fields["Rows checked"] == f"{rows} of {rows}"


@pytest.mark.parametrize(
    ("flags", "mask"),
    [
        ("-sliding-window-size 39", "sliding_or_chunked_causal"),
        ("-sliding-window-size 40", "padding"),
        ("-chunked-attention-size 8", "sliding_or_chunked_causal"),
        ("-alibi", "causal"),
        ("-x-alibi", "padding"),
        ("-x-window 3,none", "bidirectional_sliding_window"),
    ],
)
def test_what_implies_a_causal_mask(flags, mask):
    assert f" mask={mask}," in fmha(f"{TINY} {flags}").out


def test_the_seed_alone_decides_the_data():
    errors = [
        fmha(f"{TINY} -epsilon 0 {flags}").fields["Error"]
        for flags in ("", "-use-tma -v1 -force-non-flash-attention", "-paged-kv", "-x-seed 1")
    ]
    assert errors[0] == errors[1] == errors[2] != errors[3]


@pytest.mark.parametrize(
    "flags",
    [
        "-s-q 8",
        "-sage-block-q 64",
        "-skip-softmax-threshold-scale-factor 1",
        "-num-grouped-heads 2",
        "-x-mask random",
        "-x-probe shift",
    ],
)
def test_a_missing_feature_aborts(flags):
    run = fmha(f"{TINY} {flags}")
    assert run.status == -signal.SIGABRT
    assert re.fullmatch(r"Unsupported config: .+\n", run.err)


def test_an_abort_leaves_no_core(tmp_path):
    def allow_cores():
        resource.setrlimit(resource.RLIMIT_CORE, (resource.getrlimit(resource.RLIMIT_CORE)[1],) * 2)

    command = [BIN / "fmhca.exe", "-il"]
    process = subprocess.Popen(command, cwd=tmp_path, preexec_fn=allow_cores, stderr=subprocess.DEVNULL)
    _, status = os.waitpid(process.pid, 0)
    assert (os.WTERMSIG(status), os.WCOREDUMP(status)) == (signal.SIGABRT, False)
    process.wait()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-nonsense", "Unrecognized option: -nonsense. Aborting!"),
        ("-s-kv 77", "Unrecognized option: -s-kv. Aborting!"),
        ("-h", "-h needs a value"),
        ("-b 1x", "-b is '1x', but should be a whole number from 1 to 1048576"),
        ("-d 4097", "from 1 to 4096"),
        ("-s 99999999999", "from 0 to 16777216"),
        ("-epsilon nan", "-epsilon is 'nan'"),
        ("-x-window 3", "LEFT,RIGHT"),
        ("-gqa 3", "must divide"),
        ("-s-q 41 -paged-kv", "must not be above -s"),
        ("-chunked-attention-size 12", "power of two"),
        ("-chunked-attention-size 8 -sliding-window-size 4", "exclude each other"),
        ("-x-kv-lens 1,2,3", "one length for each"),
        ("-b 1024 -s 16777216", "below 2^31"),
    ],
)
def test_a_bad_command_line_gets_a_message(flags, message):
    run = fmha(f"{TINY} {flags}")
    assert (run.status, run.out) == (255, "")
    assert message in run.err


@pytest.mark.parametrize(
    ("name", "value"), [("FMHA_THREADS", "0"), ("FMHA_THREADS", "2x"), ("FMHA_ISA", "mmx")]
)
def test_a_bad_variable_gets_a_message(name, value):
    run = fmha(TINY, **{name: value})
    assert run.status == 255
    assert run.err.startswith(name)


def test_the_best_instruction_set_is_the_default(instruction_sets):
    assert fmha(TINY, FMHA_ISA="").fields["Device"].startswith(f"CPU ({instruction_sets[-1]}, ")


@pytest.mark.parametrize("flags", ["-b 100 -h 1048576 -s 16777216 -d 4096", "-b 8 -h 16 -s 65536 -d 64"])
def test_running_out_of_memory_is_reported(flags):
    limited = ("sh", "-c", 'ulimit -v 1000000; exec "$0" "$@"')
    run = fmha(f"{flags} -x-cpu", wrapper=limited)
    assert run.status == 1
    assert "out of memory" in run.err


def test_memory_is_linear_in_the_length():
    limited = ("sh", "-c", 'ulimit -v 300000; exec "$0" "$@"')  # the mask in full would take 1 GB
    flags = "-b 1 -h 1 -s 32768 -d 8 -custom-mask -sliding-window-size 64 -x-cpu"
    fmha(flags, wrapper=limited, FMHA_THREADS="1").assert_passed()


@pytest.mark.parametrize("name", ["fmha.exe", "fmhca.exe", "libfmha.so"])
def test_each_file_says_that_it_is_ours(name):
    assert len(re.findall(rb"fmha-harness bundled kernel: cuda=[01]", (BIN / name).read_bytes())) == 1


def test_the_manual_names_every_flag_of_our_own():
    flags = re.findall(r'\{"(-x-[\w-]+)"', (CSRC / "driver/flags.cpp").read_text())
    manual = (BIN.parent / "docs/bundled-kernel.md").read_text()
    assert flags
    assert [flag for flag in flags if f"`{flag}" not in manual] == []
