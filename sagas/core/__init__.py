"""The state machine. No I/O, clock or randomness.

Read in this order: `plan` and `state` (the data), `events` (what can happen), `evidence` (what a
report proves), `moves` (what an operation does next), `flow` (what a run does next), `repairs`
(the operator's verbs), and `decide`, which joins them.
"""
