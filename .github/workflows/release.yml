name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Ray runs in a user namespace, which Ubuntu restricts by default.
      - run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
      - name: The tag names this version
        run: test "v$(.venv/bin/samebits --version)" = "$GITHUB_REF_NAME"
      - run: make install-check
      - run: docker build -t samebits . && docker run --rm samebits --version
      - run: pip wheel --no-deps --wheel-dir dist .
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --draft --notes-file CHANGELOG.md
        env:
          GH_TOKEN: ${{ github.token }}
