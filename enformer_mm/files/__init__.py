"""Reading and writing images, masks, text and videos. Nothing here imports torch or OpenMMLab."""
