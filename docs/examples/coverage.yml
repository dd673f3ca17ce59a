# Coverage as a reviewed file. requirements.txt names your copy of fmha-harness.
name: kernel coverage
on: pull_request
permissions:
  contents: read
jobs:
  plan:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt
      - run: fmha-harness plan --gates all --format markdown >> "$GITHUB_STEP_SUMMARY"
      - run: fmha-harness plan --check plan.toml
      - run: fmha-harness rules audit
