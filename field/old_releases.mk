# Faults in old releases: see docs/field.md. The script asks make for each environment that it needs.
.PHONY: field-old onnxruntime-faults

field-old: .venv/installed ## Find reported faults again in old releases, and pass the mended ones
	$(BIN)/python field/old_releases.py

onnxruntime-faults: .venv/installed ## Only those of ONNX Runtime
	$(BIN)/python field/old_releases.py onnxruntime

$(ENVS)/onnxruntime-%/installed: .venv/installed
	$(call environment,onnxruntime==$*)

$(ENVS)/jax-%/installed: .venv/installed
	$(call environment,jax==$*)

$(ENVS)/mlx-%/installed: .venv/installed
	$(call environment,'mlx[cpu]==$*')

$(ENVS)/openvino-%/installed: .venv/installed
	$(call environment,--no-deps openvino==$*)

$(ENVS)/vllm-%/installed: .venv/installed
	$(call environment,--no-deps --only-binary :all: vllm==$* triton==3.9.0)
