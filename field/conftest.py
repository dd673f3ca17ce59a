pytest_plugins = ["fmha_harness.plugin"]
