"""`hf-longctx eval qa`."""

from typing import Annotated, Literal

import typer

from hf_longctx.cli import common
from hf_longctx.cli.evaluation.run import NOT_PASSED, EvalRun, TunedArgument, questions, show
from hf_longctx.evaluation.qa import BASELINES, TUNED, QaReport, measure_qa
from hf_longctx.evaluation.quiz.scoring import Metric

_PASSING = {"better": ("better",), "not-worse": ("better", "unclear")}
_SHOWN = 5


def qa(
    run: EvalRun,
    tuned: TunedArgument,
    data: Annotated[list[str], typer.Option(help="Records of context, question and answer. May repeat.")],
    metric: Annotated[Metric, typer.Option(help="words: the share of a right answer's that are given.")] = "words",
    window: Annotated[int | None, common.length_option("Of the baselines. Default: the original's context.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 64,
    limit: Annotated[int | None, typer.Option(min=1, help="Questions of each source. Default: all.")] = None,
    require: Annotated[Literal["better", "not-worse"] | None, typer.Option(help="Else exit with status 3.")] = None,
    column: common.ColumnOption = None,
) -> QaReport:
    """Compare an original model with a tuned one on your own questions.

    --max-length, --method, --param and --name apply to the tuned model, and --revision to the original.
    """
    items = questions(data, column, limit)
    first, second = run.paired_with(tuned)
    report = measure_qa(
        first.load, second.load, items, metric=metric, window=window, max_new_tokens=max_new_tokens, data=data
    )
    run.exit_status = NOT_PASSED if require and report["outcome"] not in _PASSING[require] else 0
    return report


def show_qa(report: QaReport) -> None:
    """Show the questions on which the tuned model differs most from the best baseline, and then the table."""
    best = max(BASELINES, key=lambda name: report["scores"][name] or 0)
    gaps = [(abs((r["scores"][TUNED] or 0) - (r["scores"][best] or 0)), r) for r in report["results"]]
    differing = [result for gap, result in sorted(gaps, key=lambda pair: -pair[0]) if gap]
    print(f"The scores of {TUNED} and of {best} differ on {len(differing):,} of {len(gaps):,} questions.")
    for result in differing[:_SHOWN]:
        print(f"\n{result['where']}: {_quoted(result['question'])}\n  right: {_quoted(result['answers'][0])}")
        for name in (best, TUNED):
            print(f"  {name}: {_quoted(result['given'][name])}")
    print(f"\nEvery answer is in {report['output_dir']}.\n")
    show(report)


def _quoted(text: str | None) -> str:
    return "not read" if text is None else repr(text if len(text) <= 100 else text[:100] + "…")
