"""Detection with the real pynvml, against a fake driver library."""

import os
import re
import subprocess

import pytest

from fmha_harness.devices.catalogue import find_device

BOX = (
    "NVIDIA A100-SXM4-40GB,80,40960,GPU-aa11",
    "NVIDIA H100,90,81920,GPU-aa22,MIG-m1,,MIG-m3",
    "NVIDIA GB10,121,-1,GPU-cc33",
)


@pytest.mark.parametrize(
    ("setting", "uuids"),
    [
        (None, "GPU-aa11 MIG-m1 GPU-cc33"),
        ("", ""),
        ("2,0", "GPU-cc33 GPU-aa11"),
        (" 0, 2gpu", "GPU-aa11 GPU-cc33"),
        ("0,2,-1,1", "GPU-aa11 GPU-cc33"),
        ("0,7,2", "GPU-aa11"),
        ("0,0", ""),
        ("all", ""),
        ("GPU-c,GPU-aa1", "GPU-cc33 GPU-aa11"),
        ("GPU-aa", ""),
        ("GPU-c,0", "GPU-cc33"),
        ("0,GPU-c", "GPU-aa11"),
        ("MIG-m3", "MIG-m3"),
        ("MIG-GPU-aa22/3/0", "MIG-m3"),
    ],
)
def test_cuda_visible_devices(project, fake_gpus, monkeypatch, setting, uuids):
    fake_gpus(*BOX)
    if setting is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert re.findall(r"(?:GPU|MIG)-\w+$", project.cli("devices").stdout, re.MULTILINE) == uuids.split()


def test_an_index_counts_as_cuda_does_unless_the_order_is_the_buss(project, fake_gpus, monkeypatch):
    slow, fast = (f"GPU-{digit * 8}-{digit * 4}-{digit * 4}-{digit * 4}-{digit * 12}" for digit in "12")
    fake_gpus(f"Tesla T4,75,16384,{slow}", f"NVIDIA H100,90,81920,{fast}")
    project.write(
        "cuda.cpp",
        """
        #include <cstring>
        extern "C" {
        int cuInit(unsigned) { return 0; }
        int cuDeviceGetCount(int* count) { *count = 2; return 0; }
        int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return 0; }
        int cuDeviceGetUuid(char* uuid, int device) { std::memset(uuid, device ? 0x11 : 0x22, 16); return 0; }
        }
        """,
    )
    compiler = os.environ.get("CXX", "c++").split()
    subprocess.run([*compiler, "-shared", "-fPIC", "cuda.cpp", "-o", "libcuda.so.1"], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(project.path), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    for order, uuid in (("FASTEST_FIRST", fast), ("PCI_BUS_ID", slow)):
        monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
        assert re.findall(r"GPU-[\w-]+", project.cli("devices").stdout) == [uuid]


def test_memory_is_the_instances_or_unknown_and_a_lost_gpu_hides_no_other(project, fake_gpus):
    fake_gpus("lost,0,0,GPU-x", *BOX)
    listing = " ".join(project.cli("devices").stdout.split())
    assert "3 visible GPUs (GPU 0 is unusable" in listing
    assert "H100 MIG sm90 10 GiB MIG-m1 NVIDIA GB10 sm121 unknown GPU-cc33" in listing


def test_a_broken_driver_is_named_in_the_header(project, fake_gpus, monkeypatch):
    fake_gpus(*BOX)
    monkeypatch.setenv("FAKE_NVML_INIT", "18")
    result = project.pytest("-m", "debug", "--dry-run")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["fmha device: cpu (NVML failed: *version mismatch*"])


@pytest.mark.slow
def test_a_run_detects_once_and_launches_on_the_gpu_whose_rules_applied(project, fake_gpus, monkeypatch):
    fake_gpus(*BOX)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("FAKE_NVML_LOG", str(project.path / "nvml.log"))
    project.executable("bin/fmha.exe", "echo $CUDA_VISIBLE_DEVICES >> seen; echo 'Checks........: SUCCESS'")
    result = project.pytest("tests/sweeps/test_fmha.py::test_int8_interleaved", "-n2")
    result.assert_outcomes(passed=32)
    result.stdout.fnmatch_lines(["fmha device: NVIDIA A100-SXM4-40GB (sm80)"])
    assert (project.path / "nvml.log").read_text() == "init\n"
    assert set((project.path / "seen").read_text().split()) == {"GPU-aa11"}
    assert {(c["device"], c["rules_device"]) for c in project.cases()} == {
        ("NVIDIA A100-SXM4-40GB (sm80)", None)
    }


@pytest.mark.parametrize(("cuda", "warned", "outcome"), [(0, True, "passed"), (1, False, "skipped")])
def test_the_bundled_kernel_on_a_gpu_box(project, fake_gpus, cuda, warned, outcome):
    fake_gpus(BOX[0])
    device = "NVIDIA A100" if cuda else "CPU (avx2)"
    project.executable(
        "bin/fmha.exe",
        f"# fmha-harness bundled kernel: cuda={cuda}\n"
        f"echo 'Device........: {device}'; echo 'Checks........: SUCCESS'",
    )
    project.write(
        "test_it.py", "from fmha_harness import *\ntest_it = Sweep(grid(precision=['fp16', 'int8']))"
    )
    result = project.pytest("test_it.py")
    fp16, int8 = project.cases()
    assert ("built without nvcc" in result.stdout.str()) == warned
    assert (fp16["device"] == "cpu") == warned
    assert int8["outcome"] == outcome


@pytest.mark.parametrize(
    ("names", "cap"),
    [
        (["sm80", "SM_80", "8.0", "80", "a100", "NVIDIA A100-SXM4-40GB", "NVIDIA A100 80GB PCIe"], 80),
        (["10.0", "sm100", "B200", "NVIDIA GB200"], 100),
        (["rtx-4090", "NVIDIA GeForce RTX 4090 D", "NVIDIA RTX 6000 Ada Generation"], 89),
        (["NVIDIA H100 80GB HBM3", "NVIDIA GH200 480GB", "NVIDIA H20", "NVIDIA H200 NVL"], 90),
        (["NVIDIA RTX PRO 6000 Blackwell Server Edition"], 120),
    ],
)
def test_names_of_a_mock(names, cap):
    assert {find_device(name).compute_cap for name in names} == {cap}


def test_a_mock_has_the_memory_that_its_name_says():
    names = ("NVIDIA A100-SXM4-40GB", "Tesla V100-SXM2-16GB", "NVIDIA GH200 480GB")
    assert [find_device(name).memory >> 30 for name in names] == [40, 16, 96]
    assert all(find_device(name).precisions for name in ("sm107", "sm110"))
