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
# These need no wrapper. gpt-oss asks for Python 3.12, which its kernel does not need.
FIELD_published := --no-deps --ignore-requires-python gpt-oss==0.0.9 flag-gems==5.0.2 flash-attention-jax==0.3.1 \
	ring-attention-pytorch==0.5.20 memory-efficient-attention-pytorch==0.1.6 aule-attention==0.5.0 \
	flash-attention-triton==0.1.1 x-transformers==2.35.31 pascal-attn==0.1.0 memory-efficient-attention==0.1.3
PUBLISHED_NEEDS := triton==3.9.0 jax==0.10.2 einops beartype jaxtyping pyyaml sqlalchemy einx loguru \
	torch-einops-utils
FIELD := published onnxruntime executorch ncnn mlx openvino vllm sglang fla pallas ggml
CONDA ?= $(firstword $(shell command -v micromamba mamba conda) micromamba)

.PHONY: field field-quick

field: $(FIELD:%=$(ENVS)/field-%/installed) ## Check production kernels, and rewrite docs/field.md's table
	$(BIN)/python field/published.py --write
	$(BIN)/python field/trial.py --write

field-quick: $(ENVS)/field-onnxruntime/installed ## A part of that, in under a minute
	$(BIN)/python field/trial.py onnxruntime-attention onnxruntime-gqa -- --tier smoke --shard 1/4

$(ENVS)/field-%/installed: .venv/installed field/field.mk
	$(call environment,$(FIELD_$*))

$(ENVS)/field-published/installed: .venv/installed field/field.mk
	$(call environment,$(PUBLISHED_NEEDS))
	$(@D)/bin/python -m pip install --quiet --no-compile $(FIELD_published) || { rm $@; false; }

$(ENVS)/field-ggml/installed: .venv/installed field/field.mk
	$(CONDA) create --quiet --yes --prefix $(abspath $(@D))/conda --channel conda-forge '$(FIELD_ggml)'
	$(call environment,numpy)
