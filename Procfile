web: compile-triage web --port $PORT
control: compile-triage control
runner: compile-triage worker
clock: compile-triage clock
