"""Resumable prediction and evaluation on videos."""
