"""What `--model` reads from a config, against what the model's own code asks of attention."""

import pytest

from fmha_harness.search.models import model_settings

transformers = pytest.importorskip("transformers", minversion="5.27")
USUAL = """deepseek_v4 embedding_gemma2_text flint gemma3n_text gemma4_unified_text granite_swa hy_v4
inkling_text mimo_v2_flash mobilebert modernbert-decoder neomme zamba2""".split()  # noqa: SIM905


def comparable(layers):
    return sorted(
        str(sorted((k, round(v, 6) if type(v) is float else v) for k, v in x.items())) for x in layers
    )


@pytest.mark.parametrize("kind", USUAL)
def test_a_default_config_is_read_as_its_model_runs(tmp_path, kind):
    from traced_layers import traced_layers

    config = transformers.AutoConfig.for_model(kind)
    config.to_json_file(tmp_path / "config.json", use_diff=False)
    read = model_settings(str(tmp_path))
    if getattr(config, "kv_lora_rank", None):
        read = read[::2]  # transformers never runs MLA absorbed
    assert comparable(read) == comparable(traced_layers(config))
