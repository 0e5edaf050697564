"""Any pytest or unittest suite, run by pytest itself inside a worker.

`kind`, `find`, `edit` and `parameters` import no torch; the rest run in workers.
"""
