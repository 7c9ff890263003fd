"""Finds attention in a function, and runs it as one native call that never holds all the scores.

`rewrite` replaces the equations that `pattern` recognises by the primitive of `fused`.
"""
