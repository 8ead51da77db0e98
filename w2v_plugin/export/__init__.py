"""Our models in other libraries' formats. `write.export` is the way in.

Each `to_` module can `write` its library's files, and `run` them in that library as a check.
"""
