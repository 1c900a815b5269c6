"""Speed and memory optimizations that rewrite an already built network in place."""
