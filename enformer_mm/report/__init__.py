"""Tables, figures and pages. Nothing here imports torch or OpenMMLab."""
