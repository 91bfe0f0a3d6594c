# Tests every change, and each night the kernel matrix. A tag such as v0.1.0 is also packaged and released.
name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0 # the upgrade test builds an earlier commit
      - run: sudo -E env "PATH=$PATH" .ci/run
      - name: Make the nodes' logs readable
        if: failure()
        run: sudo chown -R "$USER" target/tmp
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: logs
          path: target/tmp/*-logs

  kernels:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    strategy:
      fail-fast: false
      matrix:
        kernel: ["5.10", "6.1", "6.12"]
    runs-on: ubuntu-24.04
    # The kernels and containerd come from Debian's archive. The runner has KVM.
    container:
      image: rust:1-bookworm
      options: --privileged
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: apt-get -qq update && scripts/matrix ${{ matrix.kernel }}
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: logs-${{ matrix.kernel }}
          path: target/tmp/matrix-logs

  package:
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0
      - run: sudo -E env "PATH=$PATH" scripts/package
      - name: Check that the tag is the version
        run: ls "target/dist/cri-janitor-${GITHUB_REF_NAME#v}-linux-"*
      - name: Install the .deb and roll the image out
        run: sudo -E env "PATH=$PATH" CRI_JANITOR_TEST_PACKAGES="$PWD/target/dist" scripts/test --test deploy
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: target/dist

  release:
    needs: [test, package]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: packages
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes cri-janitor* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
