# The reusable workflow. docs/action.md shows how a repository calls it.
name: compile-triage

on:
  workflow_call:
    inputs:
      runs-on:
        description: Where scripts run. A label, or JSON for several labels or a group.
        type: string
        default: ubuntu-24.04
      container:
        description: The image that scripts run in, if any.
        type: string
        default: ""
      container-options:
        description: Docker's options for it, such as --gpus all.
        type: string
        default: ""
      timeout-minutes:
        description: The time for one issue, or for one night's rechecks.
        type: number
        default: 120
      settings:
        description: Lines of COMPILE_TRIAGE_NAME=value.
        type: string
        default: ""

permissions: {}

env:
  # Only a plain hosted runner is known to be thrown away after its job.
  COMPILE_TRIAGE_SELF_HOSTED: ${{ !startsWith(inputs.runs-on, 'ubuntu-') }}

jobs:
  # It is in no concurrency group, so that GitHub drops no event.
  read:
    if: ${{ !github.event.issue.pull_request }}
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: read # the configuration file, and the commits whose tests are run
      issues: read # the issue and its comments
    cache-mode: none
    outputs:
      run: ${{ steps.read.outputs.run }}
      answer: ${{ steps.read.outputs.answer }}
      stop: ${{ steps.read.outputs.stop }}
      work: ${{ steps.work.outputs.artifact-id }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          repository: ${{ job.workflow_repository }}
          ref: ${{ job.workflow_sha }}
          persist-credentials: false
      - id: read
        uses: ./
        with:
          step: read
          folder: ${{ runner.temp }}/triage
          token: ${{ github.token }}
          settings: ${{ inputs.settings }}
      - id: work
        if: steps.read.outputs.run == 'true' || steps.read.outputs.answer == 'true' || !github.event.issue
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: triage-work-${{ github.run_attempt }}
          path: ${{ runner.temp }}/triage # work.json, and the repository if its tests are to run
          retention-days: 1

  # Answers commands and withdraws removed text at once, without waiting for a script.
  answer:
    needs: read
    if: needs.read.outputs.answer == 'true'
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: read # the configuration file
      issues: write # the comment, the labels and reactions
    cache-mode: none
    # One job at a time reads and rewrites the comments. By default GitHub would drop all but one that wait.
    concurrency:
      group: compile-triage-post
      queue: max
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          repository: ${{ job.workflow_repository }}
          ref: ${{ job.workflow_sha }}
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          artifact-ids: ${{ needs.read.outputs.work }}
          path: ${{ runner.temp }}/triage
      - uses: ./
        with:
          step: post
          under-way: ${{ needs.read.outputs.run }}
          folder: ${{ runner.temp }}/triage
          token: ${{ github.token }}
          settings: ${{ inputs.settings }}

  # The only job that runs a stranger's script.
  run:
    needs: read
    if: needs.read.outputs.run == 'true'
    runs-on: ${{ (startsWith(inputs.runs-on, '[') || startsWith(inputs.runs-on, '{')) && fromJSON(inputs.runs-on) || inputs.runs-on }}
    container:
      image: ${{ inputs.container }}
      options: ${{ inputs.container-options }}
    timeout-minutes: 1440 # the step below has the real limit, so that its results are still uploaded
    permissions: {}
    cache-mode: read
    concurrency:
      group: compile-triage-run-${{ github.event.issue.number || 'clock' }}
      cancel-in-progress: true
    outputs:
      results: ${{ steps.results.outputs.artifact-id }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          repository: ${{ job.workflow_repository }}
          ref: ${{ job.workflow_sha }}
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          artifact-ids: ${{ needs.read.outputs.work }}
          path: ${{ runner.temp }}/triage
      - if: runner.environment == 'github-hosted' && !inputs.container
        uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ~/.cache/compile-triage
          key: compile-triage-${{ runner.arch }}-
          restore-keys: compile-triage-${{ runner.arch }}-
      - uses: ./
        timeout-minutes: ${{ inputs.timeout-minutes }}
        with:
          step: run
          folder: ${{ runner.temp }}/triage
          settings: ${{ inputs.settings }}
      - id: results
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: triage-results-${{ github.run_attempt }}
          path: ${{ runner.temp }}/triage/results
          if-no-files-found: ignore
          retention-days: 1

  # Joining the group cancels the issue's earlier `run`, after /triage cancel for example.
  stop:
    needs: read
    if: needs.read.outputs.stop == 'true'
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions: {}
    cache-mode: none
    concurrency:
      group: compile-triage-run-${{ github.event.issue.number || 'clock' }}
      cancel-in-progress: true
    steps:
      - run: echo "No run is under way for this issue any more."

  post:
    needs: [read, answer, run]
    if: always() && needs.read.outputs.run == 'true'
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read # the configuration file
      issues: write # the comment, the labels and reactions
    cache-mode: none
    concurrency:
      group: compile-triage-post
      queue: max
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          repository: ${{ job.workflow_repository }}
          ref: ${{ job.workflow_sha }}
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          artifact-ids: ${{ needs.read.outputs.work }}
          path: ${{ runner.temp }}/triage
      - if: needs.run.outputs.results
        continue-on-error: true # the issue is then told that there is no result
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          artifact-ids: ${{ needs.run.outputs.results }}
          path: ${{ runner.temp }}/triage/results
      - uses: ./
        with:
          step: post
          folder: ${{ runner.temp }}/triage
          token: ${{ github.token }}
          settings: ${{ inputs.settings }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: triage-${{ github.run_attempt }}
          path: ${{ runner.temp }}/triage/artifacts
          if-no-files-found: ignore
          retention-days: 7

  # The only job that writes the cache. It runs no script, and no stranger can start it.
  cache:
    needs: read
    if: >-
      (github.event_name == 'schedule' || github.event_name == 'workflow_dispatch')
      && startsWith(inputs.runs-on, 'ubuntu-') && !inputs.container
    runs-on: ${{ inputs.runs-on }}
    timeout-minutes: 60
    permissions: {}
    env:
      COMPILE_TRIAGE_DISK_BUDGET_GB: 6 # a repository's caches may take 10 GB together, compressed
    steps:
      - id: week
        run: echo "week=$(date -u +%G-%V)" >>"$GITHUB_OUTPUT"
      - id: cached
        if: runner.environment == 'github-hosted'
        uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ~/.cache/compile-triage
          key: compile-triage-${{ runner.arch }}-${{ steps.week.outputs.week }}
          lookup-only: true
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          repository: ${{ job.workflow_repository }}
          ref: ${{ job.workflow_sha }}
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          artifact-ids: ${{ needs.read.outputs.work }}
          path: ${{ runner.temp }}/triage
      - if: steps.cached.outcome == 'success' && steps.cached.outputs.cache-hit != 'true'
        uses: ./
        with:
          step: prepare
          folder: ${{ runner.temp }}/triage
          settings: ${{ inputs.settings }}
      - if: steps.cached.outcome == 'success' && steps.cached.outputs.cache-hit != 'true'
        uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ~/.cache/compile-triage
          key: compile-triage-${{ runner.arch }}-${{ steps.week.outputs.week }}
