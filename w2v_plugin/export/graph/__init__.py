"""Each family's network on one whole clip, written out as an ONNX graph of standard operators.

Our networks take packed rows of a fixed length, so the graph is built anew from their weights.
Every large product is a `MatMul` with a constant matrix, which `int8` can quantise. Products that
must stay in float32 are a `Gemm`. Nothing is in float64, which some builds of ONNX Runtime lack.

Arrays have no batch axis. T counts frames, D is the encoder's width, H the heads and W their width.
"""
