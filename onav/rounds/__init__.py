"""`onav dagger` and `onav reinforce`: one training run, which stops for rounds of collection.

Its stages are collect 1, train 1, collect 2 and so on, and DAgger begins with train 0. Each is an
ordinary job that continues when it is run again, and what is left is read from the run's folder.
"""
