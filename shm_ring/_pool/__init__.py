"""`Pool` and `ProcessPoolExecutor`, which are two fronts of one engine.

pool.py, results.py, imap.py   multiprocessing's interface
executor.py                    concurrent.futures' interface
engine.py                      the owner's thread, which sends tasks and delivers outcomes
ledger.py                      the tasks that have been sent, and who has each
workers.py                     the owner's hold on the processes
worker.py                      what those processes run
messages.py, pickling.py       what passes between the two sides
"""
