# The field trial: see docs/field.md. The engines' dependencies are left out, since only their kernels load.
FIELD_onnxruntime := onnxruntime==1.32.0
FIELD_executorch := --no-deps executorch==1.6.0
FIELD_ncnn := --no-deps ncnn==1.0.20261020
FIELD_mlx := 'mlx[cpu]==0.32.5'
FIELD_openvino := --no-deps openvino==2026.5.1
FIELD_vllm := --no-deps --only-binary :all: vllm==0.35.0 triton==3.9.0
FIELD_sglang := --no-deps --only-binary :all: sglang==1.0.1 triton==3.9.0
FIELD_fla := --no-deps fla-core==0.6.2 einops==0.8.1 triton==3.9.0
FIELD_pallas := jax==0.10.2 absl-py
FIELD_ggml := llama.cpp=9222=cpu*
FIELD := onnxruntime executorch ncnn mlx openvino vllm sglang fla pallas ggml
CONDA ?= $(firstword $(shell command -v micromamba mamba conda) micromamba)

.PHONY: field field-quick

field: $(FIELD:%=$(ENVS)/field-%/installed) ## Check production kernels, and rewrite docs/field.md's table
	$(BIN)/python field/trial.py --write

field-quick: $(ENVS)/field-onnxruntime/installed ## A part of that, in under a minute
	$(BIN)/python field/trial.py onnxruntime-attention onnxruntime-gqa -- --tier smoke --shard 1/4

$(ENVS)/field-%/installed: .venv/installed field/field.mk
	$(call environment,$(FIELD_$*))

$(ENVS)/field-ggml/installed: .venv/installed field/field.mk
	$(CONDA) create --quiet --yes --prefix $(abspath $(@D))/conda --channel conda-forge '$(FIELD_ggml)'
	$(call environment,numpy)
