"""Runs a module as one native call, where its own code is known to come to just that.

The module's `forward` is run once on symbols, which know a small vocabulary and refuse all else
(symbols.py, vocabulary.py). What it computed becomes a program (steps.py, code.py), which is used
for as long as nothing that the code could have read has changed (guards.py).
"""
