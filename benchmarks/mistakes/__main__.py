"""Scores the doctor on the catalogue: a line for each case and route, then totals by kind."""

import argparse
import textwrap
import traceback
from collections import Counter, defaultdict

from mistakes import CASES
from mistakes.catalogue import ROUTES
from mistakes.scoring import examine

COLUMNS = ("found", "other kind", "missed", "clean", "false alarm", "exception")


def judge(case, route, wrong):
    """One of COLUMNS, a few words on it, and the doctor's report."""
    try:
        outcome = examine(case, route, wrong)
    except Exception as error:
        return "exception", repr(error)[:200], traceback.format_exc()
    if not wrong:
        alarms = outcome.false_alarms(case)
        return "false alarm" if alarms else "clean", ", ".join(alarms), outcome.text
    if case.kind in outcome.kinds:
        return "found", "", outcome.text
    return "other kind" if outcome.kinds else "missed", ", ".join(outcome.kinds), outcome.text


def score(case, route, verbose):
    """Prints the case's line, and returns its verdicts: the mistake's, then the sound program's."""
    results = [judge(case, route, wrong) for wrong in ((True, False) if case.kind else (False,))]
    words = [f"{verdict} ({detail})" if detail else verdict for verdict, detail, _ in results]
    print(f"{case.name:46} {route:9} {'; twin: '.join(words)}", flush=True)
    if verbose:
        print(f"    {case.function.__doc__}")
        for title, (_, _, text) in zip(("report", "twin's report"), results, strict=False):
            print(f"    {title}:\n{textwrap.indent(text.strip(), ' ' * 8)}")
    return [verdict for verdict, _, _ in results]


def print_totals(totals):
    print("\nEach case counts once for each of its routes.")
    print(f"{'kind':18}" + "".join(f"{column:>13}" for column in COLUMNS))
    for kind, counts in [*sorted(totals.items()), ("all", sum(totals.values(), Counter()))]:
        print(f"{kind:18}" + "".join(f"{counts[column]:13}" for column in COLUMNS))


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m mistakes", description=__doc__)
    parser.add_argument("names", nargs="*", help="only the cases whose name holds one of these")
    parser.add_argument("--route", choices=ROUTES)
    parser.add_argument("--verbose", action="store_true", help="print the doctor's reports")
    options = parser.parse_args(arguments)
    chosen = [
        (case, route)
        for case in CASES.values()
        if not options.names or any(part in case.name for part in options.names)
        for route in case.routes
        if options.route in (None, route)
    ]
    if not chosen:
        parser.error("no case has such a name and route")
    totals, verdicts = defaultdict(Counter), defaultdict(list)
    for case, route in chosen:
        results = score(case, route, options.verbose)
        totals[case.kind or "healthy"].update(results)
        if case.kind:
            verdicts[case.name].append(results[0] == "found")
    print_totals(totals)
    some, every = (sum(map(rule, verdicts.values())) for rule in (any, all))
    print(f"\nOf {len(verdicts)} mistakes, {some} were found, {every} by every route tried.")


if __name__ == "__main__":
    main()
