"""Operations that another service runs, with nothing shared but the broker.

A command is a hint like any other message. The service asks the saga's inbox for the claim, calls
its handler only if it gets it, and reports to the same inbox.
"""
