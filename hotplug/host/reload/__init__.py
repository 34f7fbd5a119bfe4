"""One save, from the queue to the commit. `transaction.py` shows the steps in order."""
