name: compile-triage
description: One step of the triage of a torch.compile issue. Most repositories call the reusable workflow instead.

inputs:
  step:
    description: "`read`, `run`, `post` or `prepare`. Give each a job of its own."
    required: true
  folder:
    description: Where the steps keep their files.
    required: true
  token:
    description: The job's token, for `read` and `post`. Never give one to `run`.
    default: ""
  settings:
    description: Lines of COMPILE_TRIAGE_NAME=value.
    default: ""
  under-way:
    description: For `post`, whether `run` is still busy.
    default: "false"

outputs:
  run:
    description: From `read`, whether there is a script to run.
    value: ${{ steps.step.outputs.run }}
  answer:
    description: From `read`, whether there is something to post at once.
    value: ${{ steps.step.outputs.answer }}
  stop:
    description: From `read`, whether an earlier run for this issue should be cancelled.
    value: ${{ steps.step.outputs.stop }}

runs:
  using: composite
  steps:
    - uses: astral-sh/setup-uv@20cfd1bf945f4377ade1205e4dbc17946fc9a30d # v10.0.1
      with:
        version: latest-known # the newest whose checksum this commit holds
        enable-cache: false # no job that holds a token restores a cache
        github-token: ${{ inputs.token }}
        ignore-empty-workdir: true

    - name: Install compile-triage
      id: install
      shell: bash
      run: |
        uv venv --quiet --clear --no-project --managed-python --python 3.11 "$RUNNER_TEMP/compile-triage-venv"
        uv pip install --quiet --no-config --python "$RUNNER_TEMP/compile-triage-venv" \
          --constraints "$GITHUB_ACTION_PATH/requirements.lock" "$GITHUB_ACTION_PATH"

    # A self-hosted machine is its owner's to set up.
    - name: Install the sandbox
      id: sandbox
      if: runner.environment == 'github-hosted' && (inputs.step == 'run' || inputs.step == 'prepare')
      shell: bash
      run: |
        root=()
        [ "$(id -u)" = 0 ] || root=(sudo)
        if ! command -v bwrap >/dev/null || ! command -v g++ >/dev/null; then
          "${root[@]}" apt-get update -qq
          "${root[@]}" apt-get install -qq --no-install-recommends bubblewrap g++ libseccomp2 >/dev/null
        fi
        # Ubuntu 24.04 lets a program use user namespaces only if AppArmor has a profile for it.
        if command -v apparmor_parser >/dev/null && [ -e /proc/sys/kernel/apparmor_restrict_unprivileged_userns ]; then
          printf '%s\n' 'abi <abi/4.0>,' 'profile bwrap /usr/bin/bwrap flags=(unconfined) {' '  userns,' '}' |
            "${root[@]}" apparmor_parser --replace
        fi

    - name: Take the step
      id: step
      shell: bash
      env:
        STEP: ${{ inputs.step }}
        FOLDER: ${{ inputs.folder }}
        SETTINGS: ${{ inputs.settings }}
        UNDER_WAY: ${{ inputs.under-way }}
        GITHUB_TOKEN: ${{ inputs.token }}
      run: |
        # People write these lines as in a shell or in YAML, with quotes, spaces and comments.
        name='^(export +)?(COMPILE_TRIAGE_[A-Z_]+)[[:space:]]*[=:][[:space:]]*'
        value="(\"([^\"]*)\"|'([^']*)'|([^\"'#[:space:]]([[:space:]]*[^#[:space:]]|#)*))?"
        setting="$name$value([[:space:]]+(#.*)?)?\$"
        while read -r line; do
          if [[ "$line" =~ $setting ]]; then
            export "${BASH_REMATCH[2]}=${BASH_REMATCH[4]}${BASH_REMATCH[5]}${BASH_REMATCH[6]}"
          elif [[ "$line" =~ ^[^#[:space:]] ]]; then
            echo "::error::Each line of the input 'settings' must be COMPILE_TRIAGE_NAME=value."
            exit 2
          fi
        done <<<"$SETTINGS"
        flags=()
        [ "$UNDER_WAY" != true ] || flags=(--under-way)
        "$RUNNER_TEMP/compile-triage-venv/bin/compile-triage" action "$STEP" "$FOLDER" "${flags[@]}"
