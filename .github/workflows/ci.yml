name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-1
      # Compiled kernels, mypy's cache, and which suites have passed on which inputs. A key is written only once.
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/degas-ci
            ~/.triton/cache
          key: ci-${{ github.run_id }}
          restore-keys: ci-
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
          init-shell: none
      - name: Download the CRDs that the manifests are checked against
        run: |
          echo "$RUNNER_TEMP/bin" >> "$GITHUB_PATH"
          echo "DEGAS_TEST_CRDS=$RUNNER_TEMP/crds" >> "$GITHUB_ENV"
          kuberay=ray-project/kuberay/v1.7.0/ray-operator/config/crd/bases/ray.io
          monitoring=prometheus-operator/prometheus-operator/v0.93.0/example/prometheus-operator-crd/monitoring.coreos.com
          for crd in "${kuberay}_rayservices" "${monitoring}_podmonitors" "${monitoring}_prometheusrules"; do
            curl --fail --silent --show-error --retry 3 --create-dirs --output-dir "$RUNNER_TEMP/crds" \
              --remote-name "https://raw.githubusercontent.com/$crd.yaml"
          done
      - run: .ci/run ${{ (github.event_name == 'schedule' || github.event_name == 'workflow_dispatch') && '--full' || '' }}
