"""Comparing a scheduler's reports with the ledger, and naming its mistakes.

Theory
------
A report gives the scheduler's counter. Its *difference* from the ledger has two possible sources.
One is timing: the scheduler saw the nearby events in another order than the log has them. That
part passes. The other is a mistake, and since the counter is kept by deltas, that part *stands*.
So there are three questions.

1. What does timing leave of the difference? That is the *residual* (`judge`). A worker gets an
   allowance only once its events have shown a flaw (`timing`). `case` and `window` have the figures
   that a correct scheduler could then show, and `doubts` the events that the ledger itself dropped.
   Lag is also inferred from the figures, unless the reports are said to be `in_order`.
2. Is a *run* of residuals too long, or too far off, to be chance (`runs`)? Then it is an episode.
3. Which mistake, at which event, makes each change in the residual (`changes`)? `mistakes` is the
   table of causes. `attribution` finds those that fit, and `episodes` keeps what they all share.

Example
-------
The report at 20 s reaches the log ahead of an event that it includes. The release of b is missed.

    at    event                  ledger  report  difference  residual
    0     a starts, 4000 MiB     4000
    1     b starts, 5437 MiB     9437
    10    report                 9437    9437    0           0
    20    report                 9437    5437    -4000       0
    19.8  a finishes             5437
    27    b finishes             0
    40    report                 0       5437    +5437       +5437
    50    report                 0       5437    +5437       +5437
    60    report                 0       5437    +5437       +5437
    70    report                 0       5437    +5437       it waits for late events

The finish of a is dated before a report that precedes it in the log. That is a flaw, so the worker
gets an allowance of 5.2 s, and within it the -4000 is a's finish. The report at 40 s shows the
figure from before b's finish, which a longer lag could excuse. No timing excuses the next two, so
the run is an episode. Its one step is +5437. Only `missed-release` of b predicts that, and the
amount is too odd to match by chance, so b is named.

The way through the code
------------------------
`detector` is the entrance. It has `recorder` write each event's effect in the worker's `journal`,
and hands each report to `comparing`, which asks the three questions. `residue` says what is too
small to be a difference. `watch` and `state` hold what is kept, and `retention` bounds it.
`verdict` sums a whole log up, `faults` groups its episodes, and `sentences` puts them in words.
"""
