"""`run_code`. Jupyter is imported only by the processes that this package starts."""
