"""The state machine. No I/O, clock or randomness.

Read in this order:

- `plan`, `state` and `events`: the data, and what can happen.
- `evidence` and `replies`: what an answer proves. `moves`: what an operation does next.
- `advance`: what a run does next, with `sequence` and `unwinding` for its two directions.
- `fanout`, `signals`, `children`, `locks` and `choreography`: one shape each.
- `rounds`, `fallbacks` and `voids`: what follows an attempt that is known not done, or gives it up.
- `stopping`: a cancel, a deadline and an early finish.
- `barrier`: what a participant makes of a repeated command.
- `repairs`: the operator's verbs. `decide` joins them all.
"""
