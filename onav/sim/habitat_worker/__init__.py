"""The program that runs under Habitat's interpreter.

It is valid Python 3.9 and imports the standard library, NumPy and habitat_sim, never onav.
"""
