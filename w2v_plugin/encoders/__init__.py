"""The speech encoders, a folder for each family. To add one, see `families`.

A family's `config` holds its `BaseArchitecture` (from `architecture`) and its `Converter` (from
`conversion`), and its `model` holds its `Encoder` (from `encoder`). `network` puts a CTC output
layer on any of them. A `config` loads without torch, so no `__init__` here imports anything.
"""
