"""`autocast`: runs the products of an unchanged float32 function in 16 bits.

Every equation keeps its types, so loops, branches and custom rules need no new signatures. A
product rounds its operands and widens its result, and `regions` decides what a backward pass keeps.
"""
