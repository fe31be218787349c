"""The state machine. No I/O, clock or randomness.

Read in this order: `plan` and `state` (the data), `events` (what can happen), `evidence` and
`replies` (what an answer proves), `moves` (what an operation does next), `advance` (what a run does
next), `choreography` (the same for a flow), `repairs` (the operator's verbs), and `decide`, which
joins them.
"""
