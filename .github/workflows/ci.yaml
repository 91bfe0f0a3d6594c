# Tests every change. A tag such as v0.1.0 is also packaged and released.
name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

concurrency:
  group: ${{ github.ref }}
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

  package:
    if: github.ref_type == 'tag'
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0
      - run: sudo -E env "PATH=$PATH" scripts/package
      - name: Check that the tag is the version
        run: ls "target/dist/cri-janitor-${GITHUB_REF_NAME#v}-linux-"*
      - name: Install the .deb and roll the image out
        if: runner.arch == 'X64'
        run: sudo -E env "PATH=$PATH" CRI_JANITOR_TEST_PACKAGES="$PWD/target/dist" scripts/test --test deploy
      - uses: actions/upload-artifact@v4
        with:
          name: packages-${{ runner.arch }}
          path: target/dist/cri-janitor*

  release:
    needs: [test, package]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: packages-*
          merge-multiple: true
      - run: sha256sum cri-janitor* >SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes cri-janitor* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
