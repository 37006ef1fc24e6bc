web: compile-triage web --host ${COMPILE_TRIAGE_HOST:-0.0.0.0} --port $PORT
control: compile-triage control
runner: compile-triage worker
clock: compile-triage clock
