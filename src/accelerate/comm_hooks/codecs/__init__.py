"""
Codecs, which turn floating-point values into the bytes that are sent, and those bytes back into values.

A codec is pure tensor arithmetic. It runs on any device, starts no collective, and never reads a value back to the
host.

A codec does not work on whole tensors. Each tensor is viewed as a matrix and cut into *tiles*, which are rectangles of
about 256 by 256 values. Each tile is encoded on its own, so different tiles can go to different ranks. A *payload* is
a `uint8` tensor that holds the encodings of many tiles.

Start reading at `base.py`, which defines the interface, and then `cast.py`, which has the simplest codecs. The
quantizing codecs are in `features/quantization`.
"""
