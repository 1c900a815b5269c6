"""Frame-by-frame video input and output. `sources` and `timestamps` do not load FFmpeg."""
