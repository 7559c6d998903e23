"""Each layer's meaning, which is ncnn's, in the operators of other engines.

A translation is called as a reference is, after the network. Images get a batch axis. An output
may have more or fewer axes of length 1 than the layer's.
"""
