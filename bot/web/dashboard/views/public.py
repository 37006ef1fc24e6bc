"""Lists the fields that the dashboard shows without the operator's token. All others are private."""

from bot.policy.text import MEASUREMENT, AllowList
from bot.web.dashboard.views import issue, issues, runners, stats, sweeps
from bot.writing.history import Grid, GridCell, GridRow
from bot.writing.reasons import Wait
from bot.writing.upstream import UpstreamDraft
from workers.schema import follow_up as follow_ups
from workers.schema import observation, triage

PAGED = "page has_next total is_approximate"
CELL = "python device packages companions"
HISTORY = "package releases unlisted cells last_good first_bad fixed_in next_good nightlies fails_again"
WORKLOAD = "queued_jobs longest_wait_seconds waiting waits"
COMMIT = "hash subject pull_request"

PUBLIC: AllowList = {
    issues.Listing: f"{PAGED} issues repositories",
    issues.ListedIssue: """repository number title is_open opened_at status job kind layer package last_good
        first_bad fixed_in is_fixed is_fixed_ahead history turns has_workaround""",
    issues.HeatMap: f"{PAGED} packages totalled repositories",
    issues.PackageHeatMap: "versions repros totals",
    issues.ReleaseTotal: "failing between passing broke broke_by",
    issues.HeatMapRow: "repository number title results",
    stats.Regressions: "packages",
    stats.ReleaseRegressions: "version opened fixed opened_by fixed_by",
    stats.TrackRecord: "issues statuses scripts_run reproduced answered unposted retracted time_to_comment",
    stats.CommentTimes: "comments median_seconds ninth_decile_seconds",
    runners.Runners: "paused delays runners running queued queue_length waiting totals waits",
    runners.Delays: "control_is_down events_refused paced refused given_up misconfigured",
    runners.RunnerView: "name device seen_at is_busy",
    runners.QueuedJob: "repository number title state device asked_by since runner step wait is_over_quota",
    Wait: "repository number work why device queued_at",
    runners.Workload: WORKLOAD,
    runners.Totals: f"{WORKLOAD} failures verdicts states",
    sweeps.Sweeps: "page has_next sweeps",
    sweeps.Sweep: """id nightly is_running started_at finished_at repros checked trials versions change_count
        back_count changes""",
    sweeps.SweepChanges: "page has_next sweep",
    sweeps.Change: "kind package version summary created_at repository number title",
    issue.IssueView: """title source status verdict labels reported findings grids trials script variables
        reproducer changes command sequel upstream url author opened_at is_open is_muted is_shadow job
        checked_at news text_state follow_up is_publishing run_grids waits""",
    issue.JobView: "state step note has_logs",
    Grid: "package versions rows",
    GridRow: "label squares",
    GridCell: "result word note trial",
    UpstreamDraft: "title body",
    triage.ReportedEnvironment: "torch python packages cuda gpu has_gpu os works_on date traceback",
    triage.TracebackLine: "file line code",
    triage.Cell: CELL,
    triage.Override: "arguments settings uncompiled subsystem keep edit",
    triage.TryRequest: "override script",
    triage.TryResult: "attempt outcome why",
    triage.Trial: f"{CELL} form override outcome why seconds seed fresh observation",
    triage.Workaround: """kind override remedy with_libraries code diff verified disables_compile verified_on
        package withdrawn_in""",
    triage.NamedRemedy: "name title",
    triage.Transition: "package version passes after sharp",
    triage.History: HISTORY,
    triage.Diagnosis: "name title cause remedies",
    triage.Findings: f"""{HISTORY} format status why kind others known layer place culprit workarounds
        baseline evidence failure_rate custom_op script form passes_as_written moved_to_cpu models changes
        reproducer tie design traced torch_says place_seen_in
        left_out added interpreter answers turns trials measurement repairs earlier_nights""",
    triage.Design: "kind words",
    observation.TorchAdvice: "explanation hint settings",
    triage.Repair: "kind subject line source",
    triage.Measurement: MEASUREMENT,
    observation.Observation: """not_run missing_setting gpu eager plain compiled comparison side_effects
        reproducer prints_differ prints_show_rounding check broken_contract trace""",
    observation.Run: """ended error refused seconds limit stack signal crash_line calls call_errors swallowed
        traces graphs recompiles graph_breaks backends fullgraph cudagraphs autotunes forced unrecorded
        used_gpu skipped_for_gpu asked applications stand_ins output events cost dynamic missing_name""",
    observation.ReproducerRun: "exit_status output",
    observation.TracedLine: "package function code",
    observation.MissingName: "name wanted_in module found",
    observation.CompileEvent: "kind line reason place advice",
    observation.Cost: "call_seconds compile_seconds peak_bytes nodes kernels guards",
    observation.Error: """stage chain message script_line user_line user_code user_function library_function
        library_code library_callers libraries place advice raised_in frames call traceback""",
    observation.Frame: "file line function",
    observation.Comparison: """result script_line aspect detail eager_error compiled_error no_float64
        fallback_random""",
    observation.SideEffect: "aspect script_line printed_line detail",
    observation.BrokenContract: "operator detail",
    follow_ups.FollowUpResult: """cause fix cause_searches first_bad_commit fixed_by_commit
        bisections suspects pull_requests minimal
        minimal_test shrinking duplicates wants_upstream empty_steps further_trials""",
    follow_ups.Cause: "package good bad verified definitions patch compiles_less both_ways",
    follow_ups.CauseSearch: "package change good bad candidates trials ruled_out ruled_out_count is_complete",
    follow_ups.DefinitionName: "file name",
    follow_ups.Commit: COMMIT,
    follow_ups.Suspect: f"{COMMIT} repository change touches tested",
    follow_ups.Bisection: "package repository change older newer commit laid_over among among_count reason",
    follow_ups.PullRequest: "repository number",
    follow_ups.PullRequestAnswer: "asked effect repository head base cell reason error",
    follow_ups.MinimisedScript: "lines_before lines_after is_complete evidence fails_on passes_on",
    follow_ups.Duplicate: "source workarounds",
    follow_ups.BorrowedWorkaround: "title works is_tried",
}
