"""A program that uses the names of release 0.1.0 still runs, once its imports are upgraded."""

import ast
import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import fmha_harness

HERE = Path(__file__).parent
ADAPTERS = {
    "emulated": "attention",
    "flash_attn2": "attention varlen paged",
    "flash_attn3": "attention varlen paged",
    "flashinfer": "attention paged",
    "jax": "attention",
    "onnxruntime": "attention gqa",
    "torch_flex": "attention compiled",
    "torch_sdpa": "attention math flash efficient cudnn",
    "triton_flash": "attention",
}


def table(text):
    return {name: value for line in text.splitlines() for name, value in json.loads(line).items()}


def losses(old, new, place=""):
    if isinstance(old, dict) and isinstance(new, dict):
        for name, value in old.items():
            yield from losses(value, new.get(name), f"{place} {name}")
    elif old != (new[: len(old)] if isinstance(old, list) and new else new):
        yield f"{place.strip()} was {old}, and is {new}"


def test_every_name_signature_command_option_and_fixture_remains(released, first_surface):
    run = subprocess.run([sys.executable, HERE / "surface.py"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    # Of the number formats' modules, the manual shows only the recipes.
    internal = re.compile(r"\.precision\.(?!recipes\.)")
    old = {name: value for name, value in table(first_surface).items() if not internal.search(name)}
    assert list(losses(old, table(run.stdout))) == []
    assert len(list(losses(old, {}))) == len(old) > 80


def test_every_field_keeps_its_id_and_flags():
    for line in map(json.loads, (HERE / "0.1.0/cases.jsonl").read_text().splitlines()):
        kind = getattr(fmha_harness, line["kind"])
        case = kind(**line["fields"])
        assert (case.id, case.to_flags()) == (line["id"], line["flags"].split())
        assert kind.from_flags(case.to_flags()) == case
        assert "extra_flags" in line["fields"] or kind.from_id(case.id) == case
    case = fmha_harness.FmhaArgs(num_head=4)
    assert case.with_flags(["-force-non-tiled"]).force_non_granular_tiling
    for flags in ("-gqa 1", "-mqa", "-multi-query-attention"):
        assert case.with_flags(flags.split()).num_kv_heads == 1


def test_every_adapter_and_the_entry_point_group_name_a_kernel(released, monkeypatch):
    for module, functions in ADAPTERS.items():
        # Most of their libraries are not installed, so the source is read.
        source = Path(importlib.util.find_spec(f"fmha_harness.adapters.{module}").origin).read_text()
        statements = ast.parse(source).body
        defined = [getattr(s, "name", None) or ast.unparse(s).partition(" = ")[0] for s in statements]
        assert set(functions.split()) <= set(defined)
    released.write("site/mine-1.dist-info/METADATA", "Name: mine\nVersion: 1")
    released.write("site/mine-1.dist-info/entry_points.txt", "[fmha_harness.kernels]\nfrom-a-package = m:f")
    monkeypatch.setenv("PYTHONPATH", str(released.path / "site"), prepend=os.pathsep)
    offered = released.cli("check", "0").stderr.partition("choose from ")[2].strip().split(", ")
    assert {"from-a-package", *(module.replace("_", "-") for module in ADAPTERS)} <= set(offered)


def test_the_c_header_keeps_its_layout_and_its_constants():
    include = importlib.import_module("fmha_harness.bundled").CSRC
    compiler = os.environ.get("CXX", "c++").split()
    source = (HERE / "0.1.0/header_layout.cpp.txt").read_text()
    command = [*compiler, "-std=c++17", "-fsyntax-only", f"-I{include}", "-x", "c++", "-"]
    run = subprocess.run(command, input=source, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
