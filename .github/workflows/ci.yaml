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
    strategy:
      fail-fast: false
      matrix:
        script: [.ci/run, scripts/slow]
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0 # the upgrade test builds an earlier commit
      - run: sudo -E env "PATH=$PATH" ${{ matrix.script }}
      - name: Make the nodes' logs readable
        if: failure()
        run: sudo chown -R "$USER" target/tmp
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: logs-${{ strategy.job-index }}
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
        run: sudo -E env "PATH=$PATH" CRI_JANITOR_TEST_PACKAGES="$PWD/target/dist" scripts/test --test deploy -- --include-ignored
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: target/dist

  plugin:
    strategy:
      matrix:
        include:
          - {os: ubuntu-24.04, platform: linux-amd64, target: x86_64-unknown-linux-musl}
          - {os: ubuntu-24.04-arm, platform: linux-arm64, target: aarch64-unknown-linux-musl}
          - {os: macos-15, platform: darwin-amd64, target: x86_64-apple-darwin}
          - {os: macos-15, platform: darwin-arm64, target: aarch64-apple-darwin}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup target add ${{ matrix.target }}
      - run: cargo build --locked --release --package kubectl-janitor --target ${{ matrix.target }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: target/${{ matrix.target }}/release/kubectl-janitor

  release:
    needs: [test, package, plugin]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
      - run: |
          home=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY builds=()
          for platform in {linux,darwin}-{amd64,arm64}; do builds+=("$platform=$platform/kubectl-janitor"); done
          plugin/package "$home" "$home/releases/download/$GITHUB_REF_NAME" "${builds[@]}"
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes packages/* kubectl-janitor-* janitor.yaml
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
