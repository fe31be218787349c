"""`make demo`: six orders on real worker and beat processes, judged by the providers' ledger."""
