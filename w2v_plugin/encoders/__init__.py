"""The speech encoders, a module for each family. To add one, see `families`.

A family's module holds its `BaseArchitecture` (from `architecture`), its `Encoder` (from `encoder`)
and its `Converter` (from `conversion`), in that order. `network` puts a CTC output layer on any of
them. `architecture` must load without torch, so this file imports nothing.
"""
