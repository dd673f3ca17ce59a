# The field trial: see docs/field.md. The engines' dependencies are left out, since only their kernels load.
FIELD_mlx := 'mlx[cpu]==0.32.5'
FIELD_openvino := --no-deps openvino==2026.5.1
FIELD_onnxruntime := onnxruntime==1.32.0
FIELD_onnxruntime-old := onnxruntime==1.27.0
FIELD_vllm := --no-deps --only-binary :all: vllm==0.35.0 triton==3.9.0
FIELD_sglang := --no-deps --only-binary :all: sglang==1.0.1 triton==3.9.0
FIELD := mlx openvino onnxruntime onnxruntime-old vllm sglang

.PHONY: field field-quick

field: $(FIELD:%=$(ENVS)/field-%/installed) ## Check production kernels, and rewrite docs/field.md's tables
	$(BIN)/python field/trial.py --write

field-quick: $(ENVS)/field-mlx/installed ## Only MLX
	$(BIN)/python field/trial.py mlx

$(ENVS)/field-%/installed: .venv/installed field/field.mk
	$(call environment,$(FIELD_$*))
