"""Our models in other libraries' formats. `write.export` is the way in.

`targets` has an entry for each format. The `to_` modules write a library's files, and run them in
that library as a check.
"""
